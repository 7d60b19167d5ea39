"""Sorts the pairs of a row and one of its experts by expert, in one launch and with no memory to clear.

Pair p is place p % k of row p // k. A program takes an expert and reads all the ids, so it waits for no other.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Target, allocator, ceil_pow2, clamp
from backends.portable.runtime.device import begin, bound
from backends.portable.runtime.launch import Launch

_TILES_AT_A_TIME = tl.constexpr(128)


@triton.jit
def _first_tile(start, expert, pairs, TILE: tl.constexpr):
    """Leaves room for the tiles of the experts before it, without knowing how they share their rows."""
    return tl.where(pairs < pairs // TILE + tl.num_programs(0), start, start // TILE + expert)


@triton.jit
def _list_tiles(tiles, expert, start, end, pairs, tile_count, TILE: tl.constexpr):
    first = _first_tile(start, expert, pairs, TILE)
    last = tl.where(expert == tl.num_programs(0) - 1, tile_count, _first_tile(end, expert + 1, pairs, TILE))
    for before in range(0, bound(last - first), _TILES_AT_A_TIME):
        index = before + tl.arange(0, _TILES_AT_A_TIME)
        first_row = tl.minimum(start + index.to(tl.int64) * TILE, end).to(tl.int32)
        entry, is_own = tiles + (first + index).to(tl.int64) * 4, first + index < last
        tl.store(entry, expert, is_own)
        tl.store(entry + 1, first_row, is_own)
        tl.store(entry + 2, tl.minimum(end - first_row, TILE), is_own)


@triton.jit(do_not_specialize=["pairs", "tile_count"])
def hal_fused_moe_sort(
    ids,
    order,
    places,
    offsets,
    tiles,
    pairs,
    tile_count,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    begin(PROLOGUE)
    # Each lane counts for itself, so that only one scan crosses lanes.
    lower, equal = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, bound(pairs), BLOCK):
        found = tl.load(ids + first + lanes, lanes < pairs - first, other=-1)
        lower += ((found >= 0) & (found < expert)).to(tl.int32)
        equal += (found == expert).to(tl.int32)
    start = tl.sum(lower)
    end, place = start + tl.sum(equal), start + tl.cumsum(equal, 0) - equal
    for first in range(0, bound(tl.where(start < end, pairs, 0)), BLOCK):
        is_own = tl.load(ids + first + lanes, lanes < pairs - first, other=-1) == expert
        tl.store(order + place, first + lanes, is_own)
        if places is not None:
            tl.store(places + first + lanes, place, is_own)
        place += is_own.to(tl.int32)
    if offsets is not None:
        tl.store(offsets + expert + 1, end)
        tl.store(offsets, 0, expert == 0)
    if tiles is not None:
        _list_tiles(tiles, expert, start, end, pairs, tile_count, TILE)


class Sorted(NamedTuple):
    """All int32. Pairs whose id names no expert are left out, and the entries that they would have are undefined."""

    order: Tensor
    """[M * k]: the pairs, by expert."""
    places: Tensor | None
    """[M * k]: where each pair is in `order`."""
    offsets: Tensor | None
    """[E + 1]: where each expert starts in `order`, and where the last ends."""
    tiles: Tensor | None
    """[tile_count, 4]: an expert, a first place in `order`, a number of rows, which may be 0, and padding."""


class Sort:
    """Planned for contiguous ids like these, and at least one expert. A `tile` is the most rows that one may have."""

    def __init__(
        self, target: Target, ids: Tensor, experts: int, *, tile: int = 0, places: bool = False, offsets: bool = False
    ) -> None:
        pairs, block = ids.numel(), clamp(ceil_pow2(len(ids)) * ceil_pow2(ids.shape[1]), 256, 4096)
        self.tile_count = min(pairs, pairs // tile + experts) if tile else 0
        shapes = ((pairs,), places and (pairs,), offsets and (experts + 1,), tile and (self.tile_count, 4))
        self._new = [allocator(ids.device, torch.int32, *shape) if shape else None for shape in shapes]
        sizes = {"pairs": pairs, "tile_count": self.tile_count, "TILE": tile, "BLOCK": block}
        self._launch = Launch(hal_fused_moe_sort, target, experts, **sizes, num_warps=clamp(block // 256, 1, 8))

    def __call__(self, ids: Tensor) -> Sorted:
        results = Sorted._make(new and new() for new in self._new)
        self._launch(ids, *results)
        return results
