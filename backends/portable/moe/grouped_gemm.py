"""`grouped_gemm`. Without offsets all rows are one group, and K may be split."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp
from backends.portable.gemm.split_k import with_split_k
from backends.portable.moe import grouped_mxfp4
from backends.portable.moe.segments import find_tile, most_tiles
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin, bound, dot, rounded
from backends.portable.runtime.launch import Launch
from ops.moe import MXFP4


@triton.jit(do_not_specialize=["M", "G", "band"])
def hal_grouped_gemm(
    a,
    b,
    offsets,
    a_scale,
    b_scale,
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
    MMA_TYPE: tl.constexpr,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    SWAPS: tl.constexpr = BLOCK_M < 64  # Tensor cores want a tall left operand, so few rows go on the right.
    K_BLOCKS: tl.constexpr = (K + 127) // 128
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
    a_rows = fp8.typed(a, MMA_TYPE) + rows[:, None] * K
    b_rows = fp8.typed(b, MMA_TYPE) + group.to(tl.int64) * b_group_stride + columns[:, None] * b_row_stride
    accumulator = tl.zeros((BLOCK_N, BLOCK_M) if SWAPS else (BLOCK_M, BLOCK_N), tl.float32)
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
            accumulator = dot(left, tl.trans(right), accumulator, "ieee")
        else:
            scales = fp8.block_scale(tl.load(a_scale + rows * K_BLOCKS + first_k // 128, is_row, other=0))
            block = group.to(tl.int64) * tl.cdiv(N, 128) + first_column // 128
            scales *= fp8.block_scale(tl.load(b_scale + block * K_BLOCKS + first_k // 128))
            accumulator += dot(left, tl.trans(right), tl.zeros_like(accumulator)) * (
                scales[None, :] if SWAPS else scales[:, None]
            )
    at = (split.to(tl.int64) * M + rows[:, None]) * N + columns[None, :]
    result = rounded(tl.trans(accumulator) if SWAPS else accumulator, out.dtype.element_ty)
    tl.store(out + at, result, is_row[:, None] & is_column[None, :])


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    splits: int
    warps: int
    stages: int


def _tiling(target: Target, a: Tensor, b: Tensor, is_grouped: bool) -> Tiling:
    (groups, columns, K), rows, has_large_smem = b.shape, ceil_pow2(len(a)), target.has_large_smem
    # With room for a group that is larger than the mean.
    typical = 64 if target.invariant else 2 * cdiv(len(a), max(groups, 1)) if is_grouped else rows
    if a.dtype == torch.float32:
        return Tiling(block_m=32, block_n=64, block_k=32, splits=1, warps=4, stages=2)
    block_k = 128 // a.element_size()
    if typical > 128:
        is_wide = has_large_smem and a.element_size() > 1
        return (
            Tiling(block_m=128, block_n=256, block_k=block_k, splits=1, warps=8, stages=3)
            if is_wide
            else Tiling(block_m=64, block_n=128, block_k=block_k, splits=1, warps=4, stages=4 if has_large_smem else 2)
        )
    block_m = clamp(ceil_pow2(typical), 16, 64)
    tiles = cdiv(columns, 64) * (1 if target.invariant else cdiv(rows, block_m))
    wanted = 1 if is_grouped or target.invariant else 2 * target.platform.num_sms // max(tiles, 1)
    return Tiling(
        block_m=block_m,
        block_n=64,
        block_k=block_k,
        splits=clamp(min(wanted, K // 512), 1, 16),
        warps=4,
        stages=5 if has_large_smem else 2,
    )


def launcher(target: Target, a: Tensor, b: Tensor, offsets: Tensor | None, **options: Any) -> Run:
    if b.dtype in MXFP4:
        return grouped_mxfp4.launcher(target, a, b, **options)
    rows, (groups, columns, K), platform, is_grouped = len(a), b.shape, target.platform, offsets is not None
    tiling = target.tiling(_tiling(target, a, b, is_grouped))
    steps = max(cdiv(cdiv(K, tiling.block_k), tiling.splits), 1)
    splits = max(cdiv(K, steps * tiling.block_k), 1)
    row_tiles = most_tiles(rows, groups, tiling.block_m) if is_grouped else cdiv(rows, tiling.block_m)
    band = 1 if is_grouped else min(row_tiles, 16)
    launch = Launch(
        hal_grouped_gemm,
        target,
        cdiv(row_tiles, band) * band * cdiv(columns, tiling.block_n) * splits,
        M=rows,
        G=groups,
        band=band,
        **dict(zip(("b_group_stride", "b_row_stride", "b_column_stride"), b.stride(), strict=True)),
        N=columns,
        K=K,
        A_ENCODING=fp8.encoding(a.dtype, platform),
        B_ENCODING=fp8.encoding(b.dtype, platform),
        MMA_TYPE=fp8.mma_type(platform, a.dtype, b.dtype),
        SPLITS=splits,
        STEPS=steps,
        STAGES=tiling.stages,
        BLOCK_G=ceil_pow2(groups + 2),
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.warps,
    )
    return launch if splits == 1 else with_split_k(launch, target, a.device, rows, columns, splits)
