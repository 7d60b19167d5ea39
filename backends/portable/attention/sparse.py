"""`sparse_mla_decode`. A program takes some heads of a row through its lists, with an online softmax.

Few rows would leave the GPU idle, so their tiles are dealt out to several programs and merged afterwards. The
batch-invariant launcher never does that. A cache row is a tuple of pieces, since 448 and 576 are no powers of two.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, ceil_pow2, clamp, floor_pow2
from backends.portable.attention.cache_write import (
    GROUP,
    QUANTISED,
    V32_BYTES,
    V32_D,
    V32_GROUP,
    V32_QUANTISED,
    V32_ROTARY_START,
    VALUE_BYTES,
)
from backends.portable.runtime import fp8
from backends.portable.runtime.device import LOG2_E, begin, bound, dot, pinned, rounded
from backends.portable.runtime.launch import Launch
from ops.attention.cache import DEFAULT_FP8, is_packed
from ops.attention.sparse import LIST_NAMES, value_width

_LOWEST_SCORE = tl.constexpr(-1e30)  # Below every score, yet finite: the difference of two is no NaN.
_PACKED_PIECES = {512: (0, 256, 384, 448, 512), 576: (0, 256, 512, 576)}
_LONG_LIST = 1024


@triton.jit
def _piece(cache, pages, places, is_key, LAYOUT: tl.constexpr, FIRST: tl.constexpr, END: tl.constexpr,
           D: tl.constexpr, ENCODING: tl.constexpr, dtype: tl.constexpr):  # fmt: skip
    """Columns FIRST to END of some cache rows. LAYOUT is the page size, then the cache's strides."""
    d = FIRST + tl.arange(0, END - FIRST)[None, :]
    if cache.dtype.element_ty != tl.uint8:
        at = (pages * LAYOUT[1] + places * LAYOUT[2])[:, None] + d.to(tl.int64) * LAYOUT[3]
        return tl.load(cache + at, is_key[:, None] & (d < D), other=0.0)
    elif END == D:
        if D == V32_D:
            halves = pages * (LAYOUT[1] // 2) + places * (V32_BYTES // 2) + (V32_ROTARY_START // 2 - FIRST)
        else:
            halves = pages * (LAYOUT[1] // 2) + places * (VALUE_BYTES // 2) - QUANTISED // 2
        rotary = tl.load(fp8.typed(cache, tl.bfloat16) + halves[:, None] + d, is_key[:, None], other=0.0)
        return rotary if dtype == tl.bfloat16 else rotary.to(tl.float32).to(dtype)
    else:
        WIDTH: tl.constexpr = V32_GROUP if D == V32_D else GROUP
        groups, columns = FIRST // WIDTH + tl.arange(0, (END - FIRST) // WIDTH)[None, :, None], tl.arange(0, WIDTH)
        page, place, mask = cache + (pages * LAYOUT[1])[:, None, None], places[:, None, None], is_key[:, None, None]
        token = page + place * (V32_BYTES if D == V32_D else VALUE_BYTES)
        stored = tl.load(token + groups * WIDTH + columns[None, None, :], mask, 0)
        if D == V32_D:
            scales = tl.load(fp8.typed(token + V32_QUANTISED, tl.float32) + groups, mask, 0.0)
        else:
            exponents = tl.load(page + LAYOUT[0] * VALUE_BYTES + place * 8 + groups, mask, 0)
            scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        values = fp8.decoded(stored, ENCODING, tl.float32) * scales
        if ENCODING == fp8.NATIVE_FN:
            return tl.reshape(values.to(dtype), (pages.shape[0], END - FIRST))
        else:  # In software, decoding is most of the work, so no warp must repeat another's.
            narrow = rounded(values, dtype) if D == V32_D else fp8.exactly(values, dtype)
            return pinned(tl.reshape(narrow, (pages.shape[0], END - FIRST)))


@triton.jit
def _walk(state, queries, cache, slots, count, capacity, first, step, score_scale, LAYOUT: tl.constexpr,
          PIECES: tl.constexpr, D: tl.constexpr, ENCODING: tl.constexpr, TILE: tl.constexpr):  # fmt: skip
    """Folds tiles `first`, `first + step` and so on of one list into the softmax."""
    row_max, row_sum, accumulator = state
    for tile in range(bound(first), bound(tl.cdiv(count, TILE)), bound(step)):
        index = tile * TILE + tl.arange(0, TILE)
        slot = tl.load(slots + index, index < count, other=-1)
        is_key = (slot >= 0) & (slot < capacity)
        pages, places = (slot // LAYOUT[0]).to(tl.int64), (slot % LAYOUT[0]).to(tl.int64)
        keys, scores = (), tl.zeros((row_max.shape[0], TILE), tl.float32)
        for p in tl.static_range(len(queries)):
            piece = _piece(
                cache, pages, places, is_key, LAYOUT, PIECES[p], PIECES[p + 1], D, ENCODING, queries[p].dtype
            )
            scores = dot(queries[p], tl.trans(piece), scores, "ieee")
            keys = keys + (piece,)  # type: ignore[assignment]
        scores = tl.where(is_key[None, :], scores * score_scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
        narrow, updated = rounded(weights, queries[0].dtype), ()
        for p in tl.static_range(len(accumulator)):
            updated = updated + (dot(narrow, keys[p], accumulator[p] * decay[:, None], "ieee"),)  # type: ignore[assignment]
        accumulator = updated
    return row_max, row_sum, accumulator


@triton.jit
def _length(lens, row, width):
    return width if lens is None else tl.minimum(tl.maximum(tl.load(lens + row), 0), width)


@triton.jit
def _end_of_list(slots, count):
    """Past its last slot that is no hole."""
    ends = tl.zeros((1024,), tl.int32)
    for first in range(0, bound(count), 1024):
        index = first + tl.arange(0, 1024)
        ends = tl.where(tl.load(slots + index, index < count, other=-1) >= 0, index + 1, ends)
    return tl.max(ends)


@triton.jit
def _inverse_row_sum(row_max, row_sum, sinks, heads, is_head):
    if sinks is not None:
        row_sum += tl.where(row_sum == 0, 0.0, tl.exp2(tl.load(sinks + heads, is_head, other=0.0) * LOG2_E - row_max))
    return tl.where(row_sum == 0, 0.0, 1 / row_sum)


@triton.jit(do_not_specialize=["W", "C", "window_capacity", "compressed_capacity", "splits", "scans"])
def hal_sparse_mla_decode_split_kv(
    q,
    window_cache,
    window_slots,
    compressed_cache,
    compressed_slots,
    sinks,
    window_lens,
    compressed_lens,
    out,  # With `softmaxes`, the partial sums [M, HEADS, splits, V].
    softmaxes,
    W,
    C,
    window_capacity,
    compressed_capacity,
    splits,
    scans,
    score_scale,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    V: tl.constexpr,
    WINDOW: tl.constexpr,
    COMPRESSED: tl.constexpr,
    PIECES: tl.constexpr,
    WINDOW_ENCODING: tl.constexpr,
    COMPRESSED_ENCODING: tl.constexpr,
    BLOCK_H: tl.constexpr,
    TILE: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    part = tl.program_id(0) // tl.cdiv(HEADS, BLOCK_H)
    row, split = (part // splits).to(tl.int64), part % splits
    heads = tl.program_id(0) % tl.cdiv(HEADS, BLOCK_H) * BLOCK_H + tl.arange(0, BLOCK_H)
    is_head, query_rows = heads < HEADS, row * HEADS + heads
    begin(PROLOGUE)
    queries, accumulator = (), ()
    for p in tl.static_range(len(PIECES) - 1):
        d = tl.arange(PIECES[p], PIECES[p + 1])[None, :]
        query = tl.load(q + query_rows[:, None] * D + d, is_head[:, None] & (d < D), other=0.0)
        queries = queries + (query,)  # type: ignore[assignment]
        if PIECES[p] < V:
            accumulator = accumulator + (tl.zeros(query.shape, tl.float32),)  # type: ignore[assignment]
    state = tl.full((BLOCK_H,), _LOWEST_SCORE, tl.float32), tl.zeros((BLOCK_H,), tl.float32), accumulator
    state = _walk(state, queries, window_cache, window_slots + row * W, _length(window_lens, row, W), window_capacity,
                  split, splits, score_scale, WINDOW, PIECES, D, WINDOW_ENCODING, TILE)  # fmt: skip
    if compressed_cache is not None:
        slots, first = compressed_slots + row * C, (split + splits - tl.cdiv(W, TILE) % splits) % splits
        count = _length(compressed_lens, row, C)
        if scans:
            count = _end_of_list(slots, C)
        state = _walk(state, queries, compressed_cache, slots, count, compressed_capacity, first, splits,
                      score_scale, COMPRESSED, PIECES, D, COMPRESSED_ENCODING, TILE)  # fmt: skip

    row_max, row_sum, accumulator = state
    out_rows = query_rows * splits + split
    if softmaxes is None:
        factor = _inverse_row_sum(row_max, row_sum, sinks, heads, is_head)[:, None]
    else:
        factor = 1.0
        tl.store(softmaxes + 2 * out_rows, row_max, is_head)
        tl.store(softmaxes + 2 * out_rows + 1, row_sum, is_head)
    for p in tl.static_range(len(accumulator)):
        d = tl.arange(PIECES[p], PIECES[p + 1])[None, :]
        result = rounded(accumulator[p] * factor, out.dtype.element_ty)
        tl.store(out + out_rows[:, None] * V + d, result, is_head[:, None] & (d < V))


@triton.jit(do_not_specialize=["splits"])
def hal_sparse_mla_decode_merge(
    partials,
    softmaxes,
    sinks,
    out,
    splits,
    HEADS: tl.constexpr,
    V: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    parts, is_part = row * splits + tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_S) < splits
    begin(PROLOGUE)
    sums = tl.load(partials + parts[:, None] * V + d[None, :], is_part[:, None] & (d < V)[None, :], other=0.0)
    row_maxes = tl.load(softmaxes + 2 * parts, is_part, other=_LOWEST_SCORE)
    row_sums = tl.load(softmaxes + 2 * parts + 1, is_part, other=0.0)
    row_max = tl.max(row_maxes)
    shares = tl.exp2(row_maxes - row_max)
    factor = _inverse_row_sum(row_max, tl.sum(row_sums * shares), sinks, row % HEADS, True)
    tl.store(out + row * V + d, rounded(tl.sum(sums * shares[:, None], 0) * factor, out.dtype.element_ty), d < V)


class Tiling(NamedTuple):
    block_h: int
    tile: int
    warps: int
    stages: int
    programs: int
    """For each SM; splits make up the number."""


def _tiling(target: Target, q: Tensor, cache: Tensor) -> Tiling:
    rows, heads = floor_pow2(len(q)), q.shape[1]
    # On AMD, registers run out before shared memory does.
    if q.dtype == torch.float32 or not target.has_large_smem or target.platform.vendor != "nvidia":
        return Tiling(block_h=16, tile=16 if q.dtype == torch.float32 else 32, warps=4, stages=1, programs=2)
    if heads >= 64 and (target.invariant or rows * heads >= 1024):
        if target.platform.arch != "sm90":  # The sums of 64 heads fill all of Blackwell's tensor memory, or more.
            return Tiling(block_h=32, tile=32, warps=8, stages=2, programs=1)
        return Tiling(block_h=64, tile=64, warps=8, stages=1 if is_packed(cache) else 2, programs=1)
    return Tiling(block_h=16, tile=32, warps=4, stages=2, programs=2)


def _pieces(cache: Tensor, head_dim: int) -> tuple[int, ...]:
    if is_packed(cache):
        return _PACKED_PIECES[head_dim]
    return (0, 512, 576) if head_dim > 512 else (0, max(ceil_pow2(head_dim), 16))


def _list(name: str, cache: Tensor | None, slots: Tensor | None) -> dict[str, Any]:
    if cache is None or slots is None:
        return {name[0].upper(): 0, f"{name}_capacity": 0, name.upper(): None}
    pages, page_size, _ = cache.shape
    layout = (page_size, *cache.stride())
    return {name[0].upper(): slots.shape[1], f"{name}_capacity": pages * page_size, name.upper(): layout}


def launcher(target: Target, q: Tensor, *lists: Any, softmax_scale: float, **given: Any) -> Run:
    (rows, heads, head_dim), tiling = q.shape, target.tiling(_tiling(target, q, lists[0]))
    layouts = _list("window", *lists[:2]) | _list("compressed", *lists[2:])
    for name in LIST_NAMES:
        layouts[f"{name.upper()}_ENCODING"] = fp8.encoding(given.get(f"{name}_fp8_dtype", DEFAULT_FP8), target.platform)
    tiles, head_blocks = sum(cdiv(layouts[width], tiling.tile) for width in "WC"), cdiv(heads, tiling.block_h)

    def most_splits(rows: int) -> int:
        room = tiling.programs * target.platform.num_sms // (rows * head_blocks)
        return 1 if target.invariant else clamp(min(room, tiles), 1, 32)

    splits = cdiv(tiles, cdiv(tiles, most_splits(rows))) if tiles else 1
    v_dim = value_width(q, **given)
    sizes, block_d = {"splits": splits, "HEADS": heads, "V": v_dim}, max(ceil_pow2(v_dim), 16)
    launch = Launch(
        hal_sparse_mla_decode_split_kv,
        target,
        rows * head_blocks * splits,
        **layouts,
        **sizes,
        scans=int(layouts["C"] > _LONG_LIST and given.get("compressed_lens") is None),
        score_scale=softmax_scale * LOG2_E.value,
        D=head_dim,
        PIECES=_pieces(lists[0], head_dim),
        BLOCK_H=tiling.block_h,
        TILE=tiling.tile,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if splits == 1:
        return lambda *tensors: launch(*tensors, None)
    block_s = ceil_pow2(most_splits(floor_pow2(rows)))
    launch_merge = Launch(hal_sparse_mla_decode_merge, target, rows * heads, **sizes, BLOCK_S=block_s, BLOCK_D=block_d)
    new_partials, new_softmaxes = (allocator(q.device, torch.float32, rows, heads, splits, n) for n in (v_dim, 2))

    def run(*tensors: Tensor | None) -> None:
        partials, softmaxes = new_partials(), new_softmaxes()
        launch(*tensors[:-1], partials, softmaxes)
        launch_merge(partials, softmaxes, tensors[5], tensors[-1])

    return run
