"""The part `norm`: any model's RMSNorm."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm

import ops
from ops.integrations._engine import checking, sites
from ops.integrations.vllm.routing import Routing
from ops.integrations.vllm.site import ROUNDING, beside


class RoutedRMSNorm(RMSNorm):  # type: ignore[misc]
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        weight = self.weight.data if self.has_weight else None
        if residual is None:
            return ops.rms_norm(x, weight, eps=self.variance_epsilon)
        if residual.dtype != x.dtype or residual.shape != x.shape:
            return RMSNorm.forward(self, x, residual)
        return tuple(ops.add_rms_norm(x, residual, weight, eps=self.variance_epsilon))


def route(routing: Routing, model: nn.Module) -> None:
    sites.require_signature(RMSNorm.forward_native, ("x", "residual"))
    count = 0
    for module in model.modules():
        if type(module) is RMSNorm and module.variance_size_override is None:
            stock, module.__class__ = module.forward, RoutedRMSNorm
            if checking.is_on():
                module.forward = beside("norm", module.forward, stock, ROUNDING)
            count += 1
        elif type(module) is RMSNorm:
            routing.summary.stock("norm", "those that take the variance of a slice")
        elif type(module).__name__.endswith("Norm"):
            routing.summary.stock("norm", type(module).__name__)
    if count:
        routing.prepare(["rms_norm", "add_rms_norm"])
        routing.summary.routed("norm", f"{count} modules")
