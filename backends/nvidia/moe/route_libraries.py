"""The router on SGLang and FlashInfer."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import require, within_int32
from backends.nvidia.runtime.engines import declare_behind, in_sglang

_declare = functools.partial(declare_behind, "moe_route")
_GATE = {"gate": in_sglang("moe.moe_fused_gate:moe_fused_gate")}


def _gate_takes(
    is_grouped: bool, platform: hal.Platform, logits: Tensor, *, scoring: str, bias: Tensor | None, **options: Any
) -> str | None:
    groups = options["groups"]
    return require(
        (options["table"] is None, "table=None"),
        # It adds a softmax's bias to the logits, and ranks groups by them.
        ((bias is None) == (scoring == "softmax"), "a bias, or softmax and none"),
        ((groups > 1) == is_grouped, "groups" if is_grouped else "groups=1"),
        (groups == 1 or (scoring != "softmax" and logits.shape[1] > groups), "groups of two or more, and no softmax"),
        within_int32(logits),
    )


def sglang_gate(lib: SimpleNamespace, logits: Tensor, *, k: int, scoring: str, **options: Any) -> Any:
    return lib.gate(
        logits,
        options["bias"],
        k,
        scoring.replace("_", ""),
        renormalize=options["normalize"],
        routed_scaling_factor=options["scale"],
        apply_routed_scaling_factor_on_output=True,
        num_expert_group=options["groups"],
        topk_group=options["top_groups"],
    )


_declare("sglang", _GATE, accepts=functools.partial(_gate_takes, False))(sglang_gate)
# Before 1.0, which has this module, a group whose two best experts tie was ranked by its first and third.
_SINCE_1_0 = {"warp_router": in_sglang("moe.moe_route_warp")}
_declare("sglang_grouped", _GATE | _SINCE_1_0, accepts=functools.partial(_gate_takes, True))(sglang_gate)


def _table_takes(platform: hal.Platform, logits: Tensor, *, k: int, table: Tensor | None, **options: Any) -> str | None:
    return require(
        (table is not None and table.dtype == torch.int32, "a table of int32"),
        (options["scoring"] == "sqrt_softplus" and options["normalize"], "sqrt_softplus, normalized"),
        (logits.dtype == torch.float32 and k <= 32, "fp32 logits, and k of at most 32"),
        within_int32(logits),
    )


def by_table(lib: SimpleNamespace, logits: Tensor, *, tokens: Tensor, table: Tensor, scale: float, **_: Any) -> Any:
    """Both libraries leave the scale to their experts' kernels."""
    weights, ids = lib.route(logits, tokens.long(), table)
    return weights if scale == 1 else weights.mul_(scale), ids


for _name, _path in {"sglang": in_sglang("moe.dsv4"), "flashinfer": "flashinfer.fused_moe"}.items():
    _declare(f"{_name}_table", {"route": f"{_path}:hash_topk"}, accepts=_table_takes)(by_table)


def _groups_take(
    platform: hal.Platform, logits: Tensor, *, k: int, groups: int, top_groups: int, **options: Any
) -> str | None:
    return require(
        (options["table"] is None and options["bias"] is not None, "a bias, and table=None"),
        (options["scoring"] == "sigmoid" and options["normalize"], "sigmoid, normalized"),
        (logits.dtype == torch.float32, "fp32 logits"),
        (2 <= groups <= 8 and 2 <= logits.shape[1] // groups <= 32, "2 to 8 groups of 2 to 32 experts"),
        (
            top_groups <= 4 and k <= min(8, groups * top_groups),
            "top_groups up to 4, and k up to 8 and groups * top_groups",
        ),
        within_int32(logits),
    )


@_declare(
    "flashinfer",
    # Before 0.7, which has the second, its sigmoid came from a tanh and lost the small scores.
    {"route": "flashinfer.fused_moe:fused_topk_deepseek", "since_0_7": "flashinfer:fp8_paged_mqa_logits"},
    accepts=_groups_take,
    writes_out=True,
)
def flashinfer(lib: SimpleNamespace, logits: Tensor, *, bias: Tensor, out: tuple[Tensor, ...], **options: Any) -> None:
    choice = (options[name] for name in ("groups", "top_groups", "k", "scale"))
    lib.route(logits, bias.float(), *choice, *out, launch_with_pdl=lib.pdl)
