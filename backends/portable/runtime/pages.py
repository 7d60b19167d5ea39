"""Finds a cache's pages, and stores rows at their slots."""

import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Target, cdiv, ceil_pow2
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin
from backends.portable.runtime.launch import Launch


@triton.jit
def in_cache(pages, last_page):
    """An entry of a page table that names no page, a negative one too, becomes the last."""
    return tl.minimum(pages.to(tl.uint32), last_page.to(tl.uint32)).to(tl.int32)


@triton.jit
def row_offset(places, ROW_STRIDE: tl.constexpr, KEY_TILE: tl.constexpr):
    """Where a row starts in its page. Tiles, if any, follow each other along a row first."""
    if KEY_TILE:
        return places // KEY_TILE * (KEY_TILE * ROW_STRIDE) + places % KEY_TILE * KEY_TILE
    else:
        return places * ROW_STRIDE


@triton.jit
def column_offset(columns, KEY_TILE: tl.constexpr):
    if KEY_TILE:
        return columns // KEY_TILE * (KEY_TILE * KEY_TILE) + columns % KEY_TILE
    else:
        return columns


@triton.jit
def locate(slots, rows, M, capacity, PAGE_SIZE: tl.constexpr):
    slot = tl.load(slots + rows, rows < M, other=-1)
    return (slot // PAGE_SIZE).to(tl.int64), (slot % PAGE_SIZE).to(tl.int64), (slot >= 0) & (slot < capacity)


@triton.jit(do_not_specialize=["M", "capacity"])
def hal_cache_write_copy(
    source,
    scales,  # If not None, they follow a page's rows.
    cache,
    slots,
    M,
    capacity,
    D: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    begin(PROLOGUE)
    pages, places, is_kept = locate(slots, rows, M, capacity, PAGE_SIZE)
    if scales is not None:
        scale = tl.load(scales + rows, rows < M)
    for first in range(0, D, BLOCK_D):
        d = first + tl.arange(0, BLOCK_D)[None, :]
        values = tl.load(source + rows[:, None] * D + d, (rows < M)[:, None] & (d < D))
        at_rows = pages * PAGE_STRIDE + row_offset(places, ROW_STRIDE, KEY_TILE)
        at = at_rows[:, None] + column_offset(d, KEY_TILE).to(tl.int64) * COLUMN_STRIDE
        tl.store(cache + at, values, is_kept[:, None] & (d < D))
    if scales is not None:
        tl.store(
            fp8.typed(cache, tl.float32) + pages * (PAGE_STRIDE // 4) + PAGE_SIZE * D // 4 + places, scale, is_kept
        )


def launch_over_slots(
    kernel: object, target: Target, source: Tensor, cache: Tensor, block_m: int, **more: int
) -> Launch:
    pages, page_size, _ = cache.shape
    layout = {"capacity": pages * page_size, "PAGE_SIZE": page_size, "PAGE_STRIDE": cache.stride(0)}
    return Launch(kernel, target, cdiv(len(source), block_m), M=len(source), **layout, BLOCK_M=block_m, **more)


def copying(target: Target, source: Tensor, cache: Tensor, row_stride: int) -> Launch:
    head_dim = source.shape[1]
    block_d = min(ceil_pow2(head_dim), 1024)
    block_m = min(4096 // (block_d * source.element_size()), 128)
    layout = {"D": head_dim, "ROW_STRIDE": row_stride, "COLUMN_STRIDE": cache.stride(2), "BLOCK_D": block_d}
    return launch_over_slots(hal_cache_write_copy, target, source, cache, block_m, **layout, KEY_TILE=target.key_tile)
