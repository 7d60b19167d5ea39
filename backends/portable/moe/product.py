"""The main loop of an expert's GEMM, for each kind of weight. The weight is the left operand, so few rows are cheap."""

import enum
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.checks import has_aligned_rows
from backends.common.launch import Target, cdiv, ceil_pow2, clamp
from backends.portable.moe import mxfp4
from backends.portable.runtime import fp8
from backends.portable.runtime.device import bound, dot
from hal.compat import release_of
from ops.gemm import E8M0
from ops.moe import MXFP4, depth_of


class Method(enum.IntEnum):
    FP8 = 0
    NIBBLES = 1
    """Any MXFP4: a dot for each 32 values, scaled afterwards."""
    PLAIN = 2
    WORDS = 3
    """MXFP4 with e8m0 scales, widened by mxfp4.py."""
    DOT_SCALED = 4
    """The same, widened by Triton."""


_FP8, _NIBBLES, _PLAIN, _WORDS, _DOT_SCALED = (tl.constexpr(method.value) for method in Method)
_ROOM = 1.3  # In a tile, for an expert with more rows than the mean.
_PAIRS_THAT_FILL_THE_GPU = 16


@triton.jit
def _tile(rows, is_row, step, WIDTH: tl.constexpr, BLOCK: tl.constexpr, stride=1):
    k = step * BLOCK + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + k.to(tl.int64) * stride, is_row[:, None] & ((k < WIDTH) | (WIDTH % BLOCK == 0)), 0.0)


