"""The grouped GEMM: the experts' product, on rows that are sorted by expert."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hal import SmallWeight, Weight
from hal.op.arguments import Arguments, Case, dtype_name
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs, dtype_named
from ops._common import ACTIVATIONS, FP8, define_op, is_readable, narrowed, refuse_any
from ops.gemm import E8M0, FNUZ, SCALES, blocks, check_promise, each_row_times, has_e8m0, make_scales, scaled_rows
from ops.moe.weights import MX_BLOCK, MXFP4, check_expert_scales, check_experts, expert_weight, spoil_expert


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
        return times(chosen, expert_weight(b, b_scale, group, rows.dtype))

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
    like_a = FP8 if a.dtype in FP8 else (a.dtype,)
    check_experts(args, "b", b, ("G", "N", a.shape[1]), (*like_a, *MXFP4), "K", dtype_as="b_dtype")
    if isinstance(offsets, Tensor) and offsets.shape == b.shape[:1]:
        args.fail("offsets", "G + 1 entries, as in the base_offsets of grouped_splits", f"G={b.shape[0]}")
    args.tensor("offsets", offsets, (b.shape[0] + 1,), (torch.int64, torch.int32))
    if (given["a_scale"] is None) == (a.dtype in FP8):
        args.fail("a_scale", "a tensor with an fp8 a, and None with others", type(given["a_scale"]).__name__)
    if a.dtype in FP8:
        args.tensor("a_scale", given["a_scale"], ("M", blocks(a.shape[1])), SCALES)
    check_expert_scales(args, "b_scale", given["b_scale"], b)
    for name in ("a_scale", "b_scale"):  # Plans from before e8m0 name no scale's dtype.
        if given[name] is not None and (given[name].dtype == E8M0 or (name == "b_scale" and b.dtype in MXFP4)):
            args.case[f"{name}_dtype"] = dtype_name(given[name].dtype)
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
    a_scale_dtype: str = "float32",
    b_scale_dtype: str | None = None,
) -> Built:
    """A `b_dtype` of uint8 or int8 means MXFP4, whose scales are e8m0 by default."""
    a, stored = make.normal(M, K, dtype=dtype), dtype_named(b_dtype or dtype)
    options: dict[str, Any] = {"out_dtype": out_dtype and dtype_named(out_dtype), "power_of_two": power_of_two}
    if a.dtype in FP8:
        options["a_scale"] = make_scales(make, power_of_two, M, blocks(K), dtype=a_scale_dtype)
    if stored in MXFP4:
        b = make.integers(G, N, K // 2, high=255, dtype=torch.uint8).view(stored)
        options["b_scale"] = make_scales(make, power_of_two, G, N, K // MX_BLOCK, dtype=b_scale_dtype or str(E8M0))
    else:
        b = make.normal(G, N, K, dtype=stored)
    if stored in FP8:
        options["b_scale"] = make_scales(make, power_of_two, G, blocks(N), blocks(K), dtype=b_scale_dtype or "float32")
    offsets = make.empty(G + 1, dtype=torch.int64)
    if make.has_values:
        groups = make.integers(M, high=max(G - 1, 0), dtype=torch.int64).sort().values
        if ragged and M > 2 and G:  # Rows of no group at both ends, and an empty group; all of them NaN.
            groups[groups == 1] = 0
            groups[0], groups[-1] = -1, G
            a[0] = a[-1] = torch.tensor(math.nan, device=make.device).to(a.dtype)
            spoil_expert(b, None if power_of_two else options.get("b_scale"), 1)
        offsets = torch.searchsorted(groups, torch.arange(G + 1, device=make.device))
    return a, b, offsets, options


def _tolerance(call: Call) -> float:
    if call.case["out_dtype"] != "float32":
        return 5e-3
    return 2e-5 if call.case["dtype"] == "float32" else 1e-3


def _select(call: Call, rows: Tensor) -> dict[str, Any]:
    return {"offsets": torch.searchsorted(rows, call.values["offsets"].long())}


def _traffic(call: Call) -> int:
    a, b, offsets = (call.values[name] for name in ("a", "b", "offsets"))
    each = b[:1].nbytes + (call.tensors["b_scale"][:1].nbytes if b.dtype in MXFP4 else 0)
    return a.nbytes + call.pass_to(_outputs_grouped).nbytes + int((offsets.diff() > 0).sum()) * each


def _row_by_row(*, power_of_two: bool, **values: Any) -> Tensor:
    return _grouped(each_row_times, **values)


_SMALL: Case = {"M": 9, "G": 4, "N": 128, "K": 256, "ragged": True}
_FP8: Case = {"dtype": "float8_e4m3fn"}
_E8M0: Case = {"a_scale_dtype": "float8_e8m0fnu", "b_scale_dtype": "float8_e8m0fnu"}
_MXFP4: Case = {"b_dtype": "uint8"}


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
        _SMALL | _MXFP4 | {"N": 64},
        {"M": 3000, "G": 20, "N": 1024, "K": 2048, "ragged": True, **_FP8},
        {"M": 3000, "G": 20, "N": 1024, "K": 2048, "ragged": True},
        {"M": 3000, "G": 20, "N": 1024, "K": 2048, "ragged": True, **_MXFP4},
    ],
    edge_cases=[
        {"M": 0, "G": 2, "N": 64, "K": 64},
        {"M": 3, "G": 0, "N": 64, "K": 64},
        {"M": 3, "G": 2, "N": 0, "K": 64},
        {"M": 3, "G": 2, "N": 8, "K": 0},
        {"M": 7, "G": 300, "N": 5, "K": 9, "out_dtype": "float32"},
        {"M": 150, "G": 3, "N": 133, "K": 200, "ragged": True, **_FP8},
        {"M": 40, "G": 40, "N": 1024, "K": 4096, "ragged": True, **_FP8},
        {"M": 3, "G": 2, "N": 130, "K": 160, **_FP8, **_E8M0},
        {"M": 3, "G": 2, "N": 40, "K": 160, "b_dtype": "int8", **_FP8},
        {"M": 3, "G": 2, "N": 7, "K": 160, "b_scale_dtype": "float32", "out_dtype": "float32", **_MXFP4, **_FP8},
        {"M": 3, "G": 2, "N": 8, "K": 0, **_MXFP4},
    ],
    batch_dims=("M",),
    per_row=lambda a, b, offsets, a_scale, **_: ("a",) if a_scale is None else ("a", "a_scale"),
    select=_select,
    batch_invariant=_row_by_row,
    reference_competes=False,
    traffic=_traffic,
    benchmarks=[
        {"M": rows, "G": count, **dtypes}
        for dtypes in (_FP8, {"dtype": "bfloat16"}, _MXFP4)
        for rows, count in ((6, 256), (192, 256), (24576, 256), (24576, 32))
    ],
    as_stored=("b", "b_scale"),
    features={"e8m0": has_e8m0, "mxfp4": lambda call: call.values["b"].dtype in MXFP4},
)(grouped_gemm_reference)
