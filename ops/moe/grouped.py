"""The grouped GEMM: the experts' product, on rows that are sorted by expert."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hal import SmallWeight, Weight
from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs, dtype_named
from ops._common import ACTIVATIONS, FP8, define_op, is_readable, narrowed, refuse_any
from ops.gemm import FNUZ, blocks, check_promise, check_scales, each_row_times, make_scales, scaled_rows, scaled_weight


def grouped_gemm_reference(
    a: Tensor,
    b: Weight,
    offsets: Tensor,
    *,
    a_scale: Tensor | None = None,
    b_scale: SmallWeight | None = None,
    out_dtype: torch.dtype | None = None,
    power_of_two: bool = False,
) -> Tensor:
    """Rows offsets[g] to offsets[g + 1] of a [M, K], times b [G, N, K][g].T. Rows of no group give 0."""
    return _grouped(lambda rows, weight: rows @ weight.T, a, b, offsets, a_scale, b_scale, out_dtype)


def _grouped(
    times: Callable[[Tensor, Tensor], Tensor],
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    rows, places = scaled_rows(a, a_scale), torch.arange(len(a), device=a.device)[:, None]
    out = rows.new_zeros(len(a), b.shape[1])

    def product(chosen: Tensor, group: int) -> Tensor:
        return times(chosen, scaled_weight(b[group], None if b_scale is None else b_scale[group], rows.dtype))

    if is_readable(offsets) or a.dtype == torch.float64:  # The fp64 reference may wait for the GPU.
        for group, (start, end) in enumerate(itertools.pairwise(offsets.clamp(0, len(a)).tolist())):
            if start < end:
                out[start:end] = product(rows[start:end], group)
    else:
        for group in range(len(b)):
            out = product(rows, group).where((offsets[group] <= places) & (places < offsets[group + 1]), out)
    return narrowed(out, result_dtype(a, out_dtype))


def result_dtype(a: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    return out_dtype or (torch.bfloat16 if a.dtype in FP8 else a.dtype)


def _check_grouped(args: Arguments, a: Tensor, b: Tensor, offsets: Tensor, **given: Any) -> None:
    args.tensor("a", a, "M K", (*ACTIVATIONS, *FP8), dtype_as="dtype")
    args.tensor("b", b, "G N K", FP8 if a.dtype in FP8 else a.dtype, dtype_as="b_dtype")
    if isinstance(offsets, Tensor) and offsets.shape == b.shape[:1]:
        args.fail("offsets", "G + 1 entries, as in the base_offsets of grouped_splits", f"G={b.shape[0]}")
    args.tensor("offsets", offsets, (b.shape[0] + 1,), (torch.int64, torch.int32))
    for name in ("a_scale", "b_scale"):
        if (given[name] is None) == (a.dtype in FP8):
            args.fail(name, "a tensor with fp8 operands, and None with others", type(given[name]).__name__)
    if a.dtype in FP8:
        check_scales(args, given["a_scale"], given["b_scale"], "G")
    out_dtype = given["out_dtype"]
    args.dtype("out_dtype", result_dtype(a, None) if out_dtype is None else out_dtype, ACTIVATIONS)
    args.flag("power_of_two", given["power_of_two"])


def _check_grouped_values(args: Arguments, a: Tensor, offsets: Tensor, **given: Any) -> None:
    is_falling = pad(offsets.clamp(0, len(a)).diff() < 0, (1, 0))
    refuse_any(args, "offsets", offsets, is_falling, "entries that never decrease")
    check_promise(args, **given)


def _outputs_grouped(a: Tensor, b: Tensor, offsets: Tensor, *, out_dtype: torch.dtype | None, **_: Any) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=result_dtype(a, out_dtype))


def _inputs_grouped(
    make: Inputs,
    M: int = 6,
    G: int = 32,
    N: int = 4096,
    K: int = 2048,
    dtype: str = "bfloat16",
    b_dtype: str | None = None,
    out_dtype: str | None = None,
    power_of_two: bool = False,
    ragged: bool = False,
) -> Built:
    a, b = make.normal(M, K, dtype=dtype), make.normal(G, N, K, dtype=b_dtype or dtype)
    offsets = make.empty(G + 1, dtype=torch.int64)
    if make.has_values:
        groups = make.integers(M, high=max(G - 1, 0), dtype=torch.int64).sort().values
        if ragged and M > 2 and G:  # Rows of no group at both ends, and an empty group; all of them NaN.
            nan = torch.tensor(math.nan, device=make.device)
            groups[groups == 1] = 0
            groups[0], groups[-1] = -1, G
            a[0], a[-1], b[1:2] = nan.to(a.dtype), nan.to(a.dtype), nan.to(b.dtype)
        offsets = torch.searchsorted(groups, torch.arange(G + 1, device=make.device))
    options: dict[str, Any] = {"out_dtype": out_dtype and dtype_named(out_dtype), "power_of_two": power_of_two}
    if a.dtype in FP8:
        options["a_scale"] = make_scales(make, power_of_two, M, blocks(K))
        options["b_scale"] = make_scales(make, power_of_two, G, blocks(N), blocks(K))
    return a, b, offsets, options


def _tolerance(call: Call) -> float:
    if call.case["out_dtype"] != "float32":
        return 5e-3
    return 2e-5 if call.case["dtype"] == "float32" else 1e-3


def _select(call: Call, rows: Tensor) -> dict[str, Any]:
    return {"offsets": torch.searchsorted(rows, call.values["offsets"].long())}


def _traffic(call: Call) -> int:
    a, b, offsets = (call.values[name] for name in ("a", "b", "offsets"))
    return a.nbytes + call.pass_to(_outputs_grouped).nbytes + int((offsets.diff() > 0).sum()) * b[:1].nbytes


def _row_by_row(*, power_of_two: bool, **values: Any) -> Tensor:
    return _grouped(each_row_times, **values)


_SMALL: Case = {"M": 9, "G": 4, "N": 128, "K": 256, "ragged": True}
_FP8: Case = {"dtype": "float8_e4m3fn"}


grouped_gemm = define_op(
    inputs=_inputs_grouped,
    tolerance=_tolerance,
    check=_check_grouped,
    check_values=_check_grouped_values,
    outputs=_outputs_grouped,
    samples=[
        _SMALL,
        _SMALL | _FP8,
        _SMALL | FNUZ,
        _SMALL | _FP8 | {"power_of_two": True},
        _SMALL | {"dtype": "float16"},
        _SMALL | {"dtype": "float32"},
        {"M": 3000, "G": 20, "N": 1024, "K": 2048, "ragged": True, **_FP8},
        {"M": 3000, "G": 20, "N": 1024, "K": 2048, "ragged": True},
    ],
    edge_cases=[
        {"M": 0, "G": 2, "N": 64, "K": 64},
        {"M": 3, "G": 0, "N": 64, "K": 64},
        {"M": 3, "G": 2, "N": 0, "K": 64},
        {"M": 3, "G": 2, "N": 8, "K": 0},
        {"M": 7, "G": 300, "N": 5, "K": 9, "out_dtype": "float32"},
        {"M": 150, "G": 3, "N": 133, "K": 200, "ragged": True, **_FP8},
        {"M": 40, "G": 40, "N": 1024, "K": 4096, "ragged": True, **_FP8},
    ],
    batch_dims=("M",),
    per_row=lambda a, b, offsets, a_scale, **_: ("a",) if a_scale is None else ("a", "a_scale"),
    select=_select,
    batch_invariant=_row_by_row,
    reference_competes=False,
    traffic=_traffic,
    benchmarks=[
        {"M": rows, "G": count, "dtype": dtype}
        for dtype in ("float8_e4m3fn", "bfloat16")
        for rows, count in ((6, 256), (192, 256), (24576, 256), (24576, 32))
    ],
    as_stored=("b",),
)(grouped_gemm_reference)
