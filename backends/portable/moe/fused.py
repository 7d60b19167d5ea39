"""`fused_moe`: sort, two GEMMs that gather their rows, and the sum. A tile's worth of pairs needs no sort.

What lies between the launches has a row for each pair, in the order of the ids.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, ceil_pow2
from backends.portable.activation.swiglu import gated
from backends.portable.moe import mxfp4
from backends.portable.moe.combine import combining
from backends.portable.moe.product import (
    Method,
    Tiling,
    arguments,
    fp8_product,
    method_for,
    product,
    run_of,
    tiling_for,
    width_of,
)
from backends.portable.moe.sort import Sort
from backends.portable.quant import quant_fp8
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin, rounded
from backends.portable.runtime.launch import Launch
from ops.gemm import BLOCK, blocks

Input = Callable[[Tensor], tuple[Tensor, Tensor | None]]
"""Gives a GEMM's activations and their scales."""


@triton.jit
def _find_pairs(ids, order, tiles, tile, pair_count, E, BLOCK_M: tl.constexpr):
    """The tile's expert and pairs, which of those count, and whether any does."""
    lanes = tl.arange(0, BLOCK_M)
    if tiles is None:  # The first pair that names an expert takes all that do.
        expert = tl.load(ids + tile)
        is_pair = tl.load(ids + lanes, lanes < pair_count, other=-1) == expert
        has_work = (expert >= 0) & (expert < E) & (tl.min(tl.where(is_pair, lanes, BLOCK_M)) == tile)
        return expert.to(tl.int64), lanes, is_pair, has_work
    else:
        entry = tiles + tile.to(tl.int64) * 4
        expert, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        return expert.to(tl.int64), tl.load(order + first + lanes, lanes < count, other=0), lanes < count, count > 0


