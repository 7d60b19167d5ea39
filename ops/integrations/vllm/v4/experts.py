"""The part `experts`: the router, the shared expert and the routed ones."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from ops.deepseek_v4 import Batch
from ops.deepseek_v4.layer import Experts
from ops.integrations._engine import checking, sites
from ops.integrations.vllm.v4 import ranks
from ops.integrations.vllm.v4.check import FP8_GEMMS, compare_rows
from ops.integrations.vllm.v4.weights import Share, release


def _share(stock: Any, config: Any) -> Share:
    share, gate, routed = Share(config), stock.gate, stock.experts.routed_experts
    share.add_linear("ffn.gate", gate)
    if gate.tid2eid is not None:
        share["ffn.gate.tid2eid"] = gate.tid2eid.data
    elif gate.e_score_correction_bias is not None:
        share["ffn.gate.bias"] = gate.e_score_correction_bias.data
    else:
        share["ffn.gate.bias"] = gate.weight.new_zeros(len(gate.weight))
    share.add_linear("ffn.shared_experts.w1 ffn.shared_experts.w3", stock.shared_experts.gate_up_proj)
    share.add_linear("ffn.shared_experts.w2", stock.shared_experts.down_proj)
    suffix = "weight_scale" if hasattr(routed, "w2_weight_scale") else "weight_scale_inv"
    for name, parts in {"w13": ("w1", "w3"), "w2": ("w2",)}.items():
        weights, scales = getattr(routed, f"{name}_weight"), getattr(routed, f"{name}_{suffix}")
        for expert, (weight, scale) in enumerate(zip(weights.data, scales.data, strict=True)):
            share.add(" ".join(f"ffn.experts.{expert}.{part}" for part in parts), weight, scale)
    return share


class _SkippingPadding(Experts):
    def _route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """A graph's spare rows hold stale tokens, each of which would have its own experts read."""
        weights, ids = super()._route(x, batch)
        is_padding = get_moe_padding_mask(len(x)) if len(x) > 1 else None
        return weights, ids if is_padding is None else ids.masked_fill_(is_padding[:, None], -1)


class RoutedExperts(nn.Module):
    def __init__(self, stock: Any, config: Any, device: torch.device) -> None:
        super().__init__()
        more = ("mega_gate_metadata",) if hasattr(stock, "use_mega_gate") else ()
        sites.require_signature(stock.forward, ("hidden_states", "input_ids", *more))
        experts = _share(stock, config).loader(device).experts("ffn", stock.gate.tid2eid is not None)
        self.experts = _SkippingPadding(**vars(experts))
        self.stock = stock if checking.is_on() else None
        if self.stock is None:
            release(stock)

    def forward(self, x: Tensor, input_ids: Tensor | None = None, _: None = None) -> Tensor:
        batch: Any = SimpleNamespace(tokens=input_ids)
        output = ranks.summed(self.experts(x, batch))
        if self.stock is not None:
            is_padding = get_moe_padding_mask(len(x))
            rows = slice(None) if is_padding is None else ~is_padding
            # By the whole, since a near tie may give one token another expert.
            checking.compare("experts", output[rows], self.stock(x.clone(), input_ids)[rows], FP8_GEMMS)
            compare_rows("experts.shared", self.experts._shared(x), self.stock.shared_experts(x.clone()), FP8_GEMMS)
        return output
