"""`grouped_gemm` with MXFP4 weights."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, ceil_pow2
from backends.portable.moe import mxfp4
from backends.portable.moe.product import Method, arguments, method_for, product, run_of, tiling_for, width_of
from backends.portable.moe.segments import find_tile, most_tiles
from backends.portable.runtime.device import begin, rounded
from backends.portable.runtime.launch import Launch
from ops.moe import result_dtype


@triton.jit(do_not_specialize=["M", "G"])
def hal_grouped_gemm_mxfp4(
    a,
    w,
    offsets,
    a_scale,
    w_scale,
    out,
    M,
    G,
    w_expert_stride,
    w_row_stride,
    w_k_stride,
    N: tl.constexpr,
    K: tl.constexpr,
    A_WIDTH: tl.constexpr,
    METHOD: tl.constexpr,
    RUN: tl.constexpr,
    HAS_BF16_MULTIPLY: tl.constexpr,
    A_ENCODING: tl.constexpr,
    W_ENCODING: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    ANY_SCALE: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    columns = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    begin(PROLOGUE)
    group, first_row, end = find_tile(offsets, tl.program_id(0) // tl.cdiv(N, BLOCK_N), M, G, BLOCK_M, BLOCK_G)
    if first_row >= end:
        return

    rows, expert = first_row.to(tl.int64) + tl.arange(0, BLOCK_M), group.to(tl.int64)
    is_row, is_column = rows < end, (columns < N) | (N % BLOCK_N == 0)
    w_rows = w + expert * w_expert_stride + columns.to(tl.int64) * w_row_stride
    steps = tl.where((group >= 0) & (group < G), tl.cdiv(K, BLOCK_K), 0)
    result = product(
        a, a_scale, rows, is_row, w_rows, w_scale, w_k_stride, expert, columns, is_column, steps,
        N, K, A_WIDTH, METHOD, RUN, HAS_BF16_MULTIPLY, A_ENCODING, W_ENCODING, BLOCK_K, STAGES, ANY_SCALE,
    )  # fmt: skip
    at = rows[:, None] * N + columns[None, :]
    tl.store(out + at, rounded(result, out.dtype.element_ty).T, is_row[:, None] & is_column[None, :])


def launcher(target: Target, a: Tensor, b: Tensor, *, b_scale: Tensor, out_dtype: Any, **_: Any) -> Run:
    (rows, depth), (groups, columns, _bytes) = a.shape, b.shape
    # Rounding the activations to bf16 costs no more than rounding the result to it.
    may_use_bf16 = torch.bfloat16 in (a.dtype, result_dtype(a, out_dtype)) and depth > 0
    method = method_for(target, b, b_scale, may_use_bf16)
    is_bf16 = method >= Method.WORDS
    a_dtype = torch.bfloat16 if is_bf16 else a.dtype
    tiling = target.tiling(tiling_for(target, method, a_dtype, ceil_pow2(rows), groups))
    programs = most_tiles(rows, groups, tiling.block_m) * cdiv(columns, tiling.block_n)
    sizes = {"M": rows, "G": groups, "BLOCK_G": ceil_pow2(groups + 2)}
    launch = Launch(hal_grouped_gemm_mxfp4, target, programs, **sizes, **arguments(target, tiling, a_dtype, b))
    if not (is_bf16 and mxfp4.needs_reordering(a, run_of(target, tiling))):
        return launch
    reorder = mxfp4.reordering(target, a, width_of(depth, tiling), run_of(target, tiling))
    new_rows = allocator(a.device, torch.bfloat16, rows, width_of(depth, tiling))

    def run(a: Tensor, b: Tensor, offsets: Tensor, a_scale: Tensor | None, b_scale: Tensor, out: Tensor) -> None:
        reorder(a, a_scale, reordered := new_rows())
        launch(reordered, b, offsets, None, b_scale, out)

    return run
