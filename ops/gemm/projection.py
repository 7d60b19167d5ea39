"""DeepSeek-V4's grouped projection of attention's output."""

from typing import Any

import torch
from torch import Tensor

from hal import SmallWeight, Weight
from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs
from ops._common import ACTIVATIONS, define_op
from ops.gemm.linear import AS_SERVED, QUANTISING, check_permissions, check_weight, linear_tolerance, make_weight
from ops.gemm.scales import each_row_times, scaled_weight
from ops.rope import bytes_apart_from_table, check_positions, check_rotary, make_rotary, rotated


def output_projection_reference(
    o: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    weight: Weight,
    scale: SmallWeight,
    *,
    fp8_activations: bool = False,
    constant_weight: bool = False,
) -> Tensor:
    """o [M, heads, D] rotated back, and then each of its G groups of heads times its weight [G, N, K]: [M, G, N]."""
    return _projected(o, positions, cos_sin, weight, scale, lambda rows, matrix: rows @ matrix.T)


def _projected(o: Tensor, positions: Tensor, cos_sin: Tensor, weight: Tensor, scale: Tensor, product: Any) -> Tensor:
    groups = rotated(o, positions, cos_sin, inverse=True).flatten(1).chunk(len(weight), 1)
    parts = [product(rows, scaled_weight(weight[g], scale[g], rows.dtype)) for g, rows in enumerate(groups)]
    return torch.stack(parts, 1).to(o.dtype)


def _check(
    args: Arguments, o: Tensor, positions: Tensor, cos_sin: Tensor, weight: Tensor, scale: Tensor, **options: bool
) -> None:
    args.tensor("o", o, "M heads D", ACTIVATIONS, dtype_as="dtype")
    args.positive("o", "heads", "D")
    check_rotary(args, positions, cos_sin, args.case["D"])
    check_weight(args, weight, scale, "G")
    heads, groups, K = args.case["heads"], args.case["G"], args.case.pop("K")
    if heads % groups or heads // groups * args.case["D"] != K:
        expected = f"shape [G, N, heads * D / G] with G dividing heads={heads}, and D={args.case['D']}"
        args.fail("weight", expected, f"shape {list(weight.shape)}")
    check_permissions(args, **options)


def _inputs(
    make: Inputs,
    M: int = 1,
    heads: int = 64,
    D: int = 512,
    G: int = 8,
    N: int = 1024,
    R: int = 64,
    max_positions: int = 256,
    dtype: str = "bfloat16",
    position_dtype: str = "int64",
    weight_dtype: str = "float8_e4m3fn",
    scale_dtype: str = "float8_e8m0fnu",
) -> Built:
    o, rotary = make.normal(M, heads, D, dtype=dtype), make_rotary(make, M, max_positions, R, position_dtype)
    return o, *rotary, *make_weight(make, weight_dtype, scale_dtype, G, N, heads // G * D)


def _traffic(call: Call) -> int:
    return bytes_apart_from_table(call) + call.row_count * call.case["G"] * call.case["N"] * call.values["o"].itemsize


_SMALL: Case = {"M": 3, "heads": 4, "D": 128, "G": 2, "N": 64, "max_positions": 16}
_ODD: Case = {"M": 2, "heads": 6, "D": 45, "G": 2, "N": 133, "R": 10, "position_dtype": "int32"}


output_projection = define_op(
    inputs=_inputs,
    tolerance=linear_tolerance,
    check=_check,
    check_values=check_positions,
    outputs=lambda o, positions, cos_sin, weight, *_, **__: o.new_empty(o.shape[0], *weight.shape[:2]),
    samples=[
        _SMALL,
        _SMALL | QUANTISING,
        _SMALL | AS_SERVED | {"M": 1, "N": 256},
        {"M": 6, **AS_SERVED},
        {"M": 30, **AS_SERVED},
        _SMALL | QUANTISING | {"M": 40, "N": 256},
        {"M": 1100, "heads": 32, "G": 4, **QUANTISING},
        {"M": 1100, "heads": 16, "D": 128, "G": 16, **QUANTISING},
    ],
    edge_cases=[
        _SMALL | {"M": 0},
        {"M": 2, "heads": 1, "D": 2, "G": 1, "N": 1, "R": 2, "max_positions": 1, "dtype": "float32"},
        _ODD | {"dtype": "float32", "scale_dtype": "float32", "weight_dtype": "float8_e4m3fnuz"},
        _ODD | {"M": 70, "heads": 4, "D": 192, "N": 200, "R": 192, "dtype": "float16", **QUANTISING},
        {"M": 100, "heads": 16, "G": 2, **AS_SERVED},
        {"M": 300},
    ],
    batch_dims=("M",),
    per_row=("o", "positions"),
    batch_invariant=lambda fp8_activations, constant_weight, **tensors: _projected(**tensors, product=each_row_times),
    traffic=_traffic,
    benchmarks=[{"M": rows, "max_positions": 16384, **AS_SERVED} for rows in (1, 32, 4096)],
    as_stored=("weight",),
)(output_projection_reference)
