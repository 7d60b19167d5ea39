"""`gemm_fp8_block`: on thin_gemm.cu for few rows, else on grouped_gemm.cu. With K unsplit, both give the same bits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from backends._planning import Run, Target, allocator, cdiv, ceil_pow2, clamp
from backends.nvidia.kernels import grouped_gemm, nvrtc
from backends.nvidia.kernels.tensor_map import tensor_maps

_WHOLE_CORE, _HALF_A_CORE = 227 * 1024, 113 * 1024
_MOST_STEPS = 128
"""In one split, since a block holds all its scales."""


class Tiling(NamedTuple):
    rows: int
    columns: int
    splits: int


def _tiling(target: Target, rows: int, columns: int, steps: int) -> Tiling:
    """The smallest tile of which one wave will do."""
    height, cores = clamp(ceil_pow2(rows), 8, 64), target.platform.cores
    shapes = [(64, 64), (128, 64), (128, 128)] if rows > 64 else [(height, 64), (height, 128)]
    counts = {shape: cdiv(rows, shape[0]) * cdiv(columns, shape[1]) for shape in shapes}
    fitting = [shape for shape in shapes if counts[shape] <= cores]
    if not fitting:
        return Tiling(height, 128, 1) if height < 64 else Tiling(128, 256, 1)
    if target.invariant:
        return Tiling(*fitting[0], 1)
    # A larger tile with K split in two reads less, which a long K repays.
    shape = fitting[1] if fitting[1:] and steps >= 32 and counts[fitting[0]] > cores // 2 else fitting[0]
    return Tiling(*shape, clamp(min(nvrtc.cluster_room(counts[shape], cores), steps // 4), 1, 6))


def plan(target: Target, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, **options: Any) -> Run:
    (rows, depth), columns, out_dtype = a.shape, len(b), options["out_dtype"]
    height, width, splits = target.tiling(_tiling(target, rows, columns, cdiv(depth, 128)))
    splits = min(splits, cdiv(depth, 128))
    steps, row_tiles, stage_bytes = cdiv(depth, 128 * splits), cdiv(rows, height), 128 * (height + width)
    received_rows = max((splits - 1) * cdiv(height, splits), 1)
    fixed_bytes = 512 + 4 * steps * (height + 2) + 4 * received_rows * (width + 8)
    if width > 128 or steps > _MOST_STEPS:
        return grouped_gemm.plan_dense(target, a, a_scale, b, b_scale, **options)
    # With half a core, the next launch's blocks are already waiting when these end.
    room = _HALF_A_CORE if fixed_bytes + min(steps, 4) * stage_bytes <= _HALF_A_CORE else _WHOLE_CORE
    stages = clamp(min(steps, (room - fixed_bytes) // stage_bytes), 3, 16)
    shared = cdiv(fixed_bytes + stages * stage_bytes, 1024) * 1024
    sharers = 2 if height == 128 and splits == 1 else 1
    module = nvrtc.load(
        "thin_gemm.cu",
        a.device,
        N=columns,
        K=depth,
        ROWS=height,
        COLUMNS=width,
        SPLITS=splits,
        IS_PAIRED=sharers == 2,
        STAGES=stages,
        IS_FP16=out_dtype == torch.float16,
        SHARED_BYTES=shared,
    )
    blocks = row_tiles * cdiv(columns, width * sharers) * sharers * splits
    threads = 2 * (width if height < 64 else height) + 32
    launch = nvrtc.Launch(module, "multiply", blocks, threads, "ii", rows, row_tiles, shared=shared)
    map_of_a, map_of_b = tensor_maps(a[None], height // sharers, module), tensor_maps(b[None], width, module)
    new_out = allocator(a.device, out_dtype, rows, columns)

    def run(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
        out = new_out()
        launch(a_scale, b_scale, out, maps=(map_of_a(a.data_ptr()), map_of_b(b.data_ptr())))
        return out

    return run
