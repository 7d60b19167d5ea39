"""Block scales: 1 x 128 on activations and 128 x 128 on weights, in f32 or as bare exponents."""

from typing import Any

import torch
from torch import Tensor

from hal.op.arguments import Arguments, Case, dtype_name
from hal.op.call import Call
from hal.op.inputs import Inputs, dtype_named
from ops._common import fresh, refuse_any, widened
from ops.quant import spread

BLOCK = 128
E8M0 = torch.float8_e8m0fnu
SCALES = (torch.float32, E8M0)
FNUZ: Case = {"dtype": "float8_e4m3fnuz"}


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def scaled_rows(a: Tensor, a_scale: Tensor | None) -> Tensor:
    return widened(a) if a_scale is None else widened(a) * spread(widened(a_scale), a.shape[1])


def scaled_weight(b: Tensor, b_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    weight = fresh(b, dtype)
    return weight if b_scale is None else weight * spread(spread(widened(b_scale), b.shape[1]), b.shape[0], dim=0)


def each_row_times(rows: Tensor, weight: Tensor) -> Tensor:
    """A library picks its algorithm by shape and address, so each row goes alone, in memory of its own."""
    return torch.stack([weight @ fresh(row, row.dtype) for row in rows])


def check_scales(args: Arguments, a_scale: Any, b_scale: Any, *groups: str, dtypes: Any = torch.float32) -> None:
    """A case names a scale's dtype only if it is not f32, as plans from before e8m0 have it."""
    n_blocks, k_blocks = blocks(args.case["N"]), blocks(args.case["K"])
    args.tensor("a_scale", a_scale, ("M", k_blocks), dtypes)
    args.tensor("b_scale", b_scale, (*groups, n_blocks, k_blocks), dtypes)
    for name, scale in ("a_scale", a_scale), ("b_scale", b_scale):
        if scale.dtype != torch.float32:
            args.case[f"{name}_dtype"] = dtype_name(scale.dtype)


def has_e8m0(call: Call) -> bool:
    """For an op's `features`."""
    return dtype_name(E8M0) in (call.case.get("a_scale_dtype"), call.case.get("b_scale_dtype"))


def check_promise(args: Arguments, power_of_two: bool, **given: Any) -> None:
    for name in ("a_scale", "b_scale") if power_of_two and given["a_scale"] is not None else ():
        scale = given[name].float()
        refuse_any(args, name, scale, scale.frexp().mantissa != 0.5, "powers of two, as power_of_two=True promises")


def make_scales(make: Inputs, power_of_two: bool, *shape: int, dtype: str = "float32") -> Tensor:
    if dtype_named(dtype) == E8M0:
        return make.integers(*shape, low=124, high=127, dtype=torch.uint8).view(E8M0)
    return (1 << make.integers(*shape, high=3)) / 8 if power_of_two else make.uniform(*shape, low=0.1)
