"""The launch for topk.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from backends._planning import Run, Target, allocator, ceil_pow2, clamp, floor_pow2
from backends.nvidia.kernels import nvrtc


class Tiling(NamedTuple):
    blocks: int
    """That share a row."""
    in_flight: int


def plan(target: Target, scores: Tensor, seq_lens: Tensor, page_table: Tensor, *, k: int, page_size: int) -> Run:
    rows, longest = len(scores), min(scores.shape[1], page_table.shape[1] * page_size)
    room = nvrtc.cluster_room(rows, target.platform.cores)
    # Long rows repay the second wave that clusters of 4 take on a full GPU. Only they repay clusters of 8.
    most = clamp(room, min(target.platform.cores // rows, 4), 8) if longest > 2**17 else min(room, 4)
    blocks = floor_pow2(max(min(most, longest // 4096), 1))
    tiling = target.tiling(Tiling(blocks, in_flight=clamp(ceil_pow2(longest // (1024 * blocks)), 4, 16)))
    module = nvrtc.load(
        "topk.cu",
        scores.device,
        BLOCKS=tiling.blocks,
        PAGE_SIZE=page_size,
        COLUMN_STRIDE=scores.stride(1),
        IN_FLIGHT=tiling.in_flight,
    )
    launch = nvrtc.Launch(
        module, "select_best", rows * tiling.blocks, 1024, "qqii", scores.stride(0), page_table.shape[1], longest, k
    )
    new_result = allocator(scores.device, torch.int32, rows, k)

    def run(scores: Tensor, seq_lens: Tensor, page_table: Tensor) -> tuple[Tensor, Tensor]:
        slots, positions = new_result(), new_result()
        launch(scores, seq_lens, page_table, slots, positions)
        return slots, positions

    return run
