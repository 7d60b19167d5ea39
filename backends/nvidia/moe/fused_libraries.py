"""`fused_moe` on Humming, DeepGEMM and FlashInfer. Each takes MXFP4 only as `hal.pack` lays it out."""

import functools
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import require
from backends.common.in_house import INVARIANT_PENALTY, declare_launcher
from backends.nvidia import BLACKWELL, HOPPER, HOPPER_ON, backend
from backends.nvidia.moe import layouts
from backends.nvidia.runtime import CUDA_PRIORITY, PDL_HOOKS, ahead_of_triton_if, flashinfer_pdl
from backends.nvidia.runtime.deep_gemm import RUNTIME
from ops.moe.weights import MXFP4, depth_of

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu

# From benchmarks/engines.py.
_PAIRS_AN_EXPERT_FOR_HUMMING_W4A8 = 32
_PAIRS_AN_EXPERT_THAT_REPAY_PADDING = 32


def _takes(
    dtypes: Collection[torch.dtype],
    scale_dtype: torch.dtype,
    rounds: bool,
    platform: hal.Platform,
    x: Tensor,
    w13: Any,
    w2: Any,
    weights: Tensor,
    ids: Tensor,
    **options: Any,
) -> str | None:
    kind = "MXFP4" if dtypes is MXFP4 else "e4m3fn"
    return require(
        (
            w13.dtype in dtypes and options["w13_scale"].dtype == scale_dtype,
            f"{kind} weights with {scale_dtype} scales",
        ),
        (options["fp8_activations"] or not rounds, "fp8_activations=True"),
        (x.dtype == torch.bfloat16, "bf16"),
        (x.shape[1] % 128 == depth_of(w2) % 128 == 0, "H and I to be multiples of 128"),
        (0 < len(w13) <= 4096 and ids.shape[1], "1 to 4096 experts, and a k of 1 or more"),
        (ids.numel() * max(w13.shape[1], x.shape[1]) < 2**34, "fewer than 2^34 values out of each GEMM"),
    )


def _declare(name: str, launcher: str, needs: dict[str, str], **traits: Any) -> None:
    path, needs = f"{__package__}.{launcher}", {"triton": "triton", **needs}
    declare_launcher(backend, "fused_moe", name, path, needs=needs, writes_out=True, on_demand=True, **traits)


def _declare_humming(kind: str, formats: layouts.Formats, invariant: bool) -> None:
    def priority(platform: hal.Platform, x: Tensor, w13: Any, w2: Any, _: Tensor, ids: Tensor, **__: Any) -> int:
        """Just ahead of ours or far behind, so that `hal.pack` gives up no row count for another."""
        leads = kind == "w4a8" and ids.numel() >= _PAIRS_AN_EXPERT_FOR_HUMMING_W4A8 * len(w13)
        return (CUDA_PRIORITY + 1 if leads else 30) - INVARIANT_PENALTY * invariant

    _declare(
        f"humming_{kind}" + "_invariant" * invariant,
        f"humming:{kind}",
        {
            "gemm": "humming.ops:humming_gemm",
            "layer_config": "humming.config:LayerConfig",
            "tuning": "humming.tune:get_heuristics_config",
            **PDL_HOOKS,
        },
        accepts=functools.partial(_takes, MXFP4, _E8M0, kind == "w4a8"),
        formats=formats,
        archs=HOPPER,
        priority=priority,
        invariant=invariant,
        determinism="batch" if invariant else "none",  # Its stream-K adds by atomics.
    )


for _invariant in (False, True):
    _declare_humming("w4a8", layouts.HUMMING_W4A8, _invariant)
    _declare_humming("w4a16", layouts.HUMMING_W4A16, _invariant)


def _declare_deep_gemm(
    name: str, symbol: str, dtypes: Collection[torch.dtype], scale_dtype: torch.dtype, **traits: Any
) -> None:
    def priority(platform: hal.Platform, x: Tensor, w13: Any, w2: Any, _: Tensor, ids: Tensor, **__: Any) -> int:
        repays = ids.numel() >= _PAIRS_AN_EXPERT_THAT_REPAY_PADDING * len(w13)
        return ahead_of_triton_if(repays or platform.arch not in HOPPER, 100)

    needs = {"gemm": f"deep_gemm:{symbol}", "alignment": "deep_gemm:get_mk_alignment_for_contiguous_layout", **RUNTIME}
    accepts = functools.partial(_takes, dtypes, scale_dtype, True)
    _declare(name, "deep_gemm_experts:launcher", needs, accepts=accepts, priority=priority, determinism="run", **traits)


