"""`paged_attention`: one kernel for decode, prefill and any mix, and a merge for the requests that it splits.

A tile is some of a request's rows, where a row is one query token at one of the heads that share a KV head. Lengths are
known only on the device, so every program works out the whole batch's splits and finds its own tile and split in them.

The batch-invariant form cuts every context at the multiples of SEGMENT, attends to each segment from scratch and folds
them from first to last. It folds in registers where a request is whole and in the merge where it is split, by the same
operations. So neither the splits nor a row's place in a tile, and thus neither the batch nor the phase, changes a bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, ceil_pow2, clamp
from backends.common.paged_attention import is_prefill
from backends.portable.attention.kv_write import row_strides, scale_strides
from backends.portable.runtime.device import LOG2_E, begin, bound, dot, rounded
from backends.portable.runtime.fp8 import decoded, encoding
from backends.portable.runtime.launch import Launch
from backends.portable.runtime.pages import in_cache

_REQUESTS_AT_A_TIME = tl.constexpr(256)
_LOWEST_SCORE = tl.constexpr(-1e30)  # Below every score, yet finite: the difference of two is no NaN.
_MOST_SPLITS = tl.constexpr(128)
_WORKSPACE_BYTES = 128 * 2**20


@triton.jit
def _folded(row_max, row_sum, accumulator, part_max, part_sum, part):
    new_max = tl.maximum(row_max, part_max)
    decay, weight = tl.exp2(row_max - new_max), tl.exp2(part_max - new_max)
    accumulator = tl.fma(part, weight[:, None], accumulator * decay[:, None])
    return new_max, tl.fma(part_sum, weight, row_sum * decay), accumulator


@triton.jit
def _finished(row_max, row_sum, accumulator, sinks, v_scale, heads, GROUP: tl.constexpr, SCALE_STRIDE: tl.constexpr):
    factor = 1.0
    if sinks is not None:
        sink = tl.maximum(tl.load(sinks + heads).to(tl.float32) * LOG2_E, _LOWEST_SCORE)
        new_max = tl.maximum(row_max, sink)
        factor = tl.exp2(row_max - new_max)
        row_sum = tl.fma(row_sum, factor, tl.exp2(sink - new_max))
    if v_scale is not None:
        factor *= tl.load(v_scale + heads // GROUP * SCALE_STRIDE)
    return accumulator * (factor / tl.where(row_sum == 0, 1.0, row_sum))[:, None]


@triton.jit
def _empty(ROWS: tl.constexpr, BLOCK_D: tl.constexpr):
    row_max = tl.full((ROWS,), _LOWEST_SCORE, tl.float32)
    return row_max, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, BLOCK_D), tl.float32)


@triton.jit
def _pages(table, start, end, last_page, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr):
    tokens = start if PAGE_SIZE % BLOCK_N == 0 else start + tl.arange(0, BLOCK_N)[:, None]
    return in_cache(tl.load(table + tokens.to(tl.uint32) // PAGE_SIZE, tokens < end, other=0), last_page)


@triton.jit
def _block(cache, pages, places, mask, STRIDES: tl.constexpr, BLOCK_D: tl.constexpr):
    columns = tl.arange(0, BLOCK_D)[None, :].to(tl.int64)
    return tl.load(cache + pages.to(tl.int64) * STRIDES[0] + places * STRIDES[1] + columns * STRIDES[3], mask, other=0)


@triton.jit
def _exact_sum(weights):
    """Of each row's weights, from 0 to 1, in fixed point: a tile's shape then has no say in how the sum is rounded."""
    units = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(units, 1).to(tl.float32) * (1 / (1 << 23))


@triton.jit
def _attend(q, keys, values, table, last_page, score_scale, positions, first_position, oldest, first, end,
            WINDOW: tl.constexpr, D: tl.constexpr, PAGE_SIZE: tl.constexpr, K_STRIDES: tl.constexpr,
            V_STRIDES: tl.constexpr, ENCODING: tl.constexpr, BLOCK_N: tl.constexpr, EXACT: tl.constexpr):  # fmt: skip
    """Online softmax over the tokens from `first`, a multiple of BLOCK_N, to `end`. No row sees one before `oldest`."""
    BLOCK_M: tl.constexpr = q.shape[0]
    BLOCK_D: tl.constexpr = q.shape[1]
    row_max, row_sum, accumulator = _empty(BLOCK_M, BLOCK_D)
    lanes = tl.arange(0, BLOCK_N)
    pages = _pages(table, first, end, last_page, PAGE_SIZE, BLOCK_N)
    for start in range(bound(first), bound(end), BLOCK_N):
        tokens = start + lanes
        places = ((lanes if BLOCK_N % PAGE_SIZE == 0 else tokens.to(tl.uint32)) % PAGE_SIZE).to(tl.int64)[:, None]
        is_read = tokens[:, None] < end
        if WINDOW:  # Engines free the pages that have left the window.
            is_read &= tokens[:, None] >= oldest
        if D < BLOCK_D:
            is_read &= tl.arange(0, BLOCK_D)[None, :] < D
        k = decoded(_block(keys, pages, places, is_read, K_STRIDES, BLOCK_D), ENCODING, q.dtype)
        v = decoded(_block(values, pages, places, is_read, V_STRIDES, BLOCK_D), ENCODING, q.dtype)
        pages = _pages(table, start + BLOCK_N, end, last_page, PAGE_SIZE, BLOCK_N)
        scores = dot(q, tl.trans(k), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)) * score_scale
        if WINDOW:
            ages = positions[:, None] - tokens[None, :]
            scores = tl.where((ages >= 0) & (ages < WINDOW), scores, float("-inf"))
        elif start + BLOCK_N - 1 > first_position:
            scores = tl.where(tokens[None, :] <= positions[:, None], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum, row_max = tl.fma(row_sum, decay, _exact_sum(weights) if EXACT else tl.sum(weights, 1)), new_max
        accumulator = dot(rounded(weights, q.dtype), v, accumulator * decay[:, None])
    return row_max, row_sum, accumulator


@triton.jit
def _extent(seq_lens, query_starts, request, mask, T, longest, WINDOW: tl.constexpr, STEP: tl.constexpr):
    """A request's first query and their number, its length, and the multiple of STEP from which it is read."""
    start = tl.minimum(tl.maximum(tl.load(query_starts + request, mask, other=0), 0), T)
    queries = tl.minimum(tl.maximum(tl.load(query_starts + request + 1, mask, other=0), start), T) - start
    length = tl.minimum(tl.maximum(tl.load(seq_lens + request, mask, other=0), 0), longest)
    origin = tl.maximum(length - queries - WINDOW + 1, 0) // STEP * STEP if WINDOW else 0 * length
    return start, queries, length, origin


