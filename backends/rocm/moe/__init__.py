"""The router, the experts' GEMM, and the whole layer of experts."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import require, within_int32
from backends.common.launch import Run, Target
from backends.rocm import BELOW_OURS, _formats, _tables, declare
from ops.gemm.scales import E8M0
from ops.moe import result_dtype
from ops.moe.weights import MXFP4


def _grouped_takes(
    platform: hal.Platform, a: Tensor, b: Tensor, offsets: Tensor, *, out_dtype: torch.dtype | None, **_: Any
) -> str | None:
    return require(
        (a.element_size() == result_dtype(a, out_dtype).itemsize == 2, "operands and a result in bf16 or fp16"),
        (len(b) and min(b.shape[1:]) > 1, "a group, and N and K of at least 2, or it cannot tell b's layout"),
        within_int32(a, b),
        (len(a) * b.shape[1] < 2**31, "a result of fewer than 2^31 elements"),
    )


@declare(
    "grouped_gemm",
    "aiter",
    needs={
        "gemm": "aiter.ops.triton.gmm:gmm",
        # Earlier releases wait for the GPU on every call, to count their tiles.
        "does_not_wait": "backends.rocm._builds:gmm_of_aiter_0_1_16",
    },
    accepts=_grouped_takes,
    priority=BELOW_OURS,  # It is a Triton kernel like ours, and takes ten more launches here.
)
def grouped_gemm(
    lib: SimpleNamespace, a: Tensor, b: Tensor, offsets: Tensor, *, out_dtype: torch.dtype | None, **_: Any
) -> Tensor:
    # Its first group starts at row 0, so that one gets the rows of no group before it too.
    bounds = offsets.clamp(0, len(a)).cummax(0).values.int()
    sizes = bounds[1:].diff(prepend=bounds.new_zeros(1))
    out = lib.gemm(a, b.mT, sizes, preferred_element_type=result_dtype(a, out_dtype))
    rows = torch.arange(len(a), device=a.device)[:, None]
    return out.masked_fill_((rows < bounds[0]) | (rows >= bounds[-1]), 0)


def _route_takes(platform: hal.Platform, logits: Tensor, *, k: int, bias: Tensor | None, **options: Any) -> str | None:
    bias_dtypes = (torch.float32,) if logits.dtype == torch.float16 else (torch.float32, torch.bfloat16)
    return require(
        (options["table"] is None and options["groups"] == options["top_groups"], "no table, and no choice of groups"),
        (logits.shape[1] in (64, 128, 256, 384) and k <= 64, "64, 128, 256 or 384 experts, and k of at most 64"),
        (bias is None or bias.dtype in bias_dtypes, "a bias in fp32, or in bf16 unless the logits are fp16"),
        within_int32(logits),
    )


# Lossy: the lowest lane wins a tie, not the lowest id, and its softplus loses all precision towards a logit of -17.
@declare("moe_route", "aiter", needs={"route": "aiter:topk_gating"}, accepts=_route_takes, lossy=True, writes_out=True)
def route(
    lib: SimpleNamespace, logits: Tensor, *, bias: Tensor | None, out: tuple[Tensor, Tensor], **options: Any
) -> None:
    lib.route(*out, logits, bias, options["normalize"], float(options["scale"]), options["scoring"].replace("_", ""))


_LAYER = {
    "layer": "aiter.fused_moe:fused_moe",
    "quant_type": "aiter:QuantType",
    "triton": "triton",
    "routes": f"{__name__}.routes:launcher",
}
_FP4 = torch.float4_e2m1fn_x2


def _layer_takes(
    platform: hal.Platform, x: Tensor, w13: hal.PackedWeight, ids: Tensor, stored_as: torch.dtype, fp8_activations: bool
) -> str | None:
    """Its default kernels for other shapes are reported to raise or to fault the GPU."""
    experts, hidden, width = len(w13), x.shape[1], w13.shape[1] // 2
    block, quant_type = (256, "per_1x32") if stored_as == _FP4 else (128, "per_1x128")
    types = x.dtype, platform.fp8_dtype, stored_as, f"QuantType.{quant_type}", "ActivationType.Silu", 1, 0
    tuned = _tables.EXPERTS.row_counts(platform, hidden, width, experts, ids.shape[1], *types)
    buckets = {str(2**n) for n in range((len(x) - 1).bit_length() + 1)}  # Its builds round M in different ways.
    return require(
        (fp8_activations, "fp8_activations=True"),
        (x.dtype == torch.bfloat16, "a bf16 x"),
        (hidden % block == width % block == 0, f"H and I to be multiples of {block}"),
        (buckets <= tuned, "sizes that AITER's tables have tuned for this GPU, at each power of two up to M"),
    )


def _marked(weight: hal.PackedWeight, dtype: torch.dtype) -> Tensor:
    view = weight.data.view(dtype)
    view.is_shuffled = True  # type: ignore[attr-defined]  # Otherwise it is read as plain.
    return view


def _layer(lib: SimpleNamespace, experts: int, ids: Tensor, stored_as: torch.dtype, **recipe: Any) -> Run:
    routes = lib.routes(Target(lib), ids, experts)

    def run(
        x: Tensor, w13: Any, w2: Any, weights: Tensor, ids: Tensor, scale13: Any, scale2: Any, addend: Any
    ) -> Tensor:
        first, second = (scale.data.flatten(0, 1) if stored_as == _FP4 else scale.data for scale in (scale13, scale2))
        shuffled = _marked(w13, stored_as), _marked(w2, stored_as)
        out = lib.layer(x, *shuffled, *routes(weights, ids), w1_scale=first, w2_scale=second, **recipe)
        return out if addend is None else out.add_(addend)

    return run


def _mxfp4_takes(
    platform: hal.Platform, x: Tensor, w13: Any, w2: Any, weights: Tensor, ids: Tensor, **options: Any
) -> str | None:
    reason = require((w13.dtype in MXFP4 and options["w13_scale"].dtype == E8M0, "MXFP4 weights with e8m0 scales"))
    return reason or _layer_takes(platform, x, w13, ids, _FP4, options["fp8_activations"])


@declare(
    "fused_moe",
    "aiter_mxfp4",
    # Earlier builds choose the activations' type by an environment variable, and have no kernel for its default.
    needs={**_LAYER, "takes_fp8": "backends.rocm._builds:experts_with_a_choice_of_activations"},
    accepts=_mxfp4_takes,
    archs={"gfx950"},
    formats={
        "w13": _formats.SHUFFLED_GATE_UP,
        "w2": _formats.SHUFFLED,
        "w13_scale": _formats.SHUFFLED_GATE_UP_SCALES,
        "w2_scale": _formats.SHUFFLED_SCALES,
    },
    planned=True,
)
def mxfp4_layer(
    lib: SimpleNamespace, x: Tensor, w13: Any, w2: Any, weights: Tensor, ids: Tensor, **options: Any
) -> Run:
    recipe = {"quant_type": lib.quant_type.per_1x32, "gate_mode": "interleave", "quant_dtype_a": lib.platform.fp8_dtype}
    return _layer(lib, len(w13), ids, _FP4, swiglu_limit=float(options["limit"] or 0), **recipe)


def _fp8_takes(
    w_dtype: torch.dtype,
    platform: hal.Platform,
    x: Tensor,
    w13: Any,
    w2: Any,
    weights: Tensor,
    ids: Tensor,
    **options: Any,
) -> str | None:
    return require(
        (w13.dtype == w_dtype, f"weights in {w_dtype}"),
        (options["limit"] is None, "no limit, which not all of its fp8 kernels apply"),
    ) or _layer_takes(platform, x, w13, ids, platform.fp8_dtype, options["fp8_activations"])


@_formats.declare_shuffled(
    "fused_moe", ["w13", "w2"], ["w13_scale", "w2_scale"], _fp8_takes, needs=_LAYER, planned=True
)
def fp8_layer(lib: SimpleNamespace, x: Tensor, w13: Any, w2: Any, weights: Tensor, ids: Tensor, **_: Any) -> Run:
    return _layer(lib, len(w13), ids, lib.platform.fp8_dtype, quant_type=lib.quant_type.per_1x128)
