"""The gated activation of an MLP or an expert."""

from typing import Any

from torch import Tensor
from torch.nn.functional import silu

from hal.op.arguments import Arguments
from hal.op.contract import Built
from hal.op.inputs import Inputs
from ops._common import define_op, fresh, widened
from ops._rows import check_rows, invariant_reference, rounding_tolerance


def swiglu_reference(x: Tensor, up: Tensor | None = None, *, limit: float | None = None) -> Tensor:
    """silu(gate) * up. They are the halves of x [..., 2D], gate first; with `up`, x is the gate alone."""
    gate, other = map(widened, halves(x, up))
    if limit is not None:
        gate, other = gate.clamp(max=limit), other.clamp(-limit, limit)
    return fresh(silu(gate) * other, x.dtype)


def halves(x: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    middle = x.shape[-1] // 2
    return (x[..., :middle], x[..., middle:]) if up is None else (x, up)


def check_swiglu(args: Arguments, x: Tensor, up: Tensor | None, limit: float | None) -> None:
    check_rows(args, "x", x, "D")
    args.case["separate"] = up is not None
    if up is not None:
        args.tensor("up", up, tuple(x.shape), x.dtype)
    elif x.shape[-1] % 2:
        args.fail("x", "an even last dimension, the gate and then the other half", f"shape {list(x.shape)}")
    else:
        args.case["D"] //= 2
    check_limit(args, limit)


def check_limit(args: Arguments, limit: float | None) -> None:
    if limit is not None:
        args.number("limit", limit)
        if limit <= 0:
            args.fail("limit", "a positive number, or None for no limit", repr(limit))


def _outputs(x: Tensor, up: Tensor | None, **_: Any) -> Tensor:
    return x.new_empty(halves(x, up)[0].shape)


def swiglu_inputs(make: Inputs, M: int = 1, D: int = 2048, dtype: str = "bfloat16", separate: bool = False) -> Built:
    return tuple(make.normal(M, width, dtype=dtype, std=3.0) for width in ([D, D] if separate else [2 * D]))


swiglu = define_op(
    inputs=swiglu_inputs,
    tolerance=rounding_tolerance,
    check=check_swiglu,
    outputs=_outputs,
    samples=[
        {"M": 3, "D": 64, "limit": 2.0},
        {"M": 3, "D": 64},
        {"M": 3, "D": 64, "dtype": "float16"},
        {"M": 3, "D": 64, "dtype": "float32"},
        {"M": 2, "D": 2048},
    ],
    edge_cases=[
        {"M": 0},
        {"M": 2, "D": 1},
        {"M": 5, "D": 37, "separate": True, "limit": 0.3},
        {"M": 2, "D": 3080},
        {"M": 4500, "D": 3072, "limit": 10.0},
    ],
    batch_dims=("M",),
    per_row=lambda x, up, **_: ("x",) if up is None else ("x", "up"),
    batch_invariant=invariant_reference("swiglu"),
    benchmarks=[{"M": 6}, {"M": 192}, {"M": 24576}, {"M": 24576, "D": 3072, "limit": 10.0}],
)(swiglu_reference)
