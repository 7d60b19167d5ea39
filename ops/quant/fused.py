"""A norm or SwiGLU whose result is quantised without being rounded or stored first."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Results
from ops._common import define_op, widened
from ops._rows import invariant_reference
from ops.activation import check_swiglu, halves, swiglu_inputs, swiglu_reference
from ops.norm import check_norm, norm_inputs, normalised
from ops.quant.groups import (
    QuantFp8,
    check_options,
    groups_and_amax,
    quant_fp8_reference,
    quant_outputs,
    spread,
    worst_error,
)


def rms_norm_quant_reference(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    group_size: int = 128,
    power_of_two: bool = False,
    fp8_dtype: torch.dtype | None = None,
) -> QuantFp8:
    """The `quant_fp8` of `rms_norm`."""
    rows = normalised(widened(x), weight, eps)
    return quant_fp8_reference(rows, group_size=group_size, power_of_two=power_of_two, fp8_dtype=fp8_dtype)


def swiglu_quant_reference(
    x: Tensor,
    up: Tensor | None = None,
    *,
    limit: float | None = None,
    group_size: int = 128,
    power_of_two: bool = False,
    fp8_dtype: torch.dtype | None = None,
) -> QuantFp8:
    """The `quant_fp8` of `swiglu`."""
    rows = swiglu_reference(widened(x), up, limit=limit)
    return quant_fp8_reference(rows, group_size=group_size, power_of_two=power_of_two, fp8_dtype=fp8_dtype)


def _check(
    check_first: Callable[..., None],
    args: Arguments,
    group_size: int,
    power_of_two: bool,
    fp8_dtype: torch.dtype | None,
    **first: Any,
) -> None:
    check_first(args, **first)
    check_options(args, group_size, power_of_two, fp8_dtype)


def _error(first_op: Callable[..., Tensor], call: Call, results: Results, expected: Results) -> float:
    """As for `quant_fp8`, but by the kernel's own scales: a last bit can tip a power of two to the next."""
    (values, scales), group_size = results, call.case["group_size"]
    rows, largest = first_op(**call.values | {"x": call.values["x"].double()}), torch.finfo(values.dtype).max
    if rows.numel() == 0:
        return 0.0
    filled = groups_and_amax(rows, group_size)[1].squeeze(-1) / largest / scales
    scale_errors = (filled - 1).abs()
    if call.case["power_of_two"]:
        outside = torch.maximum(filled - 1, 1 - 2 * filled).clamp(min=0)
        scale_errors = outside.where(scales.frexp().mantissa == 0.5, torch.inf)
    exact = rows / spread(scales, rows.shape[-1], group_size)
    return worst_error(values, exact.clamp(-largest, largest).to(values.dtype), exact, scale_errors)


def _tolerance(call: Call) -> float:
    """The engines' kernels round to x's dtype on the way."""
    return 2e-5 if call.case["dtype"] == "float32" else 2e-2


_ODD: Case = {"group_size": 48, "fp8_dtype": "float8_e4m3fnuz", "dtype": "float32"}


rms_norm_quant = define_op(
    inputs=functools.partial(norm_inputs, 1),
    tolerance=_tolerance,
    check=functools.partial(_check, check_norm),
    outputs=lambda x, weight, **options: quant_outputs(x, **options),
    error=functools.partial(_error, lambda x, weight, eps, **_: normalised(x, weight, eps)),
    samples=[{"M": 3, "H": 256}, {"M": 3, "H": 256, "dtype": "float32"}, {"M": 2, "H": 7168, "power_of_two": True}],
    edge_cases=[
        {"M": 0},
        {"M": 2, "H": 1},
        {"M": 5, "H": 200, "eps": 0.5, "weight_dtype": "none", **_ODD},
        {"M": 1, "H": 40000, "dtype": "float16", "weight_dtype": "float32"},
        {"M": 4500, "H": 4096},
    ],
    batch_dims=("M",),
    per_row=("x",),
    batch_invariant=invariant_reference("rms_norm_quant"),
    benchmarks=[{"M": rows, "H": hidden} for rows, hidden in ((1, 4096), (32, 7168), (16384, 1024), (16384, 4096))],
)(rms_norm_quant_reference)


swiglu_quant = define_op(
    inputs=swiglu_inputs,
    tolerance=_tolerance,
    check=functools.partial(_check, check_swiglu),
    outputs=lambda x, up, **options: quant_outputs(halves(x, up)[0], **options),
    error=functools.partial(_error, lambda x, up, limit, **_: swiglu_reference(x, up, limit=limit)),
    samples=[{"M": 3, "D": 256, "limit": 2.0}, {"M": 3, "D": 256, "dtype": "float32"}, {"M": 2, "D": 2048}],
    edge_cases=[
        {"M": 0},
        {"M": 2, "D": 1},
        {"M": 5, "D": 200, "separate": True, "limit": 0.3, **_ODD},
        {"M": 2, "D": 3080, "power_of_two": True, "dtype": "float16"},
        {"M": 4500, "D": 3072, "limit": 10.0},
    ],
    batch_dims=("M",),
    per_row=lambda x, up, **_: ("x",) if up is None else ("x", "up"),
    batch_invariant=invariant_reference("swiglu_quant"),
    benchmarks=[{"M": 6}, {"M": 192}, {"M": 24576}, {"M": 24576, "D": 3072, "limit": 10.0}],
)(swiglu_quant_reference)
