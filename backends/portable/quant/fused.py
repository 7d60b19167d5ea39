"""`rms_norm_quant` and `swiglu_quant`, each in one pass."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp
from backends.portable.activation.swiglu import gated
from backends.portable.quant.quant_fp8 import Tiling, group_arguments, groups_of_program, over_groups, store_groups
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin
from backends.portable.runtime.launch import Launch
from backends.portable.runtime.rows import Rows, row_starts, unit_of, unspecialised
from ops.activation import halves

_LONGEST_BLOCK = 16384


@triton.jit(do_not_specialize=unspecialised("x", "up"))
def hal_swiglu_quant(
    x,
    up,  # None if it follows the gate in x.
    values,
    scales,
    M,
    x_stride,
    x_run,
    x_jump,
    up_stride,
    up_run,
    up_jump,
    limit,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    ENCODING: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    rows, columns, mask = groups_of_program(M, K, GROUP, GROUPS, BLOCK)
    gates = x + row_starts(rows, x_stride, x_run, x_jump, UNIT)[:, None] + columns
    others = gates + K if up is None else up + row_starts(rows, up_stride, up_run, up_jump, UNIT)[:, None] + columns
    begin(PROLOGUE)
    groups = gated(tl.load(gates, mask, other=0.0), tl.load(others, mask, other=0.0), limit)
    store_groups(groups, values, scales, rows, columns, mask, M, K, ENCODING, POWER_OF_TWO)


@triton.jit
def _places(first, K: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)[None, None, :]
    columns = (first + tl.arange(0, GROUPS))[None, :, None] * GROUP + places
    return columns, (places < GROUP) & (columns < K)


@triton.jit(do_not_specialize=unspecialised("x"))
def hal_rms_norm_quant(
    x,
    weight,
    values,
    scales,
    M,
    x_stride,
    x_run,
    x_jump,
    eps,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    ENCODING: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    """A tile is [ROWS, GROUPS, BLOCK]. A row that is longer is read twice."""
    IN_A_ROW: tl.constexpr = (K + GROUP - 1) // GROUP
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    x += row_starts(rows, x_stride, x_run, x_jump, UNIT)[:, None, None]
    is_row = (rows < M)[:, None, None] | (ROWS == 1)
    columns, is_column = _places(0, K, GROUP, GROUPS, BLOCK)
    begin(PROLOGUE)
    gain = 1.0 if weight is None else tl.load(weight + columns, is_column, other=0.0)
    tile = tl.load(x + columns, is_row & is_column, other=0.0).to(tl.float32)
    squares = tile * tile
    for first in range(GROUPS, IN_A_ROW, GROUPS):
        later, is_later = _places(first, K, GROUP, GROUPS, BLOCK)
        part = tl.load(x + later, is_row & is_later, other=0.0).to(tl.float32)
        squares += part * part
    factor = tl.rsqrt(tl.sum(tl.sum(squares, 2), 1) * (1 / K) + eps)[:, None, None]
    for first in range(0, IN_A_ROW, GROUPS):
        if IN_A_ROW > GROUPS:
            columns, is_column = _places(first, K, GROUP, GROUPS, BLOCK)
            gain = 1.0 if weight is None else tl.load(weight + columns, is_column, other=0.0)
            tile = tl.load(x + columns, is_row & is_column, other=0.0).to(tl.float32)
        stored, scale = fp8.quantised(tl.reshape(tile * factor * gain, (ROWS * GROUPS, BLOCK)), ENCODING, POWER_OF_TWO)
        tl.store(values + rows[:, None, None] * K + columns, tl.reshape(stored, tile.shape), is_row & is_column)
        groups = first + tl.arange(0, GROUPS)[None, :]
        is_group = (rows < M)[:, None] & (groups < IN_A_ROW)
        tl.store(scales + rows[:, None] * IN_A_ROW + groups, tl.reshape(scale, (ROWS, GROUPS)), is_group)


def swiglu_launcher(target: Target, x: Tensor, up: Tensor | None, *, limit: float | None, **options: Any) -> Run:
    gate = halves(x, up)[0]
    x_rows, up_rows = Rows.of(x, unit_of(gate)), Rows(0) if up is None else Rows.of(up, unit_of(gate))
    limit = None if limit is None else float(limit)
    arguments = x_rows.arguments("x") | up_rows.arguments("up") | {"limit": limit}
    launch = over_groups(hal_swiglu_quant, target, gate, options, inputs=2, **arguments)
    if not x_rows.needs_copy and not up_rows.needs_copy:
        return launch
    return lambda x, up, *results: launch(x_rows.readable(x), up_rows.readable(up), *results)


def norm_launcher(target: Target, x: Tensor, weight: Tensor | None, *, eps: float, **options: Any) -> Run:
    arguments, x_rows = group_arguments(target, x, **options), Rows.of(x, unit_of(x))
    block = arguments["BLOCK"]
    groups = min(ceil_pow2(cdiv(x.shape[-1], arguments["GROUP"])), _LONGEST_BLOCK // block)
    tiling = target.tiling(Tiling(values=2048, warps=clamp(groups * block // 1024, 4, 8)))
    rows = max(tiling.values // (groups * block), 1)
    launch = Launch(
        hal_rms_norm_quant,
        target,
        cdiv(math.prod(x.shape[:-1]), rows),
        **arguments,
        **x_rows.arguments("x"),
        eps=float(eps),
        ROWS=rows,
        GROUPS=groups,
        num_warps=tiling.warps,
    )
    return (lambda x, *rest: launch(x_rows.readable(x), *rest)) if x_rows.needs_copy else launch