@triton.jit
def _from_words(operands, K, A_WIDTH, RUN, HAS_BF16_MULTIPLY, BLOCK_K, STAGES, ANY_SCALE):
    a_rows, is_row, w_rows, scale_rows, is_column, steps = operands
    accumulator = tl.zeros((w_rows.numel, a_rows.numel), tl.float32)
    for step in tl.range(bound(steps), num_stages=STAGES):
        right = _tile(a_rows, is_row, step, A_WIDTH, BLOCK_K)
        words = _tile(fp8.typed(w_rows, tl.uint32), is_column, step, K // 8, BLOCK_K // 8)
        exponents = _tile(scale_rows, is_column, step, K // 32, BLOCK_K // 32)
        left = mxfp4.widened(words, exponents, RUN, HAS_BF16_MULTIPLY, ANY_SCALE)
        accumulator = dot(left, tl.trans(right), accumulator)
    return accumulator


@triton.jit
def product(
    a,
    a_scale,
    rows,
    is_row,
    w_rows,
    w_scale,
    w_k_stride,
    expert,
    columns,
    is_column,
    steps,
    N: tl.constexpr,
    K: tl.constexpr,
    A_WIDTH: tl.constexpr,
    METHOD: tl.constexpr,
    RUN: tl.constexpr,
    HAS_BF16_MULTIPLY: tl.constexpr,
    A_ENCODING: tl.constexpr,
    W_ENCODING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    ANY_SCALE: tl.constexpr,
):
    """fp32 [columns, rows]. `w_rows` points to the start of each column's row of the weight."""
    SCALED: tl.constexpr = 128 if METHOD == _FP8 else 32
    SCALES: tl.constexpr = (K + SCALED - 1) // SCALED
    a_rows, accumulator = a + rows * A_WIDTH, tl.zeros((columns.numel, rows.numel), tl.float32)
    if METHOD == _FP8:
        scale_rows = w_scale + (expert * tl.cdiv(N, 128) + columns // 128) * SCALES
    elif METHOD != _PLAIN:
        scale_rows = w_scale + (expert * N + columns) * SCALES
    if METHOD <= _NIBBLES:  # A step ahead, since Triton does not pipeline loads of single bytes.
        next_scales = tl.load(scale_rows, tl.where(steps > 0, is_column, False), other=0)

    if METHOD == _WORDS:
        operands = a_rows, is_row, w_rows, scale_rows, is_column, steps
        accumulator = _from_words(operands, K, A_WIDTH, RUN, HAS_BF16_MULTIPLY, BLOCK_K, STAGES, ANY_SCALE)
        if not ANY_SCALE and tl.sum(accumulator * 0) != 0:  # A scale above 2 is rare enough to get a second pass.
            accumulator = _from_words(operands, K, A_WIDTH, RUN, HAS_BF16_MULTIPLY, BLOCK_K, STAGES, True)
    else:
        for step in tl.range(bound(steps), num_stages=STAGES):
            right = _tile(a_rows, is_row, step, A_WIDTH, BLOCK_K)
            if METHOD == _PLAIN:
                left = _tile(w_rows, is_column, step, K, BLOCK_K, w_k_stride)
                accumulator = dot(left, tl.trans(right), accumulator, "ieee")
            elif METHOD == _DOT_SCALED:
                left = _tile(fp8.typed(w_rows, tl.uint8), is_column, step, K // 2, BLOCK_K // 2)
                exponents = _tile(scale_rows, is_column, step, SCALES, BLOCK_K // 32)
                accumulator = tl.dot_scaled(left, exponents, "e2m1", tl.trans(right), None, "bf16", accumulator, True)
            else:
                if right.dtype == tl.uint8:
                    right = fp8.decoded(right, A_ENCODING, tl.float16)
                if METHOD == _NIBBLES:
                    packed = _tile(w_rows, is_column, step, K // 2, BLOCK_K // 2, w_k_stride)
                    left = mxfp4.value_of(tl.interleave(packed, packed >> 4), right.dtype)
                else:
                    left = fp8.decoded(_tile(w_rows, is_column, step, K, BLOCK_K, w_k_stride), W_ENCODING, tl.float16)
                    left = left if right.dtype == tl.float16 else fp8.exactly(left.to(tl.float32), right.dtype)
                scales = fp8.block_scale(next_scales)[:, None]
                ahead = tl.minimum((step + 1) * BLOCK_K // SCALED, SCALES - 1)
                next_scales = tl.load(scale_rows + ahead, is_column, other=0)
                if a_scale is not None:
                    at = rows * tl.cdiv(K, 128) + step * BLOCK_K // 128
                    scales *= fp8.block_scale(tl.load(a_scale + at, is_row, other=0))[None, :]
                part = dot(left, tl.trans(right), tl.zeros_like(accumulator), "ieee")
                accumulator = tl.fma(part, scales, accumulator)
    return accumulator


@triton.jit
def fp8_product(
    a,
    a_scale,
    rows,
    is_row,
    w_rows,
    scale_row,
    is_second,
    K: tl.constexpr,
    SECOND: tl.constexpr,
    MMA_TYPE: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The same on fp8 tensor cores, for whole blocks. The scales of columns that are `is_second` lie SECOND further."""
    SWAPS: tl.constexpr = rows.numel < 64  # Otherwise a thread has few rows, and so few scales.
    a_rows, is_column = fp8.typed(a, MMA_TYPE) + rows * K, tl.full(w_rows.shape, True, tl.int1)
    accumulator = tl.zeros((w_rows.numel, rows.numel) if SWAPS else (rows.numel, w_rows.numel), tl.float32)
    for step in tl.range(K // 128, num_stages=STAGES):
        left = _tile(a_rows, is_row, step, K, 128)
        right = _tile(fp8.typed(w_rows, MMA_TYPE), is_column, step, K, 128)
        of_rows = tl.load(a_scale + rows * (K // 128) + step, is_row, other=0.0)
        first = of_rows * fp8.block_scale(tl.load(scale_row + step))
        second = of_rows * fp8.block_scale(tl.load(scale_row + SECOND + step)) if SECOND else first
        if SWAPS:
            left, right = right, left
            scales = tl.where(is_second[:, None], second[None, :], first[None, :])
        else:
            scales = tl.where(is_second[None, :], second[:, None], first[:, None])
        accumulator = tl.fma(dot(left, tl.trans(right), tl.zeros_like(accumulator)), scales, accumulator)
    return accumulator if SWAPS else tl.trans(accumulator)


class Tiling(NamedTuple):
    method: Method
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    any_scale: bool = True
    """Whether the first pass takes any MXFP4 scale. It is 14% slower, but a second would not fit a large tile."""


def method_for(target: Target, w: Tensor, w_scale: Tensor | None, may_use_bf16: bool) -> Method:
    if w_scale is None or w.dtype not in MXFP4:
        return Method.PLAIN if w_scale is None else Method.FP8
    if not (may_use_bf16 and w_scale.dtype == E8M0 and has_aligned_rows(w)):
        return Method.NIBBLES
    # There it converts with instructions that only it can reach. On an H200 it takes eight times as long.
    is_tuned_in_triton = target.platform.arch in ("gfx942", "gfx950") and not target.platform.simulated
    return Method.DOT_SCALED if is_tuned_in_triton else Method.WORDS


def _for_few_words(rows: int, pairs: int) -> Tiling:
    """On Hopper. The loop is bound by its instruction count, so resident warps matter more than a deep pipeline."""
    if rows > 8:
        block_n, block_k = (64, 256) if rows == 16 else (128, 128)
        return Tiling(Method.WORDS, rows, block_n, block_k, warps=4, stages=3, any_scale=False)
    if release_of(triton.__version__) >= (3, 8):  # It would take wgmma for four warps.
        return Tiling(Method.WORDS, rows, block_n=32, block_k=256, warps=2, stages=4, any_scale=False)
    block_n, stages = (128, 3) if pairs > _PAIRS_THAT_FILL_THE_GPU else (64, 4)
    return Tiling(Method.WORDS, rows, block_n, block_k=256, warps=4, stages=stages, any_scale=False)


def tiling_for(target: Target, method: Method, dtype: torch.dtype, pairs: int, experts: int) -> Tiling:
    """For `pairs` rows of activations of `dtype`. The figures are from `hal bench fused_moe`.

    Under "batch" only wgmma's tiles follow the rows: it sums a row's products alike in all of its shapes.
    """
    if dtype == torch.float32 or method == Method.NIBBLES:
        return Tiling(method, block_m=32, block_n=64, block_k=32, warps=4, stages=2)
    is_mxfp4, is_nvidia = method >= Method.WORDS, target.platform.vendor == "nvidia"
    # A weight that is widened in registers feeds mma.sync, which Triton takes for 8 rows, faster than wgmma.
    least = 8 if is_nvidia and method != Method.PLAIN and dtype.itemsize > 1 and not target.invariant else 16
    rows = clamp(ceil_pow2(int(_ROOM * pairs / max(experts, 1))), least, 128)
    if target.invariant and target.platform.arch != "sm90":
        rows = 32
    # AMD's compiler would pass a deeper tile of widened weights through shared memory, and fill most of it.
    is_deep = is_mxfp4 and rows <= 32 and (is_nvidia or method == Method.DOT_SCALED)
    block_k = 64 if method == Method.PLAIN else 256 if is_deep else 128
    if not target.has_large_smem:
        return Tiling(method, min(rows, 64), 64 if rows < 64 else 128, block_k, warps=4, stages=2, any_scale=rows > 32)
    if rows <= 32 and method == Method.WORDS and is_nvidia:
        return _for_few_words(rows, pairs)
    if rows <= 32:
        return Tiling(method, rows, block_n=64, block_k=block_k, warps=4, stages=6 if rows == 8 else 4, any_scale=False)
    if dtype.itemsize == 1:
        return Tiling(method, block_m=64, block_n=128, block_k=block_k, warps=4, stages=3)
    return Tiling(method, rows, block_n=256 if is_nvidia else 128, block_k=block_k, warps=8, stages=3)


def run_of(target: Target, tiling: Tiling) -> int:
    """The neighbouring values of a row that a thread holds in a dot, if the activations must be reordered for it.

    A wrong guess costs only time.
    """
    if tiling.method != Method.WORDS or target.platform.vendor != "nvidia":
        return 4 if tiling.method == Method.WORDS else 0
    has_warpgroups = target.platform.arch in ("sm90", "sm100", "sm103") and tiling.warps % 4 == 0
    return 2 if has_warpgroups and tiling.block_m > 8 else 8


def width_of(depth: int, tiling: Tiling) -> int:
    """Of the activations."""
    return cdiv(depth, mxfp4.SPAN.value) * mxfp4.SPAN.value if tiling.method == Method.WORDS else depth


def arguments(target: Target, tiling: Tiling, a_dtype: torch.dtype, w: Tensor) -> dict[str, Any]:
    """Those of a kernel that calls `product`."""
    platform, depth = target.platform, depth_of(w)
    return {
        **dict(zip(("w_expert_stride", "w_row_stride", "w_k_stride"), w.stride(), strict=True)),
        "N": w.shape[1],
        "K": depth,
        "A_WIDTH": width_of(depth, tiling),
        "METHOD": tiling.method.value,
        "RUN": run_of(target, tiling),
        "HAS_BF16_MULTIPLY": platform.vendor == "nvidia" and not platform.simulated,
        "A_ENCODING": fp8.encoding(a_dtype, platform),
        "W_ENCODING": fp8.encoding(w.dtype, platform),
        "BLOCK_M": tiling.block_m,
        "BLOCK_N": tiling.block_n,
        "BLOCK_K": tiling.block_k,
        "STAGES": tiling.stages,
        "ANY_SCALE": tiling.any_scale,
        "num_warps": tiling.warps,
    }
