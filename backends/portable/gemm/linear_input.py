"""The first launch of a linear layer: its input normed, gated or rotated back, and perhaps quantised."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Target, allocator, cdiv, ceil_pow2, clamp
from backends.common.linear import Linear
from backends.portable.activation.swiglu import gated
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin, rounded
from backends.portable.runtime.launch import Launch
from ops.gemm import E8M0, blocks

_WEIGHT_SCALES = tl.constexpr(128)


@triton.jit
def widen_scales(exponents, wide, COUNT: tl.constexpr):
    """From e8m0 to f32. All programs of the launch share the work."""
    start = tl.program_id(0).to(tl.int64) * _WEIGHT_SCALES
    while start < COUNT:
        at = start + tl.arange(0, _WEIGHT_SCALES)
        tl.store(wide + at, fp8.block_scale(tl.load(exponents + at, at < COUNT)), at < COUNT)
        start += tl.num_programs(0) * _WEIGHT_SCALES


@triton.jit
def _rotated_back(tile, x, mask, angles, first, HEAD_DIM: tl.constexpr, ROTARY: tl.constexpr):
    """`x` points to the tile's values, and `angles` to its rows of cos_sin."""
    ROWS: tl.constexpr = tile.shape[0]
    BLOCK: tl.constexpr = tile.shape[1]
    if HEAD_DIM % 2 == 0:
        pairs = (first // 2 + tl.arange(0, BLOCK // 2)[None, :]) % (HEAD_DIM // 2) - (HEAD_DIM - ROTARY) // 2
        cos, sin = tl.load(angles + pairs, pairs >= 0), tl.load(angles + ROTARY // 2 + pairs, pairs >= 0)
        a, b = tl.split(tl.reshape(tile, (ROWS, BLOCK // 2, 2)))
        a, b = tl.where(pairs >= 0, tl.fma(a, cos, b * sin), a), tl.where(pairs >= 0, tl.fma(b, cos, -(a * sin)), b)
        return tl.reshape(tl.join(a, b), (ROWS, BLOCK))
    else:  # Every other head's pairs straddle the tile's.
        channels = (first + tl.arange(0, BLOCK)[None, :]) % HEAD_DIM - (HEAD_DIM - ROTARY)
        turns, way = mask & (channels >= 0), 1 - (channels & 1) * 2
        cos, sin = tl.load(angles + (channels >> 1), turns), tl.load(angles + ROTARY // 2 + (channels >> 1), turns)
        return tl.where(turns, tl.fma(tile, cos, tl.load(x + way, turns).to(tl.float32) * sin * way), tile)


@triton.jit(do_not_specialize=["M", "x_stride", "scale_stride", "last_position"])
def hal_linear_fp8_input(
    x,
    table,
    positions,
    weight_scales,
    values,  # [M, GROUPS, K]
    scales,  # None if the values are not fp8.
    wide_scales,  # If not None, it gets the weight's scales in fp32.
    M,
    x_stride,
    scale_stride,
    last_position,
    number,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    UNIT: tl.constexpr,
    IS_GATED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    ENCODING: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    BY_COLUMNS: tl.constexpr,
    WEIGHT_BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    ACROSS: tl.constexpr = (K + BLOCK - 1) // BLOCK
    STEPS: tl.constexpr = (K + 127) // 128
    program = tl.program_id(0)
    rows = (program // (ACROSS * GROUPS)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    group, first = program // ACROSS % GROUPS, program % ACROSS * BLOCK
    # Eight to a thread in every load and store, or the tile would change its layout on the way.
    columns = tl.max_contiguous(first + tl.arange(0, BLOCK), 8)[None, :]
    is_column = (columns < K) | (K % BLOCK == 0)
    mask = (rows < M) & is_column
    x += rows * x_stride * UNIT + group * K
    begin(PROLOGUE)
    if ROTARY > 0:
        position = tl.minimum(tl.maximum(tl.load(positions + rows, rows < M, other=0), 0), last_position)
    tile = tl.load(x + columns, mask, other=0.0).to(tl.float32)
    if IS_GATED:
        tile = gated(tile, tl.load(x + K + columns, mask, other=0.0), number)
    elif ROTARY > 0:
        tile = _rotated_back(tile, x + columns, mask, table + position.to(tl.int64) * ROTARY, first, HEAD_DIM, ROTARY)
    elif table is not None:
        gain, squares = tl.load(table + tl.broadcast_to(columns, tile.shape), mask, other=0.0), tile * tile
        if ACROSS > 1:
            squares = tl.zeros_like(tile)
            for start in range(0, K, BLOCK):
                k = start + tl.arange(0, BLOCK)[None, :]
                part = tl.load(x + k, (rows < M) & (k < K), other=0.0).to(tl.float32)
                squares += part * part
        tile = tile * tl.rsqrt(tl.sum(squares, 1, keep_dims=True) * (1 / K) + number) * gain
    values += (rows * GROUPS + group) * K + columns
    if scales is None:
        tl.store(values, rounded(tile, values.dtype.scalar.element_ty), mask)
    else:
        stored, scale = fp8.quantised(tl.reshape(tile, (ROWS * BLOCK // 128, 128)), ENCODING, POWER_OF_TWO)
        tl.store(values, tl.reshape(stored, (ROWS, BLOCK)), mask)
        steps = first // 128 + tl.arange(0, BLOCK // 128)[None, :]
        across = (group * STEPS + steps).to(tl.int64)
        at = across * scale_stride + rows if BY_COLUMNS else rows * scale_stride + across
        tl.store(scales + at, tl.reshape(scale, (ROWS, BLOCK // 128)), (rows < M) & (steps < STEPS))
    if wide_scales is not None:
        widen_scales(weight_scales, wide_scales, WEIGHT_BLOCKS)


Prepare = Callable[[Tensor, Tensor | None, Tensor | None, Tensor], tuple[Tensor, Tensor | None, Tensor]]
"""From x, the table, positions and the weight's scales to the values, their scales and the weight's scales."""


def unit_of_rows(x: Tensor, K: int) -> int:
    """Elements that each row's start is a multiple of, in a `Linear`."""
    return 16 // x.itemsize if K * x.itemsize % 16 == 0 else 1


def prepare(
    target: Target, problem: Linear, dtype: torch.dtype, *, for_library: bool = False, power_of_two: bool = False
) -> Prepare:
    """For a library, the values' scales lie by columns, and the weight's become fp32."""
    x, (groups, _, K) = problem.x, problem.weight.shape
    rows, steps, unit = len(x), groups * blocks(K), unit_of_rows(x, K)
    # Only a norm has a sum, whose order the tile decides.
    is_few = not problem.is_normed and ceil_pow2(rows) * groups * K <= 2**21
    block = clamp(ceil_pow2(K), 128, 8192 if problem.is_normed else 1024 if is_few else 2048)
    block_rows = 1 if is_few else max((4096 if problem.is_normed else 2048) // block, 1)
    scales_shape = (steps, cdiv(rows, 4) * 4) if for_library else (rows, steps)
    launch = Launch(
        hal_linear_fp8_input,
        target,
        cdiv(rows, block_rows) * groups * cdiv(K, block),
        M=rows,
        x_stride=x.stride(0) // unit,
        scale_stride=scales_shape[1],
        last_position=problem.last_position,
        number=float(problem.number),
        K=K,
        GROUPS=groups,
        UNIT=unit,
        IS_GATED=problem.is_gated,
        HEAD_DIM=problem.head_dim,
        ROTARY=problem.rotary,
        ENCODING=fp8.encoding(dtype, target.platform),
        POWER_OF_TWO=power_of_two,
        BY_COLUMNS=for_library,
        WEIGHT_BLOCKS=problem.scale.numel(),
        ROWS=block_rows,
        BLOCK=block,
        num_warps=max(4, block // 1024),
    )
    new_values, new_scales = (
        allocator(x.device, dtype, rows, groups * K),
        allocator(x.device, torch.float32, *scales_shape),
    )
    new_wide_scale = allocator(x.device, torch.float32, *problem.scale.shape)
    is_fp8, widens = dtype.itemsize == 1, for_library and problem.scale.dtype == E8M0

    def run(
        x: Tensor, table: Tensor | None, positions: Tensor | None, scale: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        values, scales, wide_scale = (
            new_values(),
            new_scales() if is_fp8 else None,
            new_wide_scale() if widens else None,
        )
        launch(x, table, positions, scale, values, scales, wide_scale)
        return values, scales, scale if wide_scale is None else wide_scale

    return run
