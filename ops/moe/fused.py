"""The routed experts, from a token's ids to the weighted sum of their results."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hal import SmallWeight, Weight
from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs, dtype_named
from ops._common import ACTIVATIONS, FP8, define_op, is_readable, narrowed, widened
from ops.activation import check_limit, swiglu_reference
from ops.moe.weights import MXFP4, check_expert_scales, check_experts, expert_weight, make_experts, spoil_expert


def fused_moe_reference(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    weights: Tensor,
    ids: Tensor,
    *,
    w13_scale: SmallWeight | None = None,
    w2_scale: SmallWeight | None = None,
    limit: float | None = None,
    fp8_activations: bool = False,
    addend: Tensor | None = None,
) -> Tensor:
    """`addend` plus the sum over a row's experts of weight * w2 @ swiglu(w13 @ x). Other ids than theirs add nothing.

    `fp8_activations` lets a kernel round each GEMM's input to fp8.
    """
    rows = widened(x)
    total = torch.zeros_like(rows) if addend is None else widened(addend).clone()
    for expert, chosen, is_own in _uses(ids, len(w13), may_wait=x.dtype == torch.float64):
        is_used = is_own.any(1, keepdim=True)
        gate_up = rows[chosen].where(is_used, 0) @ expert_weight(w13, w13_scale, expert, rows.dtype).T
        result = swiglu_reference(gate_up, limit=limit) @ expert_weight(w2, w2_scale, expert, rows.dtype).T
        total[chosen] += (result * weights[chosen].where(is_own, 0).sum(1, keepdim=True)).where(is_used, 0)
    return narrowed(total, x.dtype)


def _uses(ids: Tensor, experts: int, may_wait: bool) -> Iterator[tuple[int | Tensor, Tensor | slice, Tensor]]:
    """An expert, some rows, and which of their ids it serves. Without reading the ids, the fewer of two loops."""
    if is_readable(ids) or may_wait:
        for expert in ids[(ids >= 0) & (ids < experts)].unique().tolist():
            chosen = (ids == expert).any(1).nonzero()[:, 0]
            yield expert, chosen, ids[chosen] == expert
    elif ids.numel() < experts:
        places = torch.arange(ids.shape[1], device=ids.device)
        for row in range(len(ids)):
            for place in range(ids.shape[1]):
                nearest = ids[row, place : place + 1].clamp(0, experts - 1)
                yield nearest, slice(row, row + 1), (ids[row : row + 1] == nearest) & (places == place)
    else:
        yield from ((expert, slice(None), ids == expert) for expert in range(experts))


def _check(args: Arguments, x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, **given: Any) -> None:
    args.tensor("x", x, "M H", ACTIVATIONS, dtype_as="dtype")
    args.positive("x", "H")
    hidden = x.shape[1]
    check_experts(args, "w13", w13, ("E", ..., hidden), (x.dtype, *FP8, *MXFP4), "H", dtype_as="w_dtype")
    if w13.shape[1] % 2 or w13.shape[1] == 0:
        args.fail("w13", "shape [E, 2I, H]: the gate's I rows, then as many more", f"shape {list(w13.shape)}")
    width = args.case["I"] = w13.shape[1] // 2
    check_experts(args, "w2", w2, ("E", "H", width), w13.dtype, "I")
    args.tensor("weights", weights, "M k", torch.float32)
    args.tensor("ids", ids, "M k", (torch.int32, torch.int64), dtype_as="id_dtype")
    check_expert_scales(args, "w13_scale", given["w13_scale"], w13)
    check_expert_scales(args, "w2_scale", given["w2_scale"], w2)
    if given["w13_scale"] is not None:
        args.tensor("w13_scale", given["w13_scale"], None, None, dtype_as="scale_dtype")
        args.tensor("w2_scale", given["w2_scale"], None, given["w13_scale"].dtype)
    check_limit(args, given["limit"])
    args.flag("fp8_activations", given["fp8_activations"])
    args.case["has_addend"] = given["addend"] is not None
    if given["addend"] is not None:
        args.tensor("addend", given["addend"], "M H", x.dtype)


def _outputs(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape)


def _inputs(
    make: Inputs,
    M: int = 1,
    E: int = 32,
    H: int = 4096,
    I: int = 2048,  # noqa: E741
    k: int = 6,
    dtype: str = "bfloat16",
    w_dtype: str | None = None,
    scale_dtype: str | None = None,
    id_dtype: str = "int32",
    has_addend: bool = False,
    share: float = 1.0,
    ragged: bool = False,
) -> Built:
    """A `w_dtype` of uint8 or int8 means MXFP4. `share` is the part of the model's experts that are here."""
    w13, w13_scale = make_experts(make, E, 2 * I, H, w_dtype or dtype, scale_dtype, gain=1.5)
    w2, w2_scale = make_experts(make, E, H, I, w_dtype or dtype, scale_dtype, gain=1.0)
    weights = make.uniform(M, k, low=0.1, high=0.5)
    ids = make.uniform(M, max(round(E / share), k)).topk(k).indices.to(dtype_named(id_dtype))
    if ragged and make.has_values and M > 2 and k > 1 and E > 2:
        # An expert that nobody takes, one that a row takes twice, and ids of no expert; NaN wherever it must not count.
        ids[ids == 1] = 0
        ids[0, 1], ids[1, 0], ids[2, :2] = ids[0, 0], -1, ids.new_tensor([E, torch.iinfo(ids.dtype).min])
        weights[(ids < 0) | (ids >= E)] = math.nan
        spoil_expert(w13, w13_scale, 1)
    addend = make.normal(M, H, dtype=dtype, std=0.5) if has_addend else None
    x = make.normal(M, H, dtype=dtype)
    return x, w13, w2, weights, ids, {"w13_scale": w13_scale, "w2_scale": w2_scale, "addend": addend}


