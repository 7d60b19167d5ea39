"""`indexer_cache_gather`. A program fills a block of the result's rows, and finds each one's request by bisection."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin, bound
from backends.portable.runtime.launch import Launch
from backends.portable.runtime.pages import column_offset, in_cache, row_offset


@triton.jit(do_not_specialize=["count", "requests", "steps", "P", "last_page"])
def hal_indexer_cache_gather(
    k_cache,
    page_table,
    offsets,
    keys,
    scales,
    count,
    requests,
    steps,
    P,
    last_page,
    D: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    begin(PROLOGUE)
    request = tl.zeros((BLOCK_N,), tl.int32)
    for step in range(bound(steps)):
        later = request + (1 << (steps - 1 - step))
        has_begun = tl.load(offsets + later, later < requests, other=2**31 - 1) <= rows
        request = tl.where(has_begun & (later < requests), later, request)
    positions = rows - tl.load(offsets + request)
    is_key = (rows < tl.load(offsets + request + 1, request < requests, other=0)) & (positions >= 0)
    positions = positions.to(tl.uint32)
    is_key &= positions // PAGE_SIZE < P
    entries = tl.load(page_table + request.to(tl.int64) * P + positions // PAGE_SIZE, is_key, other=0)
    pages, places = in_cache(entries, last_page).to(tl.int64), (positions % PAGE_SIZE).to(tl.int64)

    at_scales = fp8.typed(k_cache, tl.float32) + pages * (PAGE_STRIDE // 4) + PAGE_SIZE * D // 4 + places
    factors = tl.load(at_scales, is_key, other=0.0)
    for first in range(0, D, BLOCK_D):
        d = first + tl.arange(0, BLOCK_D)[None, :]
        at_rows = k_cache + (pages * PAGE_STRIDE + row_offset(places, D, KEY_TILE))[:, None]
        values = tl.load(at_rows + column_offset(d, KEY_TILE), is_key[:, None] & (d < D), other=0)
        tl.store(keys + rows[:, None] * D + d, values, (rows < count)[:, None] & (d < D))
    tl.store(scales + rows, factors, rows < count)


def launcher(target: Target, k_cache: Tensor, page_table: Tensor, offsets: Tensor, *, count: int, **_: Any) -> Run:
    (pages, page_size, token_bytes), (requests, table_width) = k_cache.shape, page_table.shape
    block_d = min(ceil_pow2(token_bytes - 4), 256)
    block_n = min(8192 // block_d, 128)
    return Launch(
        hal_indexer_cache_gather,
        target,
        cdiv(count, block_n),
        count=count,
        requests=requests,
        steps=max(requests - 1, 0).bit_length(),
        P=table_width if pages else 0,
        last_page=pages - 1,
        D=token_bytes - 4,
        PAGE_SIZE=page_size,
        PAGE_STRIDE=k_cache.stride(0),
        KEY_TILE=target.key_tile,
        BLOCK_N=block_n,
        BLOCK_D=block_d,
    )
