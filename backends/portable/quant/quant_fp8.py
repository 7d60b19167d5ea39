"""`quant_fp8`: a program takes a run of groups, across the ends of rows."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin
from backends.portable.runtime.launch import Launch
from backends.portable.runtime.rows import Rows, row_starts, unit_of, unspecialised

_FILLS_THE_GPU = 2**21  # Values, from `hal bench quant_fp8`.


@triton.jit
def groups_of_program(M, K: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    """Rows [GROUPS], and columns and a mask [GROUPS, BLOCK]."""
    IN_A_ROW: tl.constexpr = (K + GROUP - 1) // GROUP
    first = tl.program_id(0).to(tl.int64) * GROUPS
    onward = (first % IN_A_ROW).to(tl.int32) + tl.arange(0, GROUPS)  # Keeps the 64-bit division to one a program.
    rows, places = (first // IN_A_ROW).to(tl.int32) + onward // IN_A_ROW, tl.arange(0, BLOCK)[None, :]
    columns = (onward % IN_A_ROW * GROUP)[:, None] + places
    return rows, columns, (rows < M)[:, None] & (places < GROUP) & ((columns < K) | (K % GROUP == 0))


@triton.jit
def store_groups(
    groups, values, scales, rows, columns, mask, M, K: tl.constexpr, ENCODING: tl.constexpr, POWER_OF_TWO: tl.constexpr
):
    GROUPS: tl.constexpr = groups.shape[0]
    stored, scale = fp8.quantised(groups, ENCODING, POWER_OF_TWO)
    tl.store(values + rows.to(tl.int64)[:, None] * K + columns, stored, mask)
    tl.store(scales + tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS), scale, rows < M)


@triton.jit(do_not_specialize=unspecialised("x"))
def hal_quant_fp8(
    x,
    values,
    scales,
    M,
    x_stride,
    x_run,
    x_jump,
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
    begin(PROLOGUE)
    groups = tl.load(x + row_starts(rows, x_stride, x_run, x_jump, UNIT)[:, None] + columns, mask, other=0.0)
    store_groups(groups.to(tl.float32), values, scales, rows, columns, mask, M, K, ENCODING, POWER_OF_TWO)


class Tiling(NamedTuple):
    values: int
    warps: int


def group_arguments(
    target: Target, like: Tensor, *, group_size: int, power_of_two: bool, fp8_dtype: torch.dtype | None
) -> dict[str, Any]:
    """For a kernel that quantises rows like these."""
    width, group_size = like.shape[-1], min(group_size, like.shape[-1])
    return {
        "M": like.numel() // width,
        "K": width,
        "GROUP": group_size,
        "UNIT": unit_of(like),
        "ENCODING": fp8.encoding(fp8_dtype or target.platform.fp8_dtype, target.platform),
        "POWER_OF_TWO": power_of_two,
        "BLOCK": ceil_pow2(group_size),
    }


def over_groups(
    kernel: object, target: Target, like: Tensor, options: dict[str, Any], inputs: int, **more: Any
) -> Launch:
    """For a kernel that calls `groups_of_program`, and reads so many `inputs` for each value."""
    arguments = group_arguments(target, like, **options)
    block, count = arguments["BLOCK"], arguments["M"] * cdiv(arguments["K"], arguments["GROUP"])
    # A maximum has no order, so the tiling may follow the batch.
    tiling = target.tiling(
        Tiling(values=4096 // inputs if like.numel() > _FILLS_THE_GPU else 1024, warps=clamp(block // 1024, 4, 16))
    )
    groups = max(tiling.values // block, 1)
    return Launch(kernel, target, cdiv(count, groups), **arguments, **more, GROUPS=groups, num_warps=tiling.warps)


def launcher(target: Target, x: Tensor, **options: Any) -> Run:
    x_rows = Rows.of(x, unit_of(x))
    launch = over_groups(hal_quant_fp8, target, x, options, inputs=1, **x_rows.arguments("x"))
    return (lambda x, *results: launch(x_rows.readable(x), *results)) if x_rows.needs_copy else launch
