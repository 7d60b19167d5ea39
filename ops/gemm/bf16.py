"""The product of bf16 operands with an fp32 result."""

from typing import Any

import torch
from torch import Tensor

from hal import Weight
from hal.op.arguments import Arguments
from hal.op.contract import Built
from hal.op.inputs import Inputs
from ops._common import define_op, fresh, widened


def gemm_bf16_fp32_reference(a: Tensor, b: Weight, *, lossy: bool | None = None) -> Tensor:
    """a [M, K] @ b [N, K].T in fp32. `lossy` allows or refuses kernels that round, whatever the policy says."""
    rows = widened(a)
    return rows @ b.to(rows.dtype).T


def _check(args: Arguments, a: Tensor, b: Tensor, lossy: bool | None) -> None:
    args.tensor("a", a, "M K", torch.bfloat16)
    args.tensor("b", b, "N K", torch.bfloat16)
    if not isinstance(lossy, bool | None):
        args.fail("lossy", "True, False or None", repr(lossy))


def _outputs(a: Tensor, b: Tensor, **_: Any) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=torch.float32)


def _inputs(make: Inputs, M: int = 1, N: int = 1024, K: int = 4096, mean: float = 0.0) -> Built:
    return tuple(make.normal(rows, K, dtype=torch.bfloat16, mean=mean) for rows in (M, N))


def _row_by_row(a: Tensor, b: Tensor, **_: Any) -> Tensor:
    weight = fresh(b, torch.float32)
    return torch.stack([weight @ fresh(row, torch.float32) for row in a])


gemm_bf16_fp32 = define_op(
    inputs=_inputs,
    tolerance=2e-5,
    check=_check,
    outputs=_outputs,
    samples=[
        {"M": 3, "N": 64, "K": 256},
        {"M": 6, "N": 256, "K": 4096},
        {"M": 6, "N": 1024, "K": 4096},
        {"M": 2100, "N": 1024, "K": 7168},
    ],
    edge_cases=[
        {"M": 0, "N": 64, "K": 64},
        {"M": 2, "N": 0, "K": 64},
        {"M": 2, "N": 8, "K": 0},
        {"M": 1, "N": 1, "K": 1},
        {"M": 2, "N": 5, "K": 257},
        {"M": 70, "N": 192, "K": 512},
        {"M": 2, "N": 64, "K": 16384, "mean": 1.0},
        {"M": 1500, "N": 2048, "K": 8192, "mean": 1.0},
        {"M": 1500, "N": 2048, "K": 16384, "mean": 1.0},
    ],
    batch_dims=("M",),
    per_row=("a",),
    batch_invariant=_row_by_row,
    lossy_option="lossy",
    benchmarks=[{"M": rows} for rows in (1, 6, 16, 64, 256, 4096)],
    as_stored=("b",),
)(gemm_bf16_fp32_reference)
