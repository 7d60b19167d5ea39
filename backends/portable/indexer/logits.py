"""The indexer's scores. A row's programs take its tiles of keys in turn, so any length is shared evenly."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin, bound, dot
from backends.portable.runtime.launch import Launch
from backends.portable.runtime.pages import column_offset, in_cache, row_offset


@triton.jit
def fill_tail(scores, length, width, first, step, TILE: tl.constexpr):
    """-inf from a row's `length` on, in tiles `first`, `first + step` and so on of what is left."""
    for start in range(bound(length + first * TILE), bound(width), bound(step * TILE)):
        positions = start + tl.arange(0, TILE)
        tl.store(scores + positions, float("-inf"), positions < width)


@triton.jit
def key_range(starts, ends, count, width):
    """A row's first key and how many it has, within the keys and the result."""
    first = tl.minimum(tl.maximum(tl.load(starts), 0), count)
    return first, tl.minimum(tl.minimum(tl.maximum(tl.load(ends), first), count) - first, width)


@triton.jit
def _query(
    q,
    weights,
    row,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    ENCODING: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    heads, d = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_D)[None, :]
    queries = fp8.operand(q + (row * HEADS + heads[:, None]) * D + d, (heads < HEADS)[:, None] & (d < D), ENCODING)
    return tl.trans(queries), tl.load(weights + row * HEADS + heads, heads < HEADS, other=0.0)[None, :]


@triton.jit
def _scores(keys, scales, queries, head_weights):
    products = dot(keys, queries, tl.zeros((keys.shape[0], queries.shape[1]), tl.float32))
    return tl.sum(tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * head_weights, 1) * scales


@triton.jit(do_not_specialize=["P", "last_page", "longest", "splits"])
def hal_indexer_logits(
    q,
    weights,
    k_cache,
    page_table,
    seq_lens,
    out,
    P,
    last_page,
    longest,
    splits,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    ENCODING: tl.constexpr,
    MMA_TYPE: tl.constexpr,
    STAGES: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    row, split = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    d, width = tl.arange(0, BLOCK_D)[None, :], P * PAGE_SIZE
    page_table += row * P
    out += row * width
    begin(PROLOGUE)
    length = tl.minimum(tl.maximum(tl.load(seq_lens + row), 0), longest)
    queries, head_weights = _query(fp8.typed(q, MMA_TYPE), weights, row, HEADS, D, ENCODING, BLOCK_H, BLOCK_D)

    for tile in tl.range(bound(split), bound(tl.cdiv(length, TILE)), bound(splits), num_stages=STAGES):
        positions = tile * TILE + tl.arange(0, TILE)
        is_key = positions < length
        if PAGE_SIZE % TILE == 0:
            pages = in_cache(tl.load(page_table + tile * TILE // PAGE_SIZE), last_page).to(tl.int64)
            places = tile * TILE % PAGE_SIZE + tl.arange(0, TILE)
        else:
            pages = in_cache(tl.load(page_table + positions // PAGE_SIZE, is_key, other=0), last_page).to(tl.int64)
            places = positions % PAGE_SIZE
        at_rows = fp8.typed(k_cache, MMA_TYPE) + (pages * PAGE_STRIDE + row_offset(places, D, KEY_TILE))[:, None]
        keys = fp8.operand(at_rows + column_offset(d, KEY_TILE), is_key[:, None] & (d < D), ENCODING)
        at_scales = fp8.typed(k_cache, tl.float32) + pages * (PAGE_STRIDE // 4) + PAGE_SIZE * D // 4 + places
        scales = tl.load(at_scales, is_key, other=0.0)
        tl.store(out + positions, _scores(keys, scales, queries, head_weights), is_key)
    fill_tail(out, length, width, split, splits, 512)


@triton.jit(do_not_specialize=["count", "width", "splits"])
def hal_indexer_prefill_logits(
    q,
    weights,
    keys,
    scales,
    starts,
    ends,
    out,
    count,
    width,
    splits,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    ENCODING: tl.constexpr,
    MMA_TYPE: tl.constexpr,
    STAGES: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    row, split = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    d = tl.arange(0, BLOCK_D)[None, :]
    begin(PROLOGUE)
    first, length = key_range(starts + row, ends + row, count, width)
    keys = fp8.typed(keys, MMA_TYPE) + first.to(tl.int64) * D
    queries, head_weights = _query(fp8.typed(q, MMA_TYPE), weights, row, HEADS, D, ENCODING, BLOCK_H, BLOCK_D)

    for start in tl.range(bound(split * TILE), bound(length), bound(splits * TILE), num_stages=STAGES):
        positions = start + tl.arange(0, TILE)
        is_key = positions < length
        tile = fp8.operand(keys + positions.to(tl.int64)[:, None] * D + d, is_key[:, None] & (d < D), ENCODING)
        factors = tl.load(scales + first + positions, is_key, other=0.0)
        tl.store(out + row * width + positions, _scores(tile, factors, queries, head_weights), is_key)
    fill_tail(out + row * width, length, width, split, splits, 512)


class Tiling(NamedTuple):
    tile: int
    warps: int
    stages: int
    programs: int
    """For each SM. Only this may follow the batch."""


def _launch(kernel: Any, target: Target, q: Tensor, width: int, /, **layout: int) -> Launch:
    rows, heads, head_dim = q.shape
    tiling = target.tiling(Tiling(tile=64, warps=4, stages=5 if target.has_large_smem else 2, programs=6))
    splits = clamp(tiling.programs * target.platform.num_sms // rows, 1, cdiv(width, tiling.tile))
    return Launch(
        kernel,
        target,
        rows * splits,
        **layout,
        splits=splits,
        HEADS=heads,
        D=head_dim,
        ENCODING=fp8.encoding(q.dtype, target.platform),
        MMA_TYPE=fp8.mma_type(target.platform, q.dtype),
        STAGES=tiling.stages,
        TILE=tiling.tile,
        BLOCK_H=max(ceil_pow2(heads), 16),
        BLOCK_D=max(ceil_pow2(head_dim), 32),
        num_warps=tiling.warps,
    )


def launcher(target: Target, q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor) -> Run:
    (pages, page_size, _), table_width = k_cache.shape, page_table.shape[1]
    width = table_width * page_size
    paging = {"P": table_width, "last_page": pages - 1, "PAGE_SIZE": page_size, "PAGE_STRIDE": k_cache.stride(0)}
    return _launch(
        hal_indexer_logits, target, q, width, longest=width if pages else 0, KEY_TILE=target.key_tile, **paging
    )


def prefill_launcher(target: Target, q: Tensor, weights: Tensor, keys: Tensor, *_: Tensor, width: int | None) -> Run:
    width = len(keys) if width is None else width
    return _launch(hal_indexer_prefill_logits, target, q, width, count=len(keys), width=width)