@triton.jit(do_not_specialize=["first_request", "requests", "T", "last_page", "longest", "share", "capacity", "P"])
def hal_paged_attention_split_kv(
    q,
    k_cache,
    v_cache,
    page_table,
    seq_lens,
    query_starts,
    sinks,
    k_scale,
    v_scale,
    out,
    partials,  # [capacity, HEADS, D]
    statistics,  # [capacity, HEADS, 2]: each partial's maximum, in base 2, and sum.
    schedule,  # [T, 2]: a token's first partial, and their number.
    first_request,
    requests,
    T,
    last_page,
    longest,
    share,  # Into how many pieces, about, the batch's work at one KV head is cut.
    capacity,
    score_scale,
    P,
    q_token_stride,
    q_head_stride,
    q_column_stride,
    K_STRIDES: tl.constexpr,
    V_STRIDES: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    ENCODING: tl.constexpr,
    SEGMENT: tl.constexpr,
    SHORTEST_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PROLOGUE: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    STEP: tl.constexpr = SEGMENT if SEGMENT else BLOCK_N
    item, kv_head = tl.program_id(0) // KV_HEADS, (tl.program_id(0) % KV_HEADS).to(tl.int64)
    batch = tl.arange(0, _REQUESTS_AT_A_TIME)
    if PREFETCH is not None:  # A short decode is mostly a chain of loads that wait for each other.
        PREFETCH(seq_lens + first_request)
        PREFETCH(query_starts + first_request)
        PREFETCH(page_table + tl.minimum(32 * tl.program_id(0).to(tl.int64), requests.to(tl.int64) * P - 1))
    begin(PROLOGUE)
    _, counts, lengths, origins = _extent(
        seq_lens, query_starts, first_request + batch, batch < requests, T, longest, WINDOW, STEP
    )
    all_tiles, all_steps = tl.cdiv(counts * GROUP, BLOCK_M), tl.cdiv(lengths - origins, STEP)
    fair = tl.maximum(tl.sum(all_tiles.to(tl.float32) * all_steps) / share, SHORTEST_SPLIT / STEP)
    all_splits = tl.minimum(tl.maximum((all_steps / fair + 0.25).to(tl.int32), 1), tl.minimum(all_steps, _MOST_SPLITS))
    needs = tl.where(all_splits > 1, counts.to(tl.int64) * (all_steps if SEGMENT else all_splits), 0)
    needs = tl.where(needs <= capacity, needs, 0).to(tl.int32)
    slot_ends = tl.cumsum(needs, 0)
    all_splits = tl.where((needs > 0) & (slot_ends <= capacity), all_splits, 1)
    item_ends = tl.cumsum(all_tiles * all_splits, 0)
    place = item - item_ends + all_tiles * all_splits
    # In one word, since every sum over the batch is a barrier: 24 bits, 23, 8 and 8.
    word = (place.to(tl.int64) << 39) | ((slot_ends - needs).to(tl.int64) << 16) | (batch << 8) | all_splits
    word = tl.sum(tl.where((place >= 0) & (item < item_ends), word, 0))
    if word == 0:
        return
    place, first_slot = (word >> 39).to(tl.int32), (word >> 16).to(tl.int32) & 0x7FFFFF
    request, splits = first_request + (word >> 8 & 0xFF), (word & 0xFF).to(tl.int32)

    start, queries, length, origin = _extent(seq_lens, query_starts, request, True, T, longest, WINDOW, STEP)
    steps, split = tl.cdiv(length - origin, STEP), place % splits
    first_row = (tl.cdiv(queries * GROUP, BLOCK_M) - 1 - place // splits) * BLOCK_M  # The longest rows go first.
    rows, columns = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    is_row, heads = rows < queries * GROUP, kv_head * GROUP + rows % GROUP
    tokens, is_value = (start + rows // GROUP).to(tl.int64), is_row[:, None] & (columns < D)
    q_rows = q + tokens * q_token_stride + heads * q_head_stride
    tile = tl.load(q_rows[:, None] + columns.to(tl.int64) * q_column_stride, is_value, other=0)
    if k_scale is not None:
        score_scale *= tl.load(k_scale + kv_head * SCALE_STRIDES[0])

    positions, first_position = length - queries + rows // GROUP, length - queries + first_row // GROUP
    newest = tl.minimum(length - queries + (first_row + BLOCK_M - 1) // GROUP + 1, length)
    oldest = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
    first, end = origin + steps * split // splits * STEP, origin + steps * (split + 1) // splits * STEP
    parts = tl.where(splits > 1, steps if SEGMENT else splits, 0)
    slots = first_slot + rows // GROUP * parts
    if (split == 0) & (kv_head == 0):
        tl.store(schedule + 2 * tokens, slots, is_row & (heads == 0))
        tl.store(schedule + 2 * tokens + 1, parts, is_row & (heads == 0))

    keys, values = k_cache + kv_head * K_STRIDES[2], v_cache + kv_head * V_STRIDES[2]
    table, floor = page_table + request * P, oldest // BLOCK_N * BLOCK_N
    if SEGMENT:
        row_max, row_sum, accumulator = _empty(BLOCK_M, BLOCK_D)
        if splits == 1:
            first, end = oldest // SEGMENT * SEGMENT + 0 * first, newest
        for edge in range(bound(first), bound(end), SEGMENT):
            part_max, part_sum, part = _attend(
                tile, keys, values, table, last_page, score_scale, positions, first_position, oldest,
                tl.maximum(edge, floor), tl.minimum(edge + SEGMENT, newest),
                WINDOW, D, PAGE_SIZE, K_STRIDES, V_STRIDES, ENCODING, BLOCK_N, SEGMENT > 0,
            )  # fmt: skip
            if splits > 1:
                at = (slots + (edge - origin) // SEGMENT) * (KV_HEADS * GROUP) + heads
                _store_part(partials, statistics, at, is_row, part_max, part_sum, part, D)
            else:
                row_max, row_sum, accumulator = _folded(row_max, row_sum, accumulator, part_max, part_sum, part)
    else:
        row_max, row_sum, accumulator = _attend(
            tile, keys, values, table, last_page, score_scale, positions, first_position, oldest,
            tl.maximum(first, floor), tl.minimum(end, newest),
            WINDOW, D, PAGE_SIZE, K_STRIDES, V_STRIDES, ENCODING, BLOCK_N, SEGMENT > 0,
        )  # fmt: skip
        if splits > 1:
            at = (slots + split) * (KV_HEADS * GROUP) + heads
            _store_part(partials, statistics, at, is_row, row_max, row_sum, accumulator, D)
    if splits == 1:
        result = _finished(row_max, row_sum, accumulator, sinks, v_scale, heads, GROUP, SCALE_STRIDES[1])
        at_out = (tokens * (KV_HEADS * GROUP) + heads)[:, None] * D + columns
        tl.store(out + at_out, rounded(result, out.dtype.element_ty), is_value)


@triton.jit
def _store_part(partials, statistics, at, is_row, row_max, row_sum, accumulator, D: tl.constexpr):
    columns = tl.arange(0, accumulator.shape[1])[None, :]
    tl.store(partials + at[:, None] * D + columns, accumulator, is_row[:, None] & (columns < D))
    tl.store(statistics + 2 * at, row_max, is_row)
    tl.store(statistics + 2 * at + 1, row_sum, is_row)


@triton.jit
def _load_part(partials, statistics, at, is_part, D: tl.constexpr, BLOCK_D: tl.constexpr):
    columns = tl.arange(0, BLOCK_D)
    return (
        tl.load(statistics + 2 * at, is_part, other=_LOWEST_SCORE),
        tl.load(statistics + 2 * at + 1, is_part, other=0.0),
        tl.load(
            partials + tl.expand_dims(at, -1) * D + columns, tl.expand_dims(is_part, -1) & (columns < D), other=0.0
        ),
    )


@triton.jit(do_not_specialize=["first_request", "requests", "B", "capacity"])
def hal_paged_attention_merge(
    query_starts,
    sinks,
    v_scale,
    out,
    partials,
    statistics,
    schedule,
    first_request,
    requests,
    B,
    capacity,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    UNROLL: tl.constexpr,
    IN_ORDER: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    """Also zeroes the rows of no request."""
    HEAD_BLOCKS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64)
    heads = tl.minimum(tl.program_id(0) % HEAD_BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), HEADS - 1)
    columns = tl.arange(0, BLOCK_D)[None, :]
    begin(PROLOGUE)
    first, count = tl.load(schedule + 2 * token), tl.load(schedule + 2 * token + 1)
    is_ours = (token >= tl.load(query_starts + first_request)) & (
        token < tl.load(query_starts + first_request + requests)
    )
    is_padding = (token < tl.load(query_starts)) | (token >= tl.load(query_starts + B))
    count = tl.where(is_ours & (first >= 0) & (first < capacity), tl.minimum(count, capacity - first), 0)
    if (count > 0) | is_padding:
        row_max, row_sum, accumulator = _empty(BLOCK_HEADS, BLOCK_D)
        for done in range(0, bound(count), UNROLL):
            at, left = (first + done) * HEADS + heads, tl.zeros_like(heads) + count - done
            if IN_ORDER:
                parts = ()
                for index in tl.static_range(UNROLL):  # All the loads first, so that their latencies overlap.
                    parts += (_load_part(partials, statistics, at + index * HEADS, index < left, D, BLOCK_D),)  # type: ignore[assignment]
                for index in tl.static_range(UNROLL):
                    row_max, row_sum, accumulator = _folded(row_max, row_sum, accumulator, *parts[index])
            else:
                some = tl.arange(0, UNROLL)[:, None]
                maxima, sums, part = _load_part(
                    partials, statistics, at[None, :] + some * HEADS, some < left[None, :], D, BLOCK_D
                )
                part_max = tl.max(maxima, 0)
                weights = tl.exp2(maxima - part_max[None, :])
                part_sum, part = tl.sum(sums * weights, 0), tl.sum(part * weights[:, :, None], 0)
                row_max, row_sum, accumulator = _folded(row_max, row_sum, accumulator, part_max, part_sum, part)
        result = _finished(row_max, row_sum, accumulator, sinks, v_scale, heads, GROUP, SCALE_STRIDE)
        tl.store(
            out + (token * HEADS + heads)[:, None] * D + columns, rounded(result, out.dtype.element_ty), columns < D
        )


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    per_sm: int
    """The programs that the splits aim at."""
    shortest_split: int = 256
    segment: int = 512
    """The batch-invariant form's. Another would change its bits."""
    merge_parts: int = 16


def _tiling(target: Target, q: Tensor, k_cache: Tensor, page_table: Tensor, group: int) -> Tiling:
    """From benchmarks/paged_attention.py. It follows powers of two, which a warm-up meets."""
    rows = ceil_pow2(len(q)) * group // ceil_pow2(len(page_table))  # A request's mean.
    row_bytes = max(ceil_pow2(q.shape[2]), 16) * q.element_size()
    # Hopper's mma and wgmma give the same bits from 16-bit caches. Otherwise the tile's height may change a row's.
    may_adapt = not target.invariant or (target.platform.arch == "sm90" and q.itemsize == k_cache.itemsize == 2)
    is_decode = may_adapt and rows <= 16 and not is_prefill(q, page_table)
    if not target.has_large_smem or row_bytes > 512:
        block_m = 16 if is_decode or row_bytes > 512 else 64
        return Tiling(block_m=block_m, block_n=clamp(8192 // row_bytes, 16, 64), warps=4, stages=1, per_sm=2)
    block_n = 64 if row_bytes <= 256 else 32
    if is_decode:  # An SM holds three programs. Two waves of them leave fewer SMs idle at the end.
        return Tiling(block_m=16, block_n=block_n, warps=4, stages=3, per_sm=3 if target.invariant else 6)
    if target.platform.arch == "sm90" and may_adapt and rows >= 2048 and row_bytes <= 256:
        return Tiling(block_m=128, block_n=block_n, warps=8, stages=3, per_sm=1)
    return Tiling(block_m=64, block_n=block_n, warps=4, stages=3, per_sm=2)


def launcher(
    target: Target,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor,
    *,
    softmax_scale: float,
    window: int | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    **_: Tensor | None,
) -> Run:
    (tokens, heads, head_dim), (pages, page_size, kv_heads) = q.shape, k_cache.shape[:3]
    requests, group, block_d = len(seq_lens), heads // kv_heads, max(ceil_pow2(head_dim), 16)
    longest = min(page_table.shape[1] * page_size, 2**30) if pages else 0
    tiling = target.tiling(_tiling(target, q, k_cache, page_table, group))
    share = max(target.platform.num_sms * tiling.per_sm // kv_heads, 1)
    if target.invariant:
        capacity = tokens * cdiv(longest, tiling.segment)
    else:
        capacity = min(tokens * _MOST_SPLITS.value, 2 * share * cdiv(tiling.block_m, group))
    capacity = clamp(_WORKSPACE_BYTES // (4 * heads * block_d), 1, clamp(capacity, 1, 2**15))
    strides = scale_strides(k_scale, v_scale)
    merge_heads = 1 if tokens * heads <= 2048 else min(ceil_pow2(heads), 8)

    launches = []
    for first in range(0, max(requests, 1), _REQUESTS_AT_A_TIME.value):
        count = min(_REQUESTS_AT_A_TIME.value, requests - first)
        tiles = (tokens * group + min(count, tokens) * (tiling.block_m - 1)) // tiling.block_m
        # A request with s > 1 splits has at least s - 1/4 fair shares of work for each of its tiles.
        items = min(tiles + share, tiles * max(cdiv(longest, tiling.shortest_split), 1))
        common = {"first_request": first, "requests": count, "capacity": capacity}
        common |= {"GROUP": group, "D": head_dim, "BLOCK_D": block_d}
        common["enable_fp_fusion"] = not target.invariant  # Two builds might contract the same sum differently.
        attend = Launch(
            hal_paged_attention_split_kv,
            target,
            items * kv_heads,
            **common,
            T=tokens,
            last_page=pages - 1,
            longest=longest,
            share=share,
            score_scale=softmax_scale * LOG2_E.value,
            P=page_table.shape[1],
            **row_strides("q", q),
            K_STRIDES=k_cache.stride(),
            V_STRIDES=v_cache.stride(),
            SCALE_STRIDES=strides,
            KV_HEADS=kv_heads,
            PAGE_SIZE=page_size,
            WINDOW=min(window or 0, 2**30),
            ENCODING=encoding(k_cache.dtype, target.platform),
            SEGMENT=tiling.segment if target.invariant else 0,
            SHORTEST_SPLIT=tiling.shortest_split,
            BLOCK_M=tiling.block_m,
            BLOCK_N=tiling.block_n,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        merge = Launch(
            hal_paged_attention_merge,
            target,
            tokens * cdiv(heads, merge_heads),
            **common,
            B=requests,
            HEADS=heads,
            SCALE_STRIDE=strides[1],
            BLOCK_HEADS=merge_heads,
            IN_ORDER=target.invariant,
            UNROLL=tiling.merge_parts if merge_heads == 1 else 4,
        )
        launches.append((attend, merge))
    new_partials = allocator(q.device, torch.float32, capacity, heads, head_dim)
    new_statistics = allocator(q.device, torch.float32, capacity, heads, 2)
    new_schedule = allocator(q.device, torch.int32, tokens, 2)

    def run(*tensors: Tensor | None) -> None:
        *_, query_starts, sinks, _, v_scale, out = tensors
        workspace = new_partials(), new_statistics(), new_schedule()
        for attend, merge in launches:
            attend(*tensors, *workspace)
            merge(query_starts, sinks, v_scale, out, *workspace)

    return run
