"""A product of fp8 matrices, with 1 x 128 scales on the activations and 128 x 128 on the weights."""

from typing import Any

import torch
from torch import Tensor

from hal.arguments import Arguments, Case
from hal.definition import Built, Call, Contract
from hal.entry import define_op
from hal.inputs import Inputs, dtype_named
from ops._common import ACTIVATIONS, FLASH, FP8, PRO, fresh, narrowed, widened
from ops.quant import spread

BLOCK = 128
FNUZ: Case = {"dtype": "float8_e4m3fnuz"}


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def check_scales(args: Arguments, a_scale: Any, b_scale: Any, *groups: str) -> None:
    columns, depth = blocks(args.case["N"]), blocks(args.case["K"])
    args.tensor("a_scale", a_scale, ("M", depth), torch.float32)
    args.tensor("b_scale", b_scale, (*groups, columns, depth), torch.float32)


def _check(args: Arguments, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, **options: Any) -> None:
    args.tensor("a", a, "M K", FP8, dtype_as="dtype")
    args.tensor("b", b, "N K", FP8, dtype_as="b_dtype")
    check_scales(args, a_scale, b_scale)
    args.dtype("out_dtype", options["out_dtype"], ACTIVATIONS)
    args.flag("power_of_two", options["power_of_two"])


def _allocate(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *, out_dtype: torch.dtype, **_: Any) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=out_dtype)


def make_scales(make: Inputs, power_of_two: bool, *shape: int) -> Tensor:
    return (1 << make.integers(*shape, high=3)) / 8 if power_of_two else make.uniform(*shape, low=0.1)


def _build(
    make: Inputs,
    M: int = 1,
    N: int = 4096,
    K: int = 4096,
    dtype: str = "float8_e4m3fn",
    b_dtype: str | None = None,
    out_dtype: str = "bfloat16",
    power_of_two: bool = False,
) -> Built:
    a, b = make.normal(M, K, dtype=dtype), make.normal(N, K, dtype=b_dtype or dtype)
    a_scale, b_scale = (make_scales(make, power_of_two, rows, blocks(K)) for rows in (M, blocks(N)))
    return (a, a_scale, b, b_scale), {"out_dtype": dtype_named(out_dtype), "power_of_two": power_of_two}


def _tolerance(call: Call) -> float:
    return 1e-3 if call.case["out_dtype"] == "float32" else 5e-3


def scaled_rows(a: Tensor, a_scale: Tensor | None) -> Tensor:
    return widened(a) if a_scale is None else widened(a) * spread(a_scale, a.shape[1])


def scaled_weight(b: Tensor, b_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    weight = fresh(b, dtype)
    return weight if b_scale is None else weight * spread(spread(b_scale, b.shape[1]), b.shape[0], dim=0)


def each_row_times(rows: Tensor, weight: Tensor) -> Tensor:
    """A library picks its algorithm by shape and address, so each row goes alone, in memory of its own."""
    return torch.stack([weight @ fresh(row, row.dtype) for row in rows])


def _row_by_row(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *, out_dtype: torch.dtype, **_: Any) -> Tensor:
    return each_row_times(scaled_rows(a, a_scale), scaled_weight(b, b_scale, torch.float32)).to(out_dtype)


def _projections(*shapes: tuple[int, int]) -> list[Case]:
    return [{"M": 4096, "N": columns, "K": depth} for columns, depth in shapes]


_SMALL: Case = {"M": 3, "N": 128, "K": 256}


@define_op(
    Contract(
        check=_check,
        allocate=_allocate,
        build=_build,
        tolerance=_tolerance,
        samples=[_SMALL, _SMALL | FNUZ, _SMALL | {"power_of_two": True}, {"M": 6, "N": 1024, "K": 4096}],
        edge_cases=[
            {"M": 0, "N": 128, "K": 128},
            {"M": 2, "N": 0, "K": 128},
            {"M": 2, "N": 8, "K": 0},
            {"M": 2, "N": 133, "K": 257, "out_dtype": "float32"},
            {"M": 2, "N": 64, "K": 128, "b_dtype": "float8_e4m3fn", **FNUZ},
            {"M": 70, "N": 192, "K": 400, "out_dtype": "float16"},
            {"M": 45, "N": 5000, "K": 7168},
            {"M": 1500, "N": 4096, "K": 7168},
        ],
        batch_dims=("M",),
        per_row=("a", "a_scale"),
        large=("b",),
        batch_invariant=_row_by_row,
        models={
            FLASH: _projections((1536, 4096), (32768, 1024), (4096, 8192), (4096, 4096), (4096, 2048)),
            PRO: _projections((2048, 7168), (65536, 1536), (7168, 16384), (6144, 7168), (7168, 3072)),
        },
        benchmarks=[
            {"M": rows, "N": columns, "K": depth}
            for columns, depth in ((4096, 8192), (32768, 1024))
            for rows in (1, 32, 128, 512, 4096)
        ],
    )
)
def gemm_fp8_block(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    power_of_two: bool = False,
) -> Tensor:
    """a [M, K] @ b [N, K].T, each times its scales. `power_of_two` promises that every scale is one."""
    rows = scaled_rows(a, a_scale)
    return narrowed(rows @ scaled_weight(b, b_scale, rows.dtype).T, out_dtype)
