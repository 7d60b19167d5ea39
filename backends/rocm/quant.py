"""The quantiser, alone and after a norm or SwiGLU."""

import functools
from types import SimpleNamespace
from typing import Any

from torch import Tensor

import hal
from backends.common.checks import is_power_of_two, require
from backends.common.quant import group_quant_takes
from backends.rocm import declare

QUANT = {"quant": "aiter:per_group_quant_hip"}
_TRITON = "aiter.ops.triton"
NORM_QUANT = {
    "norm_quant": tuple(f"{_TRITON}{folder}.fused_fp8_quant:fused_rms_fp8_group_quant" for folder in (".quant", ""))
}
SWIGLU_QUANT = {"swiglu_quant": f"{_TRITON}.fusions.fused_clamp_act_mul:fused_clamp_act_mul"}
_GROUP_SIZES = 32, 64, 128
_WIDEST_ROW = 16384  # One program holds a whole row.


@declare(
    "quant_fp8",
    "aiter",
    needs=QUANT,
    accepts=functools.partial(group_quant_takes, _GROUP_SIZES),
    may_refuse=[{"group_size": 32}, {"group_size": 64}],
)
def quant_fp8(lib: SimpleNamespace, x: Tensor, *, group_size: int, **_: Any) -> tuple[Tensor, Tensor]:
    return lib.quant(x, quant_dtype=lib.platform.fp8_dtype, group_size=group_size)  # The default is int8.


def norm_width(width: int) -> tuple[bool, str]:
    return width <= _WIDEST_ROW, f"rows of at most {_WIDEST_ROW} values to normalise"


def swiglu_width(width: int) -> tuple[bool, str]:
    return 128 <= width <= _WIDEST_ROW and is_power_of_two(width), f"a gate of 2^n values, from 128 to {_WIDEST_ROW}"


def _shaped_like(x: Tensor, results: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    return tuple(result.view(*x.shape[:-1], -1) for result in results)


def _norm_takes(platform: hal.Platform, x: Tensor, weight: Tensor | None, *, eps: float, **options: Any) -> str | None:
    reason = require((weight is not None, "a weight"), norm_width(x.shape[-1]))
    return reason or group_quant_takes(_GROUP_SIZES, platform, x, **options)


@declare("rms_norm_quant", "aiter", needs=NORM_QUANT, accepts=_norm_takes, strided={"x"})
def rms_norm_quant(
    lib: SimpleNamespace, x: Tensor, weight: Tensor, *, eps: float, group_size: int, **_: Any
) -> tuple[Tensor, ...]:
    rows, fp8 = x.reshape(-1, x.shape[-1]), lib.platform.fp8_dtype
    return _shaped_like(x, lib.norm_quant(rows, weight, eps, group_size=group_size, dtype_quant=fp8)[0])


def _swiglu_takes(
    platform: hal.Platform, x: Tensor, up: Tensor | None, *, limit: float | None, **options: Any
) -> str | None:
    reason = require((up is None, "the gate and the other half in one tensor"), swiglu_width(x.shape[-1] // 2))
    return reason or group_quant_takes((128,), platform, x, **options)


@declare("swiglu_quant", "aiter", needs=SWIGLU_QUANT, accepts=_swiglu_takes)
def swiglu_quant(lib: SimpleNamespace, x: Tensor, up: None, *, limit: float | None, **_: Any) -> tuple[Tensor, ...]:
    rows, fp8 = x.view(-1, x.shape[-1]), lib.platform.fp8_dtype
    return _shaped_like(x, lib.swiglu_quant(rows, swiglu_limit=float(limit or 0), dtype_quant=fp8))
