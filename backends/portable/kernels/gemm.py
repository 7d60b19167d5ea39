"""`gemm_bf16_fp32`: split over K, with the splits added in a fixed order."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends._planning import Run, Target, allocator, cdiv, ceil_pow2, clamp
from backends.portable.kernels.common import begin, dot, rounded
from backends.portable.kernels.launch import Launch

# Matrix units truncate as they accumulate, so the error grows with the length of one sum.
_LONGEST_SUM = 4096


@triton.jit(do_not_specialize=["M"])
def multiply(
    a,
    b,
    out,  # [SPLITS, M, N]
    M,
    b_row_stride,
    b_column_stride,
    N: tl.constexpr,
    K: tl.constexpr,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PROLOGUE: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    """LANES cuts K once more, among one program's warps, which spares few rows the second launch."""
    split, tile = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    rows = (tile // tl.cdiv(N, BLOCK_N)).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = (tile % tl.cdiv(N, BLOCK_N)).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    is_row, is_column = rows < M, (columns < N) | (N % BLOCK_N == 0)
    STEP: tl.constexpr = LANES * BLOCK_K
    first = split.to(tl.int64) * STEPS * STEP
    if PREFETCH is not None:
        lines = tl.minimum(first + tl.arange(0, max(STEP // 64, 1))[None, :] * 64, K - 1)
        PREFETCH(b + tl.minimum(columns, N - 1)[:, None] * b_row_stride + lines * b_column_stride)
    begin(PROLOGUE)

    if BLOCK_M == 1:
        products = tl.zeros((BLOCK_N, STEP), tl.float32)
        for step in range(STEPS):
            k = first + step * STEP + tl.arange(0, STEP)[None, :]
            is_inside = (k < K) | (SPLITS * STEPS * STEP == K)
            right = tl.load(
                b + columns[:, None] * b_row_stride + k * b_column_stride, is_column[:, None] & is_inside, 0.0
            )
            products += tl.load(a + rows[:, None] * K + k, is_inside, 0.0).to(tl.float32) * right.to(tl.float32)
        total = tl.sum(products, 1)[None, :]
    elif LANES == 1:
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(STEPS):
            k = first + step * STEP + tl.arange(0, BLOCK_K)
            is_inside = (k < K) | (SPLITS * STEPS * STEP == K)
            left = tl.load(a + rows[:, None] * K + k[None, :], is_row[:, None] & is_inside[None, :], 0.0)
            at = columns[None, :] * b_row_stride + k[:, None] * b_column_stride
            total = dot(left, tl.load(b + at, is_column[None, :] & is_inside[:, None], 0.0), total)
    else:
        totals = tl.zeros((LANES, BLOCK_N, BLOCK_M), tl.float32)
        for step in range(STEPS):
            k = first + step * STEP + tl.arange(0, LANES)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            is_inside = (k < K) | (SPLITS * STEPS * STEP == K)
            at = columns[None, :, None] * b_row_stride + k[:, None, :] * b_column_stride
            right = tl.load(b + at, is_column[None, :, None] & is_inside[:, None, :], 0.0)
            left = tl.load(
                a + rows[None, None, :] * K + k[:, :, None], is_row[None, None, :] & is_inside[:, :, None], 0.0
            )
            totals = dot(right, left, totals)
        total = tl.trans(tl.sum(totals, 0))
    at_out = (split.to(tl.int64) * M + rows[:, None]) * N + columns[None, :]
    tl.store(out + at_out, total, is_row[:, None] & is_column[None, :])


@triton.jit(do_not_specialize=["M"])
def add_splits(partials, out, M, N: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PROLOGUE: tl.constexpr):
    count = M.to(tl.int64) * N
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    begin(PROLOGUE)
    total = tl.load(partials + at, at < count)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(partials + split * count + at, at < count)
    tl.store(out + at, rounded(total, out.dtype.element_ty), at < count)


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    lanes: int
    splits: int
    warps: int
    stages: int


def _tiling(target: Target, rows: int, columns: int, depth: int) -> Tiling:
    cores, is_roomy = target.platform.cores, target.is_roomy
    if (
        is_roomy and rows <= 8 and cores / 2 < columns / 8 <= cores and not target.invariant
    ):  # One launch fills the GPU.
        return Tiling(1, 4, 4096, 1, 1, 8, 1) if rows == 1 and depth % 4096 == 0 else Tiling(8, 8, 256, 4, 1, 4, 5)
    if is_roomy and rows * columns >= 2**21 and not target.invariant:
        return Tiling(128, 256, 64, 1, 1, 8, 3)
    block_m = (64 if is_roomy else 16) if target.invariant else clamp(ceil_pow2(rows), 16, 128 if is_roomy else 64)
    tiles = cdiv(columns, 64) * (1 if target.invariant else cdiv(rows, block_m))
    return Tiling(
        block_m, 64, 128 if is_roomy else 64, 1, clamp(cores // max(tiles, 1), 1, 16), 4, 4 if is_roomy else 2
    )


def plan(target: Target, a: Tensor, b: Tensor, **_: Any) -> Run:
    (rows, depth), columns = a.shape, b.shape[0]
    tiling = target.tiling(_tiling(target, rows, columns, depth))
    step = tiling.lanes * tiling.block_k
    steps = clamp(cdiv(cdiv(depth, step), tiling.splits), 1, max(_LONGEST_SUM // tiling.block_k, 1))
    splits = max(cdiv(depth, steps * step), 1)
    launch = Launch(
        multiply,
        target,
        cdiv(rows, tiling.block_m) * cdiv(columns, tiling.block_n) * splits,
        M=rows,
        b_row_stride=b.stride(0),
        b_column_stride=b.stride(1),
        N=columns,
        K=depth,
        SPLITS=splits,
        STEPS=steps,
        LANES=tiling.lanes,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    launch_sum = Launch(add_splits, target, cdiv(rows * columns, 512), M=rows, N=columns, SPLITS=splits, BLOCK=512)
    new_out = allocator(a.device, torch.float32, rows, columns)
    new_partials = allocator(a.device, torch.float32, splits, rows, columns)

    def run(a: Tensor, b: Tensor) -> Tensor:
        out = new_out()
        if splits == 1:
            launch(a, b, out)
        else:
            partials = new_partials()
            launch(a, b, partials)
            launch_sum(partials, out)
        return out

    return run
