"""The part `experts`: the router, the shared expert and the routed ones."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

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


class RoutedExperts(nn.Module):
    def __init__(self, stock: Any, config: Any, device: torch.device) -> None:
        super().__init__()
        more = ("mega_gate_metadata",) if hasattr(stock, "use_mega_gate") else ()
        sites.require_signature(stock.forward, ("hidden_states", "input_ids", *more))
        self.experts = _share(stock, config).loader(device).experts("ffn", stock.gate.tid2eid is not None)
        self.stock = stock if checking.is_on() else None
        if self.stock is None:
            release(stock)

    def forward(self, x: Tensor, input_ids: Tensor | None = None, _: None = None) -> Tensor:
        batch: Any = SimpleNamespace(tokens=input_ids)
        output = ranks.summed(self.experts(x, batch))
        if self.stock is not None:
            # By the whole, since a near tie may give one token another expert.
            checking.compare("experts", output, self.stock(x.clone(), input_ids), FP8_GEMMS)
            compare_rows("experts.shared", self.experts._shared(x), self.stock.shared_experts(x.clone()), FP8_GEMMS)
        return output