@triton.jit(do_not_specialize=["pair_count", "E"])
def hal_fused_moe_gemm(
    a,
    a_scale,
    w,
    w_scale,
    ids,
    order,
    tiles,
    out,
    pair_count,
    E,
    limit,  # None for the second GEMM, which has no SwiGLU.
    w_expert_stride,
    w_row_stride,
    w_k_stride,
    N: tl.constexpr,
    K: tl.constexpr,
    A_WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    METHOD: tl.constexpr,
    RUN: tl.constexpr,
    HAS_BF16_MULTIPLY: tl.constexpr,
    A_ENCODING: tl.constexpr,
    W_ENCODING: tl.constexpr,
    MMA_TYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    ANY_SCALE: tl.constexpr,
    KNOWS_PAIRS: tl.constexpr,  # Whether they were complete before the launch ahead of this one began.
    PROLOGUE: tl.constexpr,
):
    BLOCK_OUT: tl.constexpr = BLOCK_N if limit is None else BLOCK_N // 2
    COLUMN_TILES: tl.constexpr = (OUT_WIDTH + BLOCK_OUT - 1) // BLOCK_OUT
    first_column, lanes = tl.program_id(0) % COLUMN_TILES * BLOCK_OUT, tl.arange(0, BLOCK_N)
    if limit is None:
        columns = first_column + lanes
        is_column = (columns < N) | (N % BLOCK_N == 0)
    else:  # Eight gates, then their eight others: a thread has rows r and r + 8 of an NVIDIA accumulator.
        gates = mxfp4.source_of(first_column + lanes // 16 * 8 + lanes % 8, RUN)
        columns = gates + lanes // 8 % 2 * (N // 2)
        is_column = (gates < N // 2) | (N // 2 == COLUMN_TILES * BLOCK_OUT and N // 2 == OUT_WIDTH)
    if not KNOWS_PAIRS:
        begin(PROLOGUE)
    tile = tl.program_id(0) // COLUMN_TILES
    expert, pairs, is_pair, has_work = _find_pairs(ids, order, tiles, tile, pair_count, E, BLOCK_M)
    w_rows = w + expert * w_expert_stride + columns.to(tl.int64) * w_row_stride
    if KNOWS_PAIRS:
        begin(PROLOGUE)
    if not has_work:
        return

    rows = (pairs // PAIRS_A_ROW).to(tl.int64)
    if MMA_TYPE is None:
        result = product(
            a, a_scale, rows, is_pair, w_rows, w_scale, w_k_stride, expert, columns, is_column, tl.cdiv(K, BLOCK_K),
            N, K, A_WIDTH, METHOD, RUN, HAS_BF16_MULTIPLY, A_ENCODING, W_ENCODING, BLOCK_K, STAGES, ANY_SCALE,
        )  # fmt: skip
    else:
        TO_UP: tl.constexpr = 0 if limit is None else N // 256 * (K // 128)
        scale_row = w_scale + (expert * (N // 128) + first_column // 128) * (K // 128)
        result = fp8_product(a, a_scale, rows, is_pair, w_rows, scale_row, (lanes & 8) > 0, K, TO_UP, MMA_TYPE, STAGES)
    if limit is not None:
        gate, up = result.reshape(BLOCK_N // 16, 2, 8, BLOCK_M).permute(0, 2, 3, 1).split()
        result = gated(gate, up, limit).reshape(BLOCK_OUT, BLOCK_M)
    places = first_column + tl.arange(0, BLOCK_OUT)[None, :]
    mask = is_pair[:, None] & ((places < OUT_WIDTH) | (OUT_WIDTH % BLOCK_OUT == 0))
    tl.store(out + pairs.to(tl.int64)[:, None] * OUT_WIDTH + places, rounded(result, out.dtype.element_ty).T, mask)


def _as_it_is(rows: Tensor) -> tuple[Tensor, None]:
    return rows, None


def _quantising(target: Target, rows: int, width: int, like: Tensor, fp8_dtype: torch.dtype) -> Input:
    outline = torch.empty(rows, width, dtype=like.dtype, device="meta")
    launch = quant_fp8.launcher(untuned(target), outline, group_size=BLOCK, power_of_two=False, fp8_dtype=fp8_dtype)
    new_values = allocator(like.device, fp8_dtype, rows, width)
    new_scales = allocator(like.device, torch.float32, rows, blocks(width))

    def quantised(x: Tensor) -> tuple[Tensor, Tensor]:
        launch(x, values := new_values(), scales := new_scales())
        return values, scales

    return quantised


def untuned(target: Target) -> Target:
    """For a launcher of another op, which does not know this one's tactics."""
    return Target(type(target.lib)(**vars(target.lib) | {"tactic": None}), target.invariant)


def _reordering(target: Target, x: Tensor, tiling: Tiling) -> Input:
    width = width_of(x.shape[1], tiling)
    launch = mxfp4.reordering(target, x, width, run_of(target, tiling))
    new_rows = allocator(x.device, torch.bfloat16, len(x), width)

    def reordered(x: Tensor) -> tuple[Tensor, None]:
        launch(x, None, rows := new_rows())
        return rows, None

    return reordered


def _gemm(
    target: Target, tiling: Tiling, a_dtype: torch.dtype, w: Tensor, tiles: int, out_width: int, **more: Any
) -> Launch:
    block_out = tiling.block_n // (1 if more["limit"] is None else 2)
    return Launch(
        hal_fused_moe_gemm,
        target,
        tiles * cdiv(out_width, block_out),
        E=len(w),
        OUT_WIDTH=out_width,
        MMA_TYPE=fp8.mma_type(target.platform, a_dtype, w.dtype),
        **arguments(target, tiling, a_dtype, w),
        **more,
    )


def _can_multiply_in_fp8(target: Target, *weights: Tensor) -> bool:
    is_whole = all(w.shape[2] % BLOCK == 0 and w.stride(2) == 1 for w in weights)
    return is_whole and fp8.mma_type(target.platform, weights[0].dtype) is not None


def launcher(target: Target, x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, **options: Any) -> Run:
    (rows, hidden), experts, k, width = x.shape, len(w13), ids.shape[1], w13.shape[1] // 2
    method = min(method_for(target, w, options["w13_scale"], x.dtype != torch.float32) for w in (w13, w2))
    quantises = options["fp8_activations"] and _can_multiply_in_fp8(target, w13, w2)
    inner_dtype = torch.bfloat16 if method >= Method.WORDS else x.dtype
    a_dtype, pairs, most_pairs = w13.dtype if quantises else inner_dtype, rows * k, ceil_pow2(rows) * k
    tiling = target.tiling(tiling_for(target, method, a_dtype, most_pairs, experts))
    sort = Sort(target, ids, experts, tile=tiling.block_m) if experts and most_pairs > tiling.block_m else None
    tiles = sort.tile_count if sort else pairs * bool(experts)

    first_input: Input = _as_it_is
    second_input: Input = _as_it_is
    if quantises:
        first_input = _quantising(target, rows, hidden, x, a_dtype)
        second_input = _quantising(target, pairs, width, x, a_dtype)
    elif method >= Method.WORDS and mxfp4.needs_reordering(x, run_of(target, tiling)):
        first_input = _reordering(target, x, tiling)

    inner_width, limit = width_of(width, tiling), options["limit"] or math.inf
    first = {"limit": float(limit), "PAIRS_A_ROW": max(k, 1), "KNOWS_PAIRS": first_input is not _as_it_is}
    second = {"limit": None, "PAIRS_A_ROW": 1, "KNOWS_PAIRS": True}
    gate_up = _gemm(target, tiling, a_dtype, w13, tiles, inner_width, pair_count=pairs, **first)
    down = _gemm(target, tiling, a_dtype, w2, tiles, hidden, pair_count=pairs, **second)
    new_inner = allocator(x.device, inner_dtype, pairs, inner_width)
    new_results, combine = allocator(x.device, x.dtype, pairs, hidden), combining(target, ids, experts, hidden)

    def run(x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> None:
        w13_scale, w2_scale, addend, out = rest
        order, _, _, tiles = sort(ids) if sort else (None,) * 4
        gate_up(*first_input(x), w13, w13_scale, ids, order, tiles, inner := new_inner())
        down(*second_input(inner), w2, w2_scale, ids, order, tiles, results := new_results())
        combine(results, None, weights, ids, addend, out)

    return run
