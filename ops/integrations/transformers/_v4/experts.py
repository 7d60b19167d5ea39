"""The routers, and the routed experts as an entry of transformers' experts registry."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.activations import SqrtSoftplusActivation
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4Experts,
    DeepseekV4HashRouter,
    DeepseekV4TopKRouter,
)

import ops
from hal.errors import ArgumentError
from ops.integrations.transformers._dense import SILU
from ops.integrations.transformers._routed import IMPLEMENTATION, Routed, may_bypass
from ops.moe.route import Scoring

OPS = ("fused_moe",)
SCORINGS: dict[type, Scoring] = {SqrtSoftplusActivation: "sqrt_softplus", nn.Sigmoid: "sigmoid"}


def _route(router: Any, hidden_states: Tensor, **choice: Any) -> tuple[Tensor, Tensor, Tensor]:
    logits = linear(hidden_states.reshape(-1, router.hidden_dim), router.weight)
    scoring = SCORINGS[type(router.score_fn)]
    weights, ids = ops.moe_route(logits, k=router.top_k, scoring=scoring, scale=router.routed_scaling_factor, **choice)
    return logits, weights, ids.long()


class RoutedTopKRouter(Routed, DeepseekV4TopKRouter):
    ops = ("moe_route",)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not may_bypass(self.score_fn, *SCORINGS):
            return super().forward(hidden_states)
        return _route(self, hidden_states, bias=self.e_score_correction_bias)


class RoutedHashRouter(Routed, DeepseekV4HashRouter):
    ops = ("moe_route",)

    def forward(self, hidden_states: Tensor, input_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not may_bypass(self.score_fn, *SCORINGS):
            return super().forward(hidden_states, input_ids)
        return _route(self, hidden_states, tokens=input_ids.reshape(-1), table=self.tid2eid)


def run_experts(experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not isinstance(experts, DeepseekV4Experts):
        raise ArgumentError(f"the experts {IMPLEMENTATION!r} serve DeepSeek-V4 only, not {type(experts).__name__}")
    gate_up, down = experts.gate_up_proj, experts.down_proj
    operands = hidden_states, gate_up, down, top_k_weights
    # Under autograd fused_moe runs its reference, which on a GPU multiplies every row by every expert.
    if (torch.is_grad_enabled() and any(t.requires_grad for t in operands)) or not may_bypass(experts.act_fn, *SILU):
        return grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    rows = hidden_states.to(gate_up.dtype)  # They differ under autocast.
    return ops.fused_moe(rows, gate_up, down, top_k_weights.float(), top_k_index, limit=experts.limit).to(hidden_states)


ExpertsInterface.register(IMPLEMENTATION, run_experts)