def _tolerance(call: Call) -> float:
    return 6e-2 if call.case["fp8_activations"] else 2e-5 if call.case["dtype"] == "float32" else 1e-2


def _traffic(call: Call) -> int:
    """Only the experts that some row takes are read."""
    ids, tensors = call.values["ids"], call.tensors
    used = len(ids[(ids >= 0) & (ids < call.case["E"])].unique())
    stored = (
        tensor.nbytes * used // max(len(tensor), 1) if name in call.op.weights else tensor.nbytes
        for name, tensor in tensors.items()
    )
    return sum(stored) + tensors["x"].nbytes


_SMALL: Case = {"M": 3, "E": 3, "H": 128, "I": 128, "k": 2, "ragged": True}
_MXFP4: Case = {"w_dtype": "uint8", "limit": 10.0}
_FP8: Case = {"w_dtype": "float8_e4m3fn", "limit": 10.0}
_ROUNDED: Case = {"fp8_activations": True}
_WIDE: Case = {"E": 24, "H": 2048, "I": 1024, "has_addend": True, "ragged": True}


fused_moe = define_op(
    inputs=_inputs,
    tolerance=_tolerance,
    check=_check,
    outputs=_outputs,
    samples=[
        _SMALL | {"H": 64, "I": 32, "has_addend": True, "limit": 1.0},
        _SMALL | _MXFP4,
        _SMALL | _MXFP4 | _ROUNDED | {"w_dtype": "int8"},
        _SMALL | _FP8 | _ROUNDED,
        *(_WIDE | _MXFP4 | _ROUNDED | {"M": rows} for rows in (1, 32, 700)),
        _WIDE | _MXFP4 | {"M": 700},
        *(_WIDE | _FP8 | _ROUNDED | {"M": rows, "E": 12} for rows in (1, 700)),
    ],
    edge_cases=[
        _SMALL | {"M": 0},
        _SMALL | {"E": 0, "has_addend": True},
        _SMALL | {"k": 0},
        {"M": 4, "E": 3, "H": 5, "I": 3, "k": 3, "dtype": "float32", "id_dtype": "int64", "ragged": True},
        _SMALL | _FP8 | {"H": 136, "I": 72, "w_dtype": "float8_e4m3fnuz", "scale_dtype": "float8_e8m0fnu"},
        _SMALL | _MXFP4 | {"H": 96, "I": 32, "dtype": "float16", "scale_dtype": "float32"},
        {"M": 2100, "E": 300, "H": 512, "I": 256, "k": 8, "ragged": True, "id_dtype": "int64", **_MXFP4},
        _WIDE | _FP8 | _ROUNDED | {"M": 4000, "E": 12, "dtype": "float16", "id_dtype": "int64"},
        _WIDE | _MXFP4 | {"M": 64},
        {"M": 40, "E": 64, "H": 1024, "I": 512, "share": 0.25, **_MXFP4, **_ROUNDED},
    ],
    batch_dims=("M",),
    per_row=("x", "weights", "ids", "addend"),
    reference_competes=False,
    traffic=_traffic,
    benchmarks=[
        *({"M": rows, "E": 256, **_MXFP4, **more} for more in (_ROUNDED, {}) for rows in (1, 8, 32, 256, 4096)),
        *({"M": rows, "E": 256, **_FP8, **_ROUNDED} for rows in (1, 32, 4096)),
    ],
    as_stored=("w13", "w2", "w13_scale", "w2_scale"),
)(fused_moe_reference)