_FP8, _ON_BLACKWELL = "m_grouped_fp8_gemm_nt_contiguous", HOPPER_ON - HOPPER
_declare_deep_gemm("deep_gemm_fp8", _FP8, (_E4M3,), torch.float32, archs=HOPPER)
_declare_deep_gemm(
    "deep_gemm_fp8_packed",
    _FP8,
    (_E4M3,),
    _E8M0,
    archs=_ON_BLACKWELL,
    formats=layouts.DEEP_GEMM_W8A8,
)
_declare_deep_gemm(
    "deep_gemm_w4a8",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    MXFP4,
    _E8M0,
    archs=_ON_BLACKWELL,
    formats=layouts.DEEP_GEMM_W4A8,
)


def _once_each(weights: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """FlashInfer serves an expert once a row, and skips only the ids of another rank, such as `experts`."""
    is_same = (ids[:, :, None] == ids[:, None]) & ((ids >= 0) & (ids < experts))[:, None]
    is_first = is_same.any(2) & ~is_same.tril(-1).any(2)
    return ids.where(is_first, experts).int(), weights[:, None].where(is_same, 0).sum(2)


def _on_flashinfer(lib: SimpleNamespace, rows: Tensor, *operands: Any, out: Tensor, **options: Any) -> None:
    w13, w2, scales, weights, ids, limit, addend = operands
    lib.experts(
        rows,
        *_once_each(weights, ids, len(w13)),
        w13,
        w2,
        out.dtype,
        scales,
        swiglu_limit=None if limit is None else weights.new_full((len(w13),), limit),
        ep_size=2,
        output=out,
        enable_pdl=flashinfer_pdl(lib),
        **options,
    )
    if addend is not None:
        out.add_(addend)


_declare_flashinfer = functools.partial(backend.kernel, "fused_moe", writes_out=True, on_demand=True)
_CUTLASS = {"experts": "flashinfer.fused_moe:cutlass_fused_moe"}


@_declare_flashinfer(
    "flashinfer_w4a16",
    needs=_CUTLASS,
    accepts=functools.partial(_takes, MXFP4, _E8M0, False),
    formats=layouts.FLASHINFER_W4A16,
    archs=HOPPER,
    priority=40,  # Untuned, it is far behind the portable kernel, and it compiles for many minutes.
)
def flashinfer_w4a16(lib: SimpleNamespace, x: Tensor, w13: Any, w2: Any, *routes: Tensor, **given: Any) -> None:
    scales = [given[name].data.view(torch.int32) for name in ("w13_scale", "w2_scale")]
    operands = w13.data, w2.data, scales, *routes, given["limit"], given["addend"]
    _on_flashinfer(lib, x, *operands, out=given["out"], use_w4_group_scaling=True)


@_declare_flashinfer(
    "flashinfer_w4a8",
    needs=_CUTLASS | {"quantise": "flashinfer:mxfp8_quantize"},
    accepts=functools.partial(_takes, MXFP4, _E8M0, True),
    formats=layouts.FLASHINFER_W4A8,
    archs=BLACKWELL,
    priority=90,
)
def flashinfer_w4a8(lib: SimpleNamespace, x: Tensor, w13: Any, w2: Tensor, *routes: Tensor, **given: Any) -> None:
    (rows, row_scales), ones = lib.quantise(x, True), routes[0].new_ones(len(w2))
    scales = [part for name in ("w13_scale", "w2_scale") for part in (given[name].data.view(torch.int32), ones)]
    operands = w13.data.view(torch.int64), w2.view(torch.int64), scales, *routes, given["limit"], given["addend"]
    _on_flashinfer(lib, rows, *operands, out=given["out"], input_sf=row_scales, use_mxfp8_act_scaling=True)
