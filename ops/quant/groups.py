"""Activations to fp8, with a scale for each group of a token's values."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hal.op.arguments import Arguments
from hal.op.call import Call
from hal.op.contract import Built, Results
from hal.op.inputs import Inputs, dtype_named
from hal.platforms.devices import platform_of
from ops._common import FP8, define_op, fresh, widened
from ops._rows import check_rows

FLOOR = 1e-10
"""A group's largest magnitude counts as at least this, so no scale is 0. The vendors' kernels have the same."""


class QuantFp8(NamedTuple):
    values: Tensor
    scales: Tensor


def quant_fp8_reference(
    x: Tensor, *, group_size: int = 128, power_of_two: bool = False, fp8_dtype: torch.dtype | None = None
) -> QuantFp8:
    """x [..., K] as fp8 values and f32 scales [..., ceil(K / group_size)] that multiply them."""
    return _quantised_here(x, group_size=group_size, power_of_two=power_of_two, fp8_dtype=fp8_dtype)


def _quantised_here(x: Tensor, *, group_size: int, power_of_two: bool, fp8_dtype: torch.dtype | None) -> QuantFp8:
    return quantised(x, group_size, power_of_two, fp8_dtype or platform_of(x.device).fp8_dtype)


def quantised(x: Tensor, group_size: int, power_of_two: bool, dtype: torch.dtype) -> QuantFp8:
    width, largest = x.shape[-1], torch.finfo(dtype).max
    groups, amax = groups_and_amax(x, group_size)
    scales = _power_of_two_scale(amax, largest) if power_of_two else amax / largest
    values = (groups / scales).clamp(-largest, largest).flatten(-2)[..., :width]
    return QuantFp8(fresh(values, dtype), fresh(scales.squeeze(-1), torch.float32))


def groups_and_amax(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    group_size = min(group_size, x.shape[-1])
    groups = pad(widened(x), (0, -x.shape[-1] % group_size)).unflatten(-1, (-1, group_size))
    return groups, groups.detach().abs().amax(-1, keepdim=True).clamp(min=FLOOR)


def _power_of_two_scale(amax: Tensor, largest: float) -> Tensor:
    """The least one that brings `amax` within `largest`. By exponents, since a division could round across it."""
    (fraction, exponent), (top_fraction, top_exponent) = torch.frexp(amax.float()), math.frexp(largest)
    scale = ((exponent - top_exponent + (fraction > top_fraction) + 127) << 23).view(torch.float32)
    return scale.to(amax.dtype).where(amax.isfinite(), amax)


def _check(args: Arguments, x: Tensor, group_size: int, power_of_two: bool, fp8_dtype: torch.dtype | None) -> None:
    check_rows(args, "x", x, "K")
    check_options(args, group_size, power_of_two, fp8_dtype)


def check_options(args: Arguments, group_size: int, power_of_two: bool, fp8_dtype: torch.dtype | None) -> None:
    args.integer("group_size", group_size, least=1)
    args.flag("power_of_two", power_of_two)
    if fp8_dtype is not None:
        args.dtype("fp8_dtype", fp8_dtype, FP8)


def quant_outputs(x: Tensor, *, group_size: int, fp8_dtype: torch.dtype | None, **_: Any) -> QuantFp8:
    values = x.new_empty(x.shape, dtype=fp8_dtype or platform_of(x.device).fp8_dtype)
    return QuantFp8(values, x.new_empty(*x.shape[:-1], -(-x.shape[-1] // group_size), dtype=torch.float32))


def _inputs(
    make: Inputs, M: int = 1, K: int = 4096, dtype: str = "bfloat16", fp8_dtype: str | None = None, tiny: bool = False
) -> Built:
    x = make.normal(M, K) * make.normal(M, K).exp()  # Wide enough to reach fp8's subnormals.
    if tiny:
        x[::2] *= 1e-12
        x[:1, : K // 2] = 0
    return x.to(dtype_named(dtype)), {"fp8_dtype": fp8_dtype and dtype_named(fp8_dtype)}


def spread(scales: Tensor, size: int, group_size: int = 128, dim: int = -1) -> Tensor:
    """Each value's scale."""
    return scales.index_select(dim, torch.arange(size, device=scales.device) // group_size)


def _error(call: Call, results: Results, expected: Results) -> float:
    """The worst scale's relative error, or how much further than the nearest fp8 a value lies. Ties are free."""
    (values, scales), (nearest, exact_scales) = results, expected
    x = call.values["x"]
    if x.numel() == 0:
        return 0.0
    exact = x.double() / spread(exact_scales, x.shape[-1], call.case["group_size"])
    return worst_error(values, nearest, exact, (scales / exact_scales - 1).abs())


def worst_error(values: Tensor, nearest: Tensor, exact: Tensor, scale_errors: Tensor) -> float:
    further = (values.double() - exact).abs() - (nearest.double() - exact).abs()
    errors = (further / exact.abs().clamp(min=1e-30)).max(), scale_errors.max()
    return max(error.nan_to_num(math.inf, math.inf).item() for error in errors)


quant_fp8 = define_op(
    inputs=_inputs,
    tolerance=1e-5,
    check=_check,
    outputs=quant_outputs,
    error=_error,
    samples=[
        {"M": 3, "K": 256, "tiny": True},
        {"M": 3, "K": 256, "dtype": "float16"},
        {"M": 3, "K": 256, "dtype": "float32"},
        {"M": 2, "K": 4096},
        {"M": 4500, "K": 4096},
    ],
    edge_cases=[
        {"M": 0},
        {"M": 3, "K": 1},
        {"M": 5, "K": 200, "group_size": 48, "fp8_dtype": "float8_e4m3fnuz", "tiny": True},
        {"M": 40, "K": 512, "group_size": 32, "power_of_two": True, "tiny": True},
        {"M": 40, "K": 512, "group_size": 32, "power_of_two": True, "fp8_dtype": "float8_e4m3fnuz"},
        {"M": 2, "K": 7168, "group_size": 7168},
    ],
    batch_dims=("M",),
    per_row=("x",),
    batch_invariant=_quantised_here,
    benchmarks=[{"M": 1}, {"M": 32, "K": 7168}, {"M": 16384}, {"M": 16384, "K": 7168, "power_of_two": True}],
)(quant_fp8_reference)
