"""Root-mean-square normalisation, alone and after a residual addition."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal.op.arguments import Arguments
from hal.op.contract import Built
from hal.op.inputs import Inputs
from ops._common import ACTIVATIONS, define_op, fresh, widened
from ops._rows import check_rows, invariant_reference, rounding_tolerance


class AddRmsNorm(NamedTuple):
    normed: Tensor
    new_residual: Tensor


def rms_norm_reference(x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    """x * rsqrt(mean(x * x) + eps) * weight, along the last dimension."""
    return normalised(x, weight, eps)


def add_rms_norm_reference(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6
) -> AddRmsNorm:
    """The `rms_norm` of x + residual, and that sum."""
    new_residual = (x + residual).contiguous()
    return AddRmsNorm(normalised(new_residual, weight, eps), new_residual)


def normalised(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    rows = widened(x)
    rows = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    return fresh(rows if weight is None else rows * weight, x.dtype)


def check_norm(args: Arguments, x: Tensor, weight: Tensor | None, eps: float, **given: Tensor) -> None:
    check_rows(args, "x", x, "H")
    if "residual" in given:
        args.tensor("residual", given["residual"], tuple(x.shape), x.dtype)
    args.case["weight_dtype"] = "none"
    if weight is not None:
        args.tensor("weight", weight, "H", ACTIVATIONS, dtype_as="weight_dtype")
    args.number("eps", eps, least=0)


def norm_inputs(
    count: int, make: Inputs, M: int = 1, H: int = 4096, dtype: str = "bfloat16", weight_dtype: str | None = "same"
) -> Built:
    rows = [make.normal(M, H, dtype=dtype, std=2.0) for _ in range(count)]
    if weight_dtype in (None, "none"):
        return tuple(rows)
    return *rows, make.normal(H, dtype=dtype if weight_dtype == "same" else weight_dtype, mean=1.0, std=0.3)


def _definition(name: str, per_row: tuple[str, ...], outputs: Callable[..., Any]) -> hal.define_op:
    return define_op(
        inputs=functools.partial(norm_inputs, len(per_row)),
        tolerance=rounding_tolerance,
        check=check_norm,
        outputs=outputs,
        samples=[
            {"M": 3, "H": 64},
            {"M": 3, "H": 64, "dtype": "float16"},
            {"M": 3, "H": 64, "dtype": "float32"},
            {"M": 2, "H": 4096},
            {"M": 2, "H": 7168},
        ],
        edge_cases=[
            {"M": 0},
            {"M": 2, "H": 1},
            {"M": 5, "H": 37, "weight_dtype": "float32", "eps": 0.5},
            {"M": 70, "H": 512, "weight_dtype": "none"},
            {"M": 1, "H": 40000},
            {"M": 4500, "H": 4096},
        ],
        batch_dims=("M",),
        per_row=per_row,
        batch_invariant=invariant_reference(name),
        may_overwrite={"new_residual": "residual"} if "residual" in per_row else {},
        benchmarks=[{"M": rows, "H": hidden} for rows, hidden in ((1, 4096), (32, 7168), (16384, 4096), (16384, 7168))],
    )


def _like(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape)


rms_norm = _definition("rms_norm", ("x",), _like)(rms_norm_reference)


add_rms_norm = _definition("add_rms_norm", ("x", "residual"), lambda x, *_, **__: AddRmsNorm(_like(x), _like(x)))(
    add_rms_norm_reference
)
