"""For the ops that treat the last dimension as a row, whatever comes before it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hal.arguments import Arguments
from hal.definition import Call, registry
from ops._common import ACTIVATIONS, fresh


def check_rows(args: Arguments, name: str, tensor: Tensor, width: str) -> None:
    """Notes the number of rows as M."""
    args.tensor(name, tensor, None, ACTIVATIONS, dtype_as="dtype")
    if tensor.dim() == 0 or tensor.shape[-1] == 0:
        args.fail(name, f"shape [..., {width}] with {width} of at least 1", f"shape {list(tensor.shape)}")
    args.case = {"M": math.prod(tensor.shape[:-1]), width: tensor.shape[-1], **args.case}


def rounding_tolerance(call: Call) -> float:
    return 1e-5 if call.case["dtype"] == "float32" else 5e-3


def row_by_row(op_name: str) -> Callable[..., Any]:
    """The op's reference under "batch": torch's vector and scalar code round differently."""

    def run(**values: Any) -> Any:
        op = registry[op_name]
        leading = values["x"].shape[:-1]
        per_row = Call(op, values, {}, values["x"].device).per_row
        matrices = {name: tensor.reshape(-1, tensor.shape[-1]) for name, tensor in per_row.items()}
        rows = [
            op.as_tuple(op.reference(**{**values, **{n: fresh(t[row], t.dtype) for n, t in matrices.items()}}))
            for row in range(math.prod(leading))
        ]
        return op.as_result([torch.stack(parts).view(*leading, -1) for parts in zip(*rows, strict=True)])

    return run
