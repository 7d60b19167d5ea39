"""Launches for sparse_wgmma.cu."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, clamp
from backends.nvidia.attention.lists import LIST_TYPES, V_DIM, list_defines, list_scalars
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.nvrtc import WHOLE_SM
from backends.nvidia.runtime.tma import tensor_maps

_TILE, _THREADS = 64, 512
_COLUMN_BLOCKS = 8
WEIGHT_BYTES = 8448
"""Of a tile's `StoredWeights`."""
_MOST_WEIGHT_BYTES = 2**27
_TILES_MIXED_AT_ONCE, _TILES_THAT_REPAY_TWO_WAVES, _TILES_THAT_A_MERGE_COSTS = 12, 8, 5
_LONG_LIST, _ROWS_THAT_REPAY_A_SCAN = 1024, 1024


class Tiling(NamedTuple):
    splits: int
    """Of a row's keys."""
    mixes_apart: bool
    """Whether the splits only score. Otherwise they are merged, and the bits depend on their number."""


def _tiling(target: Target, blocks: int, tiles: int) -> Tiling:
    """`blocks` of 64 heads, in all rows."""
    num_sms = target.platform.num_sms
    splits = cdiv(tiles, cdiv(tiles, clamp(num_sms // blocks, 1, min(tiles, 32))))
    waves = cdiv(blocks * _COLUMN_BLOCKS, num_sms)
    may_mix = tiles > 2 and blocks * tiles * WEIGHT_BYTES <= _MOST_WEIGHT_BYTES
    if target.invariant:
        mixes = may_mix and (waves == 1 or (waves == 2 and tiles >= _TILES_THAT_REPAY_TWO_WAVES))
        return Tiling(splits if mixes else 1, mixes)
    if may_mix and waves == 1 and tiles <= _TILES_MIXED_AT_ONCE:
        return Tiling(splits, mixes_apart=True)
    return Tiling(splits if tiles - cdiv(tiles, splits) > _TILES_THAT_A_MERGE_COSTS else 1, mixes_apart=False)


def launcher(target: Target, q: Tensor, *lists: Any, softmax_scale: float, **given: Any) -> Run:
    (rows, heads, _), device = q.shape, q.device
    widths = [slots.shape[1] for slots in lists[1::2] if slots is not None]
    blocks, tiles = rows * cdiv(heads, _TILE), max(sum(cdiv(width, _TILE) for width in widths), 1)
    splits, mixes_apart = target.tiling(_tiling(target, blocks, tiles))
    module = nvrtc.load(target, __file__, device, **list_defines(q, lists[0]))
    query_map, scalars, score_scale = (
        tensor_maps(q, _TILE, module),
        list_scalars(*lists, **given),
        softmax_scale / math.log(2),
    )

    def over_lists(stage: str, blocks: int, threads: int, types: str, *more: float, shared: int = 0) -> nvrtc.Launch:
        name = f"hal_sparse_mla_decode_{stage}_sm90"
        return nvrtc.Launch(module, name, blocks, threads, LIST_TYPES + types, *scalars, *more, shared=shared)

    if mixes_apart:
        score = over_lists(
            "score", blocks * splits, _THREADS, "iiif", rows, splits, tiles, score_scale, shared=WHOLE_SM
        )
        parts = _COLUMN_BLOCKS if blocks * _COLUMN_BLOCKS <= target.platform.num_sms else _COLUMN_BLOCKS // 2
        mix = over_lists(f"mix{V_DIM // parts}", blocks * parts, _THREADS, "i", tiles, shared=WHOLE_SM)
        new_weights = allocator(device, torch.uint8, blocks, tiles, WEIGHT_BYTES)

        def run(q: Tensor, *tensors: Tensor | None) -> None:
            weights = new_weights()
            score(q, *tensors[:-1], weights, maps=(query_map(q.data_ptr()),))
            mix(*tensors[:-1], weights, tensors[-1])
    else:
        grid = min(blocks * splits, target.platform.num_sms)
        attend = over_lists("attend", grid, _THREADS, "iif", rows, splits, score_scale, shared=WHOLE_SM)
        merge = nvrtc.Launch(
            module, "hal_sparse_mla_decode_merge_sm90", cdiv(rows * heads, 2), 128, "ii", rows * heads, splits
        )
        new_partials = allocator(device, q.dtype, rows, splits, heads, V_DIM)
        new_softmaxes = allocator(device, torch.float32, rows, splits, heads, 2)

        def run(q: Tensor, *tensors: Tensor | None) -> None:
            if splits == 1:
                return attend(q, *tensors, None, maps=(query_map(q.data_ptr()),))
            partials, softmaxes = new_partials(), new_softmaxes()
            attend(q, *tensors[:-1], partials, softmaxes, maps=(query_map(q.data_ptr()),))
            return merge(partials, softmaxes, tensors[4], tensors[-1])

    is_window = len(widths) == 1
    repays = widths[-1] > _LONG_LIST or (widths[-1] > 4 * _TILE and rows >= _ROWS_THAT_REPAY_A_SCAN)
    if not repays or given.get("window_lens" if is_window else "compressed_lens") is not None:
        return run
    scan = over_lists("lengths", rows, 256, "i", is_window)
    return _with_lengths(run, scan, allocator(device, torch.int32, rows), is_window)


def _with_lengths(run: Run, scan: nvrtc.Launch, new_lengths: Callable[[], Tensor], is_window: bool) -> Run:
    """Finds those of the last list first, so that one that is padded for the longest context costs little."""

    def scanning(q: Tensor, *tensors: Tensor | None) -> None:
        *others, window_lens, _, out = tensors
        found = new_lengths()
        scan(*tensors[:-1], found)
        run(q, *others, *((found, None) if is_window else (window_lens, found)), out)

    return scanning
