"""`linear_fp8` and `output_projection`. The weights are widened in registers, unless the input is quantised."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp
from backends.common.linear import Linear, launchers
from backends.portable.gemm.linear_input import prepare, unit_of_rows
from backends.portable.gemm.split_k import with_split_k
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin, dot, rounded
from backends.portable.runtime.launch import Launch

_BAND = tl.constexpr(16)  # Tiles of rows that go through the weight together, while it is in the L2 cache.
_DECODE_ROWS = 64


@triton.jit(do_not_specialize=["M", "a_stride"])
def hal_linear_fp8_multiply(
    a,  # [M, GROUPS, K]
    a_scale,  # None unless a is fp8.
    w,
    w_scale,
    out,  # [SPLITS, M, GROUPS, N]
    M,
    a_stride,
    w_group_stride,
    w_row_stride,
    w_column_stride,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    UNIT: tl.constexpr,
    ENCODING: tl.constexpr,
    MMA_TYPE: tl.constexpr,
    SPLITS: tl.constexpr,
    SEGMENTS: tl.constexpr,  # Splits that one program adds up itself, to the same bits.
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PROLOGUE: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    K_BLOCKS: tl.constexpr = (K + 127) // 128
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K // (SPLITS * SEGMENTS)
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    split, tile = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    above, place = tile // (_BAND * GROUPS * ACROSS) * _BAND, tile % (_BAND * GROUPS * ACROSS)
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - above, _BAND)
    group, first_column = (place // height // ACROSS).to(tl.int64), place // height % ACROSS * BLOCK_N
    rows = (above + place % height).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = first_column.to(tl.int64) + tl.arange(0, BLOCK_N)
    # Rows and columns past the end repeat the last, which spares the loads their masks.
    read_rows = tl.minimum(rows, M - 1)
    a = fp8.typed(a, MMA_TYPE) + read_rows[:, None] * a_stride * UNIT + group * K
    w = fp8.typed(w, MMA_TYPE) + group * w_group_stride + tl.minimum(columns, N - 1)[:, None] * w_row_stride
    w_scale += (group * tl.cdiv(N, 128) + first_column // 128) * K_BLOCKS
    if PREFETCH is not None and BLOCK_M < 64:
        lines = tl.minimum(split * STEPS * BLOCK_K + tl.arange(0, 2)[None, :] * 128, K - 1)
        PREFETCH(w + lines.to(tl.int64) * w_column_stride)
    begin(PROLOGUE)

    # Tensor cores want a tall left operand, and take only that one from registers.
    SWAPS: tl.constexpr = BLOCK_M < 64 or MMA_TYPE is None
    total = tl.zeros((BLOCK_N, BLOCK_M) if SWAPS else (BLOCK_M, BLOCK_N), tl.float32)
    for segment in range(SEGMENTS):
        first_step = (split * SEGMENTS + segment) * STEPS
        accumulator, stored_scale = tl.zeros_like(total), tl.load(w_scale + first_step * BLOCK_K // 128)
        for step in tl.range(STEPS, num_stages=STAGES):
            first_k = (first_step + step) * BLOCK_K
            k = first_k + tl.arange(0, BLOCK_K)[None, :]
            is_inside = (k < K) | (K % BLOCK_K == 0)
            right = tl.load(a + k, is_inside, other=0.0)
            left = tl.load(w + k.to(tl.int64) * w_column_stride, is_inside, other=0.0)
            if MMA_TYPE is None:
                left = fp8.decoded(left, ENCODING, tl.float16)
                left = left if right.dtype == tl.float16 else fp8.exactly(left.to(tl.float32), right.dtype)
            # A step ahead, since Triton does not pipeline the load of one byte.
            scale = fp8.block_scale(stored_scale)
            stored_scale = tl.load(w_scale + tl.minimum((first_k + BLOCK_K) // 128, K_BLOCKS - 1))
            if a_scale is not None:
                scale *= tl.load(a_scale + (read_rows * GROUPS + group) * K_BLOCKS + first_k // 128)
                scale = scale[None, :] if SWAPS else scale[:, None]
            if not SWAPS:
                left, right = right, left
            product = dot(left, tl.trans(right), tl.zeros_like(total), "ieee" if MMA_TYPE is None else None)
            accumulator = tl.fma(product, scale, accumulator)
        total = accumulator if SEGMENTS == 1 else total + accumulator
    at = ((split * M.to(tl.int64) + rows[:, None]) * GROUPS + group) * N + columns[None, :]
    mask = (rows < M)[:, None] & ((columns < N) | (N % BLOCK_N == 0))[None, :]
    tl.store(out + at, rounded(tl.trans(total) if SWAPS else total, out.dtype.element_ty), mask)


class Tiling(NamedTuple):
    quantises: bool
    block_m: int
    block_n: int
    block_k: int
    splits: int
    warps: int
    stages: int


def _tiling(target: Target, problem: Linear) -> Tiling:
    (groups, N, K), rows, platform = problem.weight.shape, ceil_pow2(len(problem.x)), target.platform
    # Its launch costs less than widening the weights, even for one row.
    quantises = problem.fp8_activations and fp8.mma_type(platform, problem.weight.dtype) is not None
    wanted = 2 * platform.num_sms // (groups * cdiv(N, 64) * (1 if target.invariant else cdiv(rows, 64)))
    splits, stages = clamp(min(wanted, K // 512), 1, 16), 5 if target.has_large_smem else 2
    if problem.x.dtype == torch.float32 and not quantises:
        return Tiling(quantises, block_m=32, block_n=64, block_k=32, splits=splits, warps=4, stages=2)
    if target.invariant and platform.arch != "sm90":  # Only wgmma is known to give every tile the same bits.
        rows = 32
    if rows <= 2 * _DECODE_ROWS:
        return Tiling(quantises, clamp(rows, 16, 64), block_n=64, block_k=128, splits=splits, warps=4, stages=stages)
    block_m, warps = (64, 4) if quantises or not target.has_large_smem else (128, 8)
    stages = min(stages, 3 if block_m == 128 and platform.arch == "gfx950" else 4)  # Its 160 KiB hold no more.
    return Tiling(quantises, block_m, block_n=128, block_k=128, splits=splits, warps=warps, stages=stages)


def _plan(target: Target, problem: Linear) -> Run:
    x, weight, tiling = problem.x, problem.weight, target.tiling(_tiling(target, problem))
    rows, (groups, N, K), dtype = len(x), weight.shape, weight.dtype if tiling.quantises else x.dtype
    parts = next(count for count in range(tiling.splits, 0, -1) if cdiv(K, tiling.block_k) % count == 0)
    splits = 1 if target.invariant and ceil_pow2(rows) > 2 * _DECODE_ROWS else parts
    first = prepare(target, problem, dtype) if tiling.quantises or problem.has_prologue else None
    a = problem.new_values(dtype, "meta") if first else x
    unit = unit_of_rows(a, K)
    launch = Launch(
        hal_linear_fp8_multiply,
        target,
        cdiv(rows, tiling.block_m) * groups * cdiv(N, tiling.block_n) * splits,
        M=rows,
        a_stride=a.stride(0) // unit,
        **dict(zip(("w_group_stride", "w_row_stride", "w_column_stride"), weight.stride(), strict=True)),
        N=N,
        K=K,
        GROUPS=groups,
        UNIT=unit,
        ENCODING=fp8.encoding(weight.dtype, target.platform),
        MMA_TYPE=fp8.mma_type(target.platform, dtype, weight.dtype),
        SPLITS=splits,
        SEGMENTS=parts // splits,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
    )
    multiply = launch if splits == 1 else with_split_k(launch, target, x.device, rows, groups * N, splits)

    def run(
        x: Tensor, table: Tensor | None, positions: Tensor | None, weight: Tensor, scale: Tensor, out: Tensor
    ) -> None:
        a, a_scale, _ = first(x, table, positions, scale) if first else (x, None, None)
        multiply(a, a_scale, weight, scale, out)

    return run


linear_fp8, output_projection = launchers(_plan)
