"""Stores one row from registers in any of the caches: the packed attention cache, an unpacked one, or the indexer's."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Target, ceil_pow2
from backends.portable.attention.cache_write import GROUP, store_packed
from backends.portable.rope.rotation import last_columns
from backends.portable.runtime import fp8
from backends.portable.runtime.device import rounded
from backends.portable.runtime.pages import column_offset, row_offset
from ops.attention.cache import is_packed
from ops.attention.entries import is_indexers

UNPACKED, PACKED, INDEXER = (tl.constexpr(code) for code in range(3))


@triton.jit
def store_entry(cache, row, slot, capacity, D: tl.constexpr, LAYOUT: tl.constexpr):
    """`row` is fp32 [1, any], of `last_columns`."""
    KIND: tl.constexpr = LAYOUT[0]
    ENCODING: tl.constexpr = LAYOUT[1]
    PAGE_SIZE: tl.constexpr = LAYOUT[2]
    PAGE_STRIDE: tl.constexpr = LAYOUT[3]
    slot += tl.arange(0, 1)  # The interpreter cannot spread a scalar's comparison over a mask.
    page, place = (slot // PAGE_SIZE).to(tl.int64), (slot % PAGE_SIZE).to(tl.int64)
    is_kept, columns = (slot >= 0) & (slot < capacity), last_columns(D, row.shape[1])
    if KIND == PACKED:
        groups = tl.reshape(row, (8, GROUP))
        store_packed(cache, groups, tl.arange(0, 8), page, place, is_kept, PAGE_SIZE, PAGE_STRIDE, ENCODING)
    elif KIND == INDEXER:
        stored, scale = fp8.quantised(row, ENCODING, False)
        at_row = cache + page * PAGE_STRIDE + row_offset(place, D, LAYOUT[6])
        tl.store(at_row + column_offset(columns, LAYOUT[6]), stored, is_kept & (columns >= 0))
        at_scale = fp8.typed(cache, tl.float32) + page * (PAGE_STRIDE // 4) + PAGE_SIZE * D // 4 + place
        tl.store(at_scale, scale, is_kept)
    else:
        at = page * PAGE_STRIDE + place * LAYOUT[4] + columns.to(tl.int64) * LAYOUT[5]
        tl.store(cache + at, rounded(row, cache.dtype.element_ty), is_kept & (columns >= 0))


def entry_arguments(
    target: Target, cache: Tensor, cos_sin: Tensor, head_dim: int, dtype: torch.dtype
) -> dict[str, Any]:
    """For a kernel that rotates a row and stores it."""
    kind = INDEXER if is_indexers(cache, head_dim) else PACKED if is_packed(cache) else UNPACKED
    return {
        "capacity": cache.shape[0] * cache.shape[1],
        "last_position": len(cos_sin) - 1,
        "D": head_dim,
        "R": cos_sin.shape[1],
        "LAYOUT": (kind.value, fp8.encoding(dtype, target.platform), cache.shape[1], *cache.stride(), target.key_tile),
        "BLOCK_D": ceil_pow2(head_dim),
    }
