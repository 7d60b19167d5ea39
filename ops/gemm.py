"""A product of bf16 matrices that keeps its fp32 result."""

from typing import Any

import torch
from torch import Tensor

from hal.arguments import Arguments
from hal.definition import Built, Contract
from hal.entry import define_op
from hal.inputs import Inputs
from ops._common import FLASH, PRO, fresh, widened


def _check(args: Arguments, a: Tensor, b: Tensor, lossy: bool | None) -> None:
    args.tensor("a", a, "M K", torch.bfloat16)
    args.tensor("b", b, "N K", torch.bfloat16)
    if not isinstance(lossy, bool | None):
        args.fail("lossy", "True, False or None", repr(lossy))


def _allocate(a: Tensor, b: Tensor, **_: Any) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=torch.float32)


def _build(make: Inputs, M: int = 1, N: int = 1024, K: int = 4096, mean: float = 0.0) -> Built:
    return tuple(make.normal(rows, K, dtype=torch.bfloat16, mean=mean) for rows in (M, N)), {}


def _row_by_row(a: Tensor, b: Tensor, **_: Any) -> Tensor:
    weight = fresh(b, torch.float32)
    return torch.stack([weight @ fresh(row, torch.float32) for row in a])


@define_op(
    Contract(
        check=_check,
        allocate=_allocate,
        build=_build,
        tolerance=lambda call: 2e-5,
        samples=[{"M": 3, "N": 64, "K": 256}, {"M": 6, "N": 256, "K": 4096}, {"M": 6, "N": 1024, "K": 4096}],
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
            {"M": 2100, "N": 1024, "K": 7168},
        ],
        batch_dims=("M",),
        per_row=("a",),
        large=("b",),
        batch_invariant=_row_by_row,
        models={
            FLASH: [{"M": 4096, "N": columns, "K": 4096} for columns in (256, 1024)],
            PRO: [{"M": 4096, "N": columns, "K": 7168} for columns in (384, 1024)],
        },
        benchmarks=[{"M": rows} for rows in (1, 6, 16, 64, 256, 4096)],
    )
)
def gemm_bf16_fp32(a: Tensor, b: Tensor, *, lossy: bool | None = None) -> Tensor:
    """a [M, K] @ b [N, K].T in fp32. `lossy` allows or refuses kernels that round, whatever the policy says."""
    rows = widened(a)
    return rows @ b.to(rows.dtype).T
