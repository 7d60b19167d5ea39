"""`gemm_fp8_block` and `grouped_gemm`: the first is the second with one group, and may split K."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends._planning import Run, Target, allocator, block_gemm_plans, cdiv, ceil_pow2, clamp
from backends.portable.kernels import fp8
from backends.portable.kernels.common import begin, bound, dot, rounded
from backends.portable.kernels.gemm import add_splits
from backends.portable.kernels.launch import Launch
from backends.portable.kernels.segments import find_tile, most_tiles


@triton.jit(do_not_specialize=["M", "G", "band"])
def multiply(
    a,
    a_scale,
    b,
    b_scale,
    offsets,
    out,  # [SPLITS, M, N]
    M,
    G,
    band,  # Tiles of rows that go through the weight together, while it is in the L2 cache.
    b_group_stride,
    b_row_stride,
    b_column_stride,
    N: tl.constexpr,
    K: tl.constexpr,
    A_ENCODING: tl.constexpr,
    B_ENCODING: tl.constexpr,
    MATRIX_TYPE: tl.constexpr,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    SWAPS: tl.constexpr = BLOCK_M < 64  # Matrix units want a tall left operand, so few rows go on the right.
    DEPTH: tl.constexpr = (K + 127) // 128
    split, tile = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    row_tile = tile // (band * tl.cdiv(N, BLOCK_N)) * band + tile % band
    first_column = tile // band % tl.cdiv(N, BLOCK_N) * BLOCK_N
    begin(PROLOGUE)
    if offsets is None:
        group, first_row, end = tl.full((), 0, tl.int32), row_tile * BLOCK_M, M
    else:
        group, first_row, end = find_tile(offsets, row_tile, M, G, BLOCK_M, BLOCK_G)
    if first_row >= end:
        return

    rows, columns = first_row.to(tl.int64) + tl.arange(0, BLOCK_M), first_column.to(tl.int64) + tl.arange(0, BLOCK_N)
    is_row, is_column = rows < end, (columns < N) | (N % BLOCK_N == 0)
    a_rows = fp8.typed(a, MATRIX_TYPE) + rows[:, None] * K
    b_rows = fp8.typed(b, MATRIX_TYPE) + group.to(tl.int64) * b_group_stride + columns[:, None] * b_row_stride
    total = tl.zeros((BLOCK_N, BLOCK_M) if SWAPS else (BLOCK_M, BLOCK_N), tl.float32)
    steps = tl.minimum(STEPS, tl.cdiv(K, BLOCK_K) - split * STEPS)
    for step in tl.range(bound(tl.where((group >= 0) & (group < G), steps, 0)), num_stages=STAGES):
        first_k = (split * STEPS + step) * BLOCK_K
        k = first_k + tl.arange(0, BLOCK_K)[None, :]
        is_inside = (k < K) | (K % BLOCK_K == 0)
        left = fp8.operand(a_rows + k, is_row[:, None] & is_inside, A_ENCODING)
        right = fp8.operand(b_rows + k.to(tl.int64) * b_column_stride, is_column[:, None] & is_inside, B_ENCODING)
        if SWAPS:
            left, right = right, left
        if a_scale is None:
            total = dot(left, tl.trans(right), total, "ieee")
        else:
            scales = tl.load(a_scale + rows * DEPTH + first_k // 128, is_row, other=0.0)
            block = group.to(tl.int64) * tl.cdiv(N, 128) + first_column // 128
            scales *= tl.load(b_scale + block * DEPTH + first_k // 128)
            total += dot(left, tl.trans(right), tl.zeros_like(total)) * (scales[None, :] if SWAPS else scales[:, None])
    at = (split.to(tl.int64) * M + rows[:, None]) * N + columns[None, :]
    result = rounded(tl.trans(total) if SWAPS else total, out.dtype.element_ty)
    tl.store(out + at, result, is_row[:, None] & is_column[None, :])


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    splits: int
    warps: int
    stages: int


def _tiling(target: Target, a: Tensor, b: Tensor, is_grouped: bool) -> Tiling:
    (groups, columns, depth), is_roomy = b.shape, target.is_roomy
    # With room for a group that is larger than the mean.
    typical = 64 if target.invariant else 2 * cdiv(len(a), max(groups, 1)) if is_grouped else len(a)
    if a.dtype == torch.float32:
        return Tiling(32, 64, 32, 1, 4, 2)
    block_k = 128 // a.element_size()
    if typical > 128:
        is_wide = is_roomy and a.element_size() > 1
        return Tiling(128, 256, block_k, 1, 8, 3) if is_wide else Tiling(64, 128, block_k, 1, 4, 4 if is_roomy else 2)
    block_m = clamp(ceil_pow2(typical), 16, 64)
    tiles = cdiv(columns, 64) * (1 if target.invariant else cdiv(len(a), block_m))
    wanted = 1 if is_grouped or target.invariant else 2 * target.platform.cores // max(tiles, 1)
    return Tiling(block_m, 64, block_k, clamp(min(wanted, depth // 512), 1, 16), 4, 5 if is_roomy else 2)


def _plan(target: Target, a: Tensor, b: Tensor, offsets: Tensor | None, out_dtype: torch.dtype) -> Run:
    rows, (groups, columns, depth), platform, is_grouped = len(a), b.shape, target.platform, offsets is not None
    tiling = target.tiling(_tiling(target, a, b, is_grouped))
    steps = max(cdiv(cdiv(depth, tiling.block_k), tiling.splits), 1)
    splits = max(cdiv(depth, steps * tiling.block_k), 1)
    row_tiles = most_tiles(rows, groups, tiling.block_m) if is_grouped else cdiv(rows, tiling.block_m)
    band = 1 if is_grouped else min(row_tiles, 16)
    launch = Launch(
        multiply,
        target,
        cdiv(row_tiles, band) * band * cdiv(columns, tiling.block_n) * splits,
        M=rows,
        G=groups,
        band=band,
        **dict(zip(("b_group_stride", "b_row_stride", "b_column_stride"), b.stride(), strict=True)),
        N=columns,
        K=depth,
        A_ENCODING=fp8.encoding(a.dtype, platform),
        B_ENCODING=fp8.encoding(b.dtype, platform),
        MATRIX_TYPE=fp8.matrix_type(platform, a.dtype, b.dtype),
        SPLITS=splits,
        STEPS=steps,
        STAGES=tiling.stages,
        BLOCK_G=ceil_pow2(groups + 2),
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.warps,
    )
    launch_sum = Launch(add_splits, target, cdiv(rows * columns, 512), M=rows, N=columns, SPLITS=splits, BLOCK=512)
    new_out = allocator(a.device, out_dtype, rows, columns)
    new_partials = allocator(a.device, torch.float32, splits, rows, columns)

    def run(a: Tensor, b: Tensor, offsets: Tensor | None, a_scale: Tensor | None, b_scale: Tensor | None) -> Tensor:
        out = new_out()
        partials = out if splits == 1 else new_partials()
        launch(a, a_scale, b, b_scale, offsets, partials)
        if splits > 1:
            launch_sum(partials, out)
        return out

    return run


plan_dense, plan_grouped = block_gemm_plans(_plan)
