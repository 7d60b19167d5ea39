"""The product of fp8 operands with block scales."""

from typing import Any

import torch
from torch import Tensor

from hal import SmallWeight, Weight
from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs, dtype_named
from ops._common import ACTIVATIONS, FP8, define_op, narrowed
from ops.gemm.scales import (
    FNUZ,
    SCALES,
    blocks,
    check_promise,
    check_scales,
    each_row_times,
    has_e8m0,
    make_scales,
    scaled_rows,
    scaled_weight,
)


def gemm_fp8_block_reference(
    a: Tensor,
    a_scale: Tensor,
    b: Weight,
    b_scale: SmallWeight,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    power_of_two: bool = False,
) -> Tensor:
    """a [M, K] @ b [N, K].T, each times its scales. `power_of_two` promises that every scale is one."""
    rows = scaled_rows(a, a_scale)
    return narrowed(rows @ scaled_weight(b, b_scale, rows.dtype).T, out_dtype)


def _check(args: Arguments, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, **options: Any) -> None:
    args.tensor("a", a, "M K", FP8, dtype_as="dtype")
    args.tensor("b", b, "N K", FP8, dtype_as="b_dtype")
    check_scales(args, a_scale, b_scale, dtypes=SCALES)
    args.dtype("out_dtype", options["out_dtype"], ACTIVATIONS)
    args.flag("power_of_two", options["power_of_two"])


def _outputs(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *, out_dtype: torch.dtype, **_: Any) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=out_dtype)


def _inputs(
    make: Inputs,
    M: int = 1,
    N: int = 4096,
    K: int = 4096,
    dtype: str = "float8_e4m3fn",
    b_dtype: str | None = None,
    out_dtype: str = "bfloat16",
    power_of_two: bool = False,
    a_scale_dtype: str = "float32",
    b_scale_dtype: str = "float32",
) -> Built:
    a, b = make.normal(M, K, dtype=dtype), make.normal(N, K, dtype=b_dtype or dtype)
    a_scale = make_scales(make, power_of_two, M, blocks(K), dtype=a_scale_dtype)
    b_scale = make_scales(make, power_of_two, blocks(N), blocks(K), dtype=b_scale_dtype)
    return a, a_scale, b, b_scale, {"out_dtype": dtype_named(out_dtype), "power_of_two": power_of_two}


def _tolerance(call: Call) -> float:
    return 1e-3 if call.case["out_dtype"] == "float32" else 5e-3


def _row_by_row(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *, out_dtype: torch.dtype, **_: Any) -> Tensor:
    return each_row_times(scaled_rows(a, a_scale), scaled_weight(b, b_scale, torch.float32)).to(out_dtype)


_SMALL: Case = {"M": 3, "N": 128, "K": 256}


gemm_fp8_block = define_op(
    inputs=_inputs,
    tolerance=_tolerance,
    check=_check,
    check_values=check_promise,
    outputs=_outputs,
    samples=[
        _SMALL,
        _SMALL | FNUZ,
        _SMALL | {"power_of_two": True},
        _SMALL | {"b_scale_dtype": "float8_e8m0fnu"},
        {"M": 6, "N": 1024, "K": 4096},
        {"M": 1500, "N": 4096, "K": 7168},
    ],
    edge_cases=[
        {"M": 0, "N": 128, "K": 128},
        {"M": 2, "N": 0, "K": 128},
        {"M": 2, "N": 8, "K": 0},
        {"M": 2, "N": 133, "K": 257, "out_dtype": "float32"},
        {"M": 2, "N": 64, "K": 128, "b_dtype": "float8_e4m3fn", **FNUZ},
        {"M": 70, "N": 192, "K": 400, "out_dtype": "float16"},
        {"M": 45, "N": 5000, "K": 7168},
        {"M": 2, "N": 136, "K": 400, "a_scale_dtype": "float8_e8m0fnu"},
        {"M": 2100, "N": 4096, "K": 7168, "a_scale_dtype": "float8_e8m0fnu", "b_scale_dtype": "float8_e8m0fnu"},
    ],
    batch_dims=("M",),
    per_row=("a", "a_scale"),
    batch_invariant=_row_by_row,
    benchmarks=[
        {"M": rows, "N": N, "K": K} for N, K in ((4096, 8192), (32768, 1024)) for rows in (1, 32, 128, 512, 4096)
    ],
    as_stored=("b",),
    features={"e8m0": has_e8m0},
)(gemm_fp8_block_reference)
