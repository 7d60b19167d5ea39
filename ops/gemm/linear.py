"""A linear layer with fp8 weights, together with the norm or the SwiGLU before it."""

from typing import Any

import torch
from torch import Tensor

from hal import SmallWeight, Weight
from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs
from ops._common import ACTIVATIONS, FP8, define_op, fresh, widened
from ops.activation import check_limit, swiglu_reference
from ops.gemm.scales import SCALES, blocks, each_row_times, make_scales, scaled_weight
from ops.norm import normalised


def linear_fp8_reference(
    x: Tensor,
    weight: Weight,
    scale: SmallWeight,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    swiglu: bool = False,
    limit: float | None = None,
    fp8_activations: bool = False,
    constant_weight: bool = False,
) -> Tensor:
    """x [M, K] @ (weight [N, K] times its scales).T, after `rms_norm` or `swiglu` if asked.

    `fp8_activations` lets a kernel round the product's input to fp8, in groups of 128. `constant_weight` promises
    that no launch still in flight writes `weight` or `scale`, so a kernel may read them early.
    """
    rows = _rows(x, norm_weight, eps, swiglu, limit)
    return fresh(rows @ scaled_weight(weight, scale, rows.dtype).T, x.dtype)


def _rows(x: Tensor, norm_weight: Tensor | None, eps: float, swiglu: bool, limit: float | None, **_: Any) -> Tensor:
    if norm_weight is not None:
        return normalised(widened(x), norm_weight, eps)
    return swiglu_reference(widened(x), limit=limit) if swiglu else widened(x)


def _row_by_row(x: Tensor, weight: Tensor, scale: Tensor, **options: Any) -> Tensor:
    rows = torch.stack([_rows(fresh(row, x.dtype), **options) for row in x])
    return each_row_times(rows, scaled_weight(weight, scale, torch.float32)).to(x.dtype)


def check_weight(args: Arguments, weight: Tensor, scale: Tensor, *groups: str) -> None:
    args.tensor("weight", weight, (*groups, "N", "K"), FP8, dtype_as="weight_dtype")
    args.positive("weight", *groups, "N", "K")
    n_blocks, k_blocks = blocks(args.case["N"]), blocks(args.case["K"])
    args.tensor("scale", scale, (*groups, n_blocks, k_blocks), SCALES, dtype_as="scale_dtype")


def check_permissions(args: Arguments, fp8_activations: bool, constant_weight: bool, **_: Any) -> None:
    args.flag("fp8_activations", fp8_activations)
    args.flag("constant_weight", constant_weight)


def _check(args: Arguments, x: Tensor, weight: Tensor, scale: Tensor, norm_weight: Any, **options: Any) -> None:
    swiglu, limit = options["swiglu"], options["limit"]
    args.tensor("x", x, ("M", ...), ACTIVATIONS, dtype_as="dtype")
    check_weight(args, weight, scale)
    args.flag("swiglu", swiglu)
    args.tensor("x", x, ("M", 2 * args.case["K"] if swiglu else "K"), None)
    args.case["norm_dtype"] = "none"
    if norm_weight is not None:
        if swiglu:
            args.fail("norm_weight", "None with swiglu=True", "both")
        args.tensor("norm_weight", norm_weight, "K", ACTIVATIONS, dtype_as="norm_dtype")
    args.number("eps", options["eps"], least=0)
    if limit is not None and not swiglu:
        args.fail("limit", "None without swiglu=True", repr(limit))
    check_limit(args, limit)
    check_permissions(args, **options)


def make_weight(make: Inputs, weight_dtype: str, scale_dtype: str, *shape: int) -> tuple[Tensor, Tensor]:
    *groups, N, K = shape
    weight = make.normal(*shape, dtype=weight_dtype)
    return weight, make_scales(make, False, *groups, blocks(N), blocks(K), dtype=scale_dtype)


def _inputs(
    make: Inputs,
    M: int = 1,
    N: int = 4096,
    K: int = 4096,
    dtype: str = "bfloat16",
    weight_dtype: str = "float8_e4m3fn",
    scale_dtype: str = "float8_e8m0fnu",
    norm_dtype: str = "none",
    swiglu: bool = False,
    gap: int = 0,
) -> Built:
    """With a `gap`, x is a slice of wider rows."""
    x = make.normal(M, gap + K * (1 + swiglu), dtype=dtype, std=2.0)[:, gap:]
    norm_weight = None if norm_dtype == "none" else make.normal(K, dtype=norm_dtype, mean=1.0, std=0.3)
    return x, *make_weight(make, weight_dtype, scale_dtype, N, K), {"norm_weight": norm_weight, "swiglu": swiglu}


def linear_tolerance(call: Call) -> float:
    return 6e-2 if call.case["fp8_activations"] else 2e-5 if call.case["dtype"] == "float32" else 5e-3


QUANTISING: Case = {"fp8_activations": True}
AS_SERVED: Case = QUANTISING | {"constant_weight": True}
_SMALL: Case = {"M": 3, "N": 128, "K": 256}
_NORMED: Case = {"norm_dtype": "bfloat16"}
_GATED: Case = {"swiglu": True, "limit": 3.0}
_V4_FLASH: list[Case] = [
    {"N": 1536, "K": 4096},
    {"N": 40960, "K": 1024, "gap": 512, **_NORMED},
    {"N": 4096, "K": 8192},
    {"N": 4096, "K": 4096},
    {"N": 4096, "K": 2048, **_GATED},
]


linear_fp8 = define_op(
    inputs=_inputs,
    tolerance=linear_tolerance,
    check=_check,
    outputs=lambda x, weight, *_, **__: x.new_empty(x.shape[0], weight.shape[0]),
    samples=[
        _SMALL,
        _SMALL | QUANTISING | _NORMED,
        _SMALL | AS_SERVED | _GATED,
        _SMALL | AS_SERVED | _NORMED | {"M": 1},
        {"M": 6, "N": 512, "K": 4096, **QUANTISING},
        _SMALL | QUANTISING | {"M": 40},
        {"M": 40, "N": 512, "K": 2048, **AS_SERVED},
        {"M": 600, "N": 32768, "K": 1024, **_NORMED, **QUANTISING},
        {"M": 1500, "N": 4096, "K": 7168, **QUANTISING},
    ],
    edge_cases=[
        {"M": 0, "N": 128, "K": 128},
        {"M": 2, "N": 1, "K": 1, "dtype": "float32"},
        {"M": 2, "N": 133, "K": 257, "dtype": "float32", "scale_dtype": "float32", "gap": 3, "eps": 0.5, **_NORMED},
        {"M": 5, "N": 64, "K": 200, "dtype": "float16", "weight_dtype": "float8_e4m3fnuz", **_GATED},
        {"M": 70, "N": 200, "K": 384, "dtype": "float16", "scale_dtype": "float32", "gap": 8, **QUANTISING},
        {"M": 1, "N": 5000, "K": 2944, "dtype": "float16", **_GATED},
        {"M": 17, "N": 33000, "K": 1024, "gap": 512, "norm_dtype": "float32", **AS_SERVED},
        {"M": 30, "N": 5000, "K": 7168, **_GATED, **AS_SERVED},
        {"M": 9, "N": 4096, "K": 8192, **_NORMED, **QUANTISING},
        {"M": 300, "N": 4096, "K": 8192, **_NORMED},
    ],
    batch_dims=("M",),
    per_row=("x",),
    batch_invariant=_row_by_row,
    benchmarks=[{"M": rows, **case, **AS_SERVED} for rows in (1, 32, 8192) for case in _V4_FLASH],
    as_stored=("weight",),
)(linear_fp8_reference)
