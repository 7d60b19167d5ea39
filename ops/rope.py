"""Rotary position embedding, and what the ops that include it share."""

from typing import Any

import torch
from torch import Tensor

from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs
from ops._common import ACTIVATIONS, define_op, fresh, refuse_any, widened
from ops._rows import rounding_tolerance

INDICES = (torch.int32, torch.int64)


def rope_reference(
    x: Tensor, positions: Tensor, cos_sin: Tensor, *, interleaved: bool = False, offset: int = 0, inverse: bool = False
) -> Tensor:
    """x [M, heads, D] with R channels from `offset` on rotated. A row of cos_sin [P, R] is cosines, then sines."""
    return _rope(x, positions, cos_sin, interleaved=interleaved, offset=offset, inverse=inverse)


def _rope(x: Tensor, positions: Tensor, cos_sin: Tensor, **options: Any) -> Tensor:
    return fresh(rotated(x, positions, cos_sin, **options), x.dtype)


def rotated(
    x: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    interleaved: bool = True,
    offset: int | None = None,
    inverse: bool = False,
) -> Tensor:
    """x [M, ..., D] widened and not rounded again. By default its last channels turn, as in DeepSeek's models."""
    width = cos_sin.shape[1]
    offset = x.shape[-1] - width if offset is None else offset
    before, moving, after = widened(x).split([offset, width, x.shape[-1] - offset - width], -1)
    angles = cos_sin[positions.long().clamp(0, len(cos_sin) - 1)]
    cos, sin = angles.unflatten(1, (*[1] * (x.dim() - 2), 2, width // 2)).unbind(-2)
    sin, pair_dim = -sin if inverse else sin, -1 if interleaved else -2
    a, b = moving.unflatten(-1, (width // 2, 2) if interleaved else (2, width // 2)).unbind(pair_dim)
    return torch.cat([before, torch.stack([a * cos - b * sin, b * cos + a * sin], pair_dim).flatten(-2), after], -1)


def check_rotary(args: Arguments, positions: Tensor, cos_sin: Tensor, channels: int) -> None:
    """Notes position_dtype and R. `channels` is how many could turn."""
    args.tensor("positions", positions, "M", INDICES, dtype_as="position_dtype")
    args.tensor("cos_sin", cos_sin, (..., "R"), torch.float32)
    if cos_sin.numel() == 0:
        args.fail("cos_sin", "at least one position and one pair", f"shape {list(cos_sin.shape)}")
    if args.case["R"] % 2 or args.case["R"] > channels:
        args.fail("cos_sin", f"an even R of at most {channels}, the channels that can turn", f"R={args.case['R']}")


def check_positions(args: Arguments, positions: Tensor, cos_sin: Tensor, **_: Any) -> None:
    """A `check_values`."""
    is_wrong, last = (positions < 0) | (positions >= len(cos_sin)), len(cos_sin) - 1
    refuse_any(args, "positions", positions, is_wrong, f"rows of cos_sin, from 0 to {last}")


def make_cos_sin(make: Inputs, max_positions: int, R: int) -> Tensor:
    angles = make.uniform(max_positions, R // 2, low=-torch.pi, high=torch.pi)
    return torch.cat([angles.cos(), angles.sin()], 1)


def make_rotary(make: Inputs, M: int, max_positions: int, R: int, position_dtype: str) -> tuple[Tensor, Tensor]:
    """`positions` and `cos_sin`."""
    return make.integers(M, high=max_positions - 1, dtype=position_dtype), make_cos_sin(make, max_positions, R)


def bytes_apart_from_table(call: Call) -> int:
    """Of the inputs, with only the rows of `cos_sin` that are read."""
    cos_sin, skipped = call.values["cos_sin"], ("cos_sin", *call.op.written)
    others = sum(tensor.nbytes for name, tensor in call.tensors.items() if name not in skipped)
    return others + cos_sin[: call.row_count].nbytes


def _check(args: Arguments, x: Tensor, positions: Tensor, cos_sin: Tensor, offset: int, **flags: bool) -> None:
    args.tensor("x", x, "M heads D", ACTIVATIONS, dtype_as="dtype")
    args.positive("x", "heads", "D")
    args.integer("offset", offset, least=0, most=max(args.case["D"] - 2, 0))
    check_rotary(args, positions, cos_sin, args.case["D"] - offset)
    for name, value in flags.items():
        args.flag(name, value)


def _inputs(
    make: Inputs,
    M: int = 1,
    heads: int = 32,
    D: int = 128,
    R: int | None = None,
    max_positions: int = 256,
    dtype: str = "bfloat16",
    position_dtype: str = "int64",
) -> Built:
    return make.normal(M, heads, D, dtype=dtype), *make_rotary(make, M, max_positions, R or D, position_dtype)


_SMALL: Case = {"M": 3, "heads": 4, "max_positions": 16}
_V4: Case = {"D": 512, "R": 64, "offset": 448, "interleaved": True}


rope = define_op(
    inputs=_inputs,
    tolerance=rounding_tolerance,
    check=_check,
    check_values=check_positions,
    outputs=lambda x, *_, **__: x.new_empty(x.shape),
    samples=[_SMALL, _SMALL | _V4, _SMALL | {"dtype": "float16"}, {"M": 4500, "max_positions": 8192}],
    edge_cases=[
        {"M": 0},
        {"M": 2, "heads": 1, "D": 2, "max_positions": 1, "position_dtype": "int32"},
        {"M": 5, "heads": 3, "D": 37, "R": 10, "offset": 3, "inverse": True, "dtype": "float32"},
        {"M": 5, "heads": 3, "D": 37, "R": 10, "offset": 3, "inverse": True, "interleaved": True},
        {"M": 2, "heads": 40, "D": 80, "R": 32},
        {"M": 4500, "heads": 16, **_V4},
    ],
    batch_dims=("M",),
    per_row=("x", "positions"),
    batch_invariant=_rope,
    may_overwrite={"result": "x"},
    traffic=lambda call: bytes_apart_from_table(call) + call.values["x"].nbytes,
    benchmarks=[
        *({"M": rows, "heads": 40, "max_positions": 16384} for rows in (1, 32, 16384)),
        *({"M": rows, "heads": 64, "max_positions": 16384, **_V4} for rows in (32, 4096)),
    ],
)(rope_reference)
