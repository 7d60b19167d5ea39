"""The indexer's query, from its projection to what `indexer_logits` takes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built, Results
from hal.op.inputs import Inputs, dtype_named
from hal.platforms.devices import platform_of
from ops._common import ACTIVATIONS, FP8, define_op, fresh
from ops._rounding import distance_to_tie
from ops._rows import rounding_tolerance
from ops.quant import FLOOR, quantised
from ops.rope import bytes_apart_from_table, check_positions, check_rotary, make_rotary, rotated


class IndexerQuery(NamedTuple):
    q: Tensor
    weights: Tensor


def indexer_query_reference(
    q: Tensor,
    weights: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    hadamard: bool = False,
    fp8_dtype: torch.dtype | None = None,
) -> IndexerQuery:
    """q [M, heads, D] rotated and in fp8, and the weights [M, heads] times its scales and (D * heads)^-0.5."""
    return _query(q, weights, positions, cos_sin, hadamard=hadamard, fp8_dtype=fp8_dtype)


def _query(
    q: Tensor, weights: Tensor, positions: Tensor, cos_sin: Tensor, *, hadamard: bool, fp8_dtype: torch.dtype | None
) -> IndexerQuery:
    _, heads, head_dim = q.shape
    rows = transformed(q, positions, cos_sin, hadamard)
    values, scales = quantised(rows, head_dim, False, fp8_dtype or platform_of(q.device).fp8_dtype)
    return IndexerQuery(values, fresh(weights * scales[..., 0] * (head_dim * heads) ** -0.5, torch.float32))


def transformed(x: Tensor, positions: Tensor, cos_sin: Tensor, hadamard: bool) -> Tensor:
    """What queries and keys both undergo: RoPE, then optionally Sylvester's Hadamard matrix over sqrt(D)."""
    rows, width = rotated(x, positions, cos_sin), x.shape[-1]
    if not hadamard:
        return rows
    for bit in range(width.bit_length() - 1):
        a, b = rows.unflatten(-1, (width >> bit + 1, 2, 1 << bit)).unbind(-2)
        rows = torch.stack([a + b, a - b], -2).flatten(-3)
    return rows * width**-0.5


def check_storage(args: Arguments, width: str, hadamard: bool, fp8_dtype: torch.dtype | None) -> None:
    args.flag("hadamard", hadamard)
    if hadamard and args.case[width] & (args.case[width] - 1):
        args.fail("hadamard", f"False, since {width} is {args.case[width]} and not a power of two", True)
    if fp8_dtype is not None:
        args.dtype("fp8_dtype", fp8_dtype, FP8)


def _check(args: Arguments, q: Tensor, weights: Tensor, positions: Tensor, cos_sin: Tensor, **options: Any) -> None:
    args.tensor("q", q, "M heads D", ACTIVATIONS, dtype_as="dtype")
    args.positive("q", "heads", "D")
    args.tensor("weights", weights, "M heads", dict.fromkeys((torch.float32, q.dtype)), dtype_as="weight_dtype")
    check_rotary(args, positions, cos_sin, args.case["D"])
    check_storage(args, "D", **options)


def _outputs(q: Tensor, *_: Tensor, fp8_dtype: torch.dtype | None, **__: Any) -> IndexerQuery:
    values = q.new_empty(q.shape, dtype=fp8_dtype or platform_of(q.device).fp8_dtype)
    return IndexerQuery(values, q.new_empty(q.shape[:2], dtype=torch.float32))


def _inputs(
    make: Inputs,
    M: int = 1,
    heads: int = 64,
    D: int = 128,
    R: int = 64,
    max_positions: int = 256,
    dtype: str = "bfloat16",
    weight_dtype: str = "float32",
    position_dtype: str = "int64",
) -> Built:
    q = make.normal(M, heads, D) * make.normal(M, heads, D).exp()  # Wide enough to reach fp8's subnormals.
    q[1:2, :1] = 0
    weights = make.normal(M, heads, dtype=weight_dtype)
    return q.to(dtype_named(dtype)), weights, *make_rotary(make, M, max_positions, R, position_dtype)


def _error(call: Call, results: Results, expected: Results) -> float:
    """The worst weight's relative error, or how far from a tie a value was rounded the other way."""
    (values, weights), (nearest, exact_weights), given = results, expected, call.values
    if values.numel() == 0:
        return 0.0
    rows = transformed(given["q"].double(), given["positions"], given["cos_sin"], given["hadamard"])
    exact = rows / rows.abs().amax(-1, keepdim=True).clamp(min=FLOOR) * torch.finfo(values.dtype).max
    deviations = (weights.double() / exact_weights - 1).abs().where(weights != exact_weights, 0)
    return max(distance_to_tie(values, nearest, exact), deviations.nan_to_num(math.inf, math.inf).max().item())


_SMALL: Case = {"M": 3, "heads": 8, "max_positions": 16}
_HADAMARD: Case = {"hadamard": True}


indexer_query = define_op(
    inputs=_inputs,
    tolerance=rounding_tolerance,
    check=_check,
    check_values=check_positions,
    outputs=_outputs,
    error=_error,
    samples=[_SMALL, _SMALL | _HADAMARD, {"M": 4500, "max_positions": 8192, **_HADAMARD}],
    edge_cases=[
        {"M": 0},
        _SMALL | {"heads": 3, "D": 37, "R": 10, "dtype": "float32", "position_dtype": "int32"},
        _SMALL | {"heads": 1, "D": 2, "R": 2, "dtype": "float32", "fp8_dtype": "float8_e4m3fnuz", **_HADAMARD},
        _SMALL | {"heads": 35, "R": 128, "dtype": "float16", "weight_dtype": "float16", **_HADAMARD},
    ],
    batch_dims=("M",),
    per_row=("q", "weights", "positions"),
    batch_invariant=_query,
    traffic=lambda call: bytes_apart_from_table(call) + sum(result.nbytes for result in call.pass_to(_outputs)),
    benchmarks=[*({"M": rows, "max_positions": 8192, **_HADAMARD} for rows in (1, 32, 4096)), {"M": 4096}],
)(indexer_query_reference)
