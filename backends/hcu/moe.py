"""The router."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import require, within_int32
from backends.hcu import LIGHTOP_FIRST, declare, in_lightop


def _route_takes(platform: hal.Platform, logits: Tensor, *, k: int, bias: Tensor | None, **options: Any) -> str | None:
    return require(
        (options["scoring"] == "sqrt_softplus", 'scoring="sqrt_softplus"'),
        (options["table"] is None and options["groups"] == options["top_groups"], "no table, and no choice of groups"),
        (bias is not None and logits.dtype == bias.dtype == torch.float32, "logits and a bias in fp32"),
        (logits.shape[1] in (256, 384) and k <= 16, "256 or 384 experts, and k of at most 16"),
        (options["scale"] > 0, "a positive scale"),
        within_int32(logits),
    )


@declare(
    "moe_route",
    "lightop",
    needs={"route": in_lightop("moe_fused_gate_sqrtsoftplus", ".moe", ".moe_fused_gate")},
    accepts=_route_takes,
    lossy=True,  # Its lanes may disagree on a tie and lose one of the two experts, and a logit above 88 overflows.
    priority=LIGHTOP_FIRST,
)
def route(
    lib: SimpleNamespace, logits: Tensor, *, k: int, bias: Tensor, normalize: bool, scale: float, **_: Any
) -> tuple[Tensor, ...]:
    return tuple(lib.route(logits, bias, k, 0, normalize, float(scale), True))  # By default it leaves the scale out.
