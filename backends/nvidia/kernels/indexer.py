"""The launch for indexer.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from backends._planning import Run, Target, allocator, cdiv, ceil_pow2, clamp
from backends.nvidia.kernels import nvrtc
from backends.nvidia.kernels.tensor_map import tensor_maps

_TILE = 64


class Tiling(NamedTuple):
    blocks: int
    """On a core."""
    stages: int


def _splits(rows: int, tiles: int, room: int) -> int:
    """The number with the shortest run of whole waves, where starting a block costs as much as eight tiles."""
    most = clamp(cdiv(4 * room, rows), 1, tiles)
    return min(range(1, most + 1), key=lambda splits: cdiv(rows * splits, room) * (cdiv(tiles, splits) + 8))


def plan(target: Target, q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor) -> Run:
    (rows, heads, depth), (pages, page_size, _), table_width = q.shape, k_cache.shape, page_table.shape[1]
    width, columns = table_width * page_size, max(ceil_pow2(heads), 8)
    new_out = allocator(q.device, torch.float32, rows, width)
    if not width:
        return lambda *_: new_out()
    tiling = target.tiling(Tiling(6, 3) if rows >= 128 else Tiling(4, 5))
    splits = _splits(rows, width // _TILE, tiling.blocks * target.platform.cores)
    shared = cdiv(128 + columns * depth + tiling.stages * _TILE * (depth + 4), 1024) * 1024
    module = nvrtc.load(
        "indexer.cu",
        q.device,
        HEADS=heads,
        SUM_COLUMNS=columns,
        PAGE_SIZE=page_size,
        STAGES=tiling.stages,
        SHARED_BYTES=shared,
    )
    scalars = k_cache.stride(0), table_width, splits
    launch = nvrtc.Launch(module, "score", rows * splits, 160, "qii", *scalars, shared=shared)
    keys = k_cache.as_strided((pages, page_size, depth), (k_cache.stride(0), depth, 1))
    map_of_q, map_of_keys = tensor_maps(q, columns, module), tensor_maps(keys, _TILE, module)

    def run(q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor) -> Tensor:
        out, maps = new_out(), (map_of_q(q.data_ptr()), map_of_keys(k_cache.data_ptr()))
        launch(weights, k_cache, page_table, seq_lens, out, maps=maps)
        return out

    return run
