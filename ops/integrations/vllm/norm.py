"""The part `norm`: any model's RMSNorm."""

import copy
import functools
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


def _routed_class(module: nn.Module) -> type | None:
    kind: type = type(module)
    if kind.__name__ == "TPAwareRMSNorm":  # Llama's and others that run on transformers' code. It calls its base.
        return _with_routed_base(kind)
    return RoutedRMSNorm if kind is RMSNorm else None


@functools.cache
def _with_routed_base(kind: type) -> type:
    return type(f"Routed{kind.__name__}", (kind, RoutedRMSNorm), {})


def route(routing: Routing, model: nn.Module) -> None:
    sites.require_signature(RMSNorm.forward_native, ("x", "residual"))
    count = 0
    for module in model.modules():
        routed = _routed_class(module)
        if routed and module.variance_size_override is None:
            stock = copy.copy(module).forward  # The copy keeps vLLM's class, where a `super()` would find ours.
            module.__class__ = routed
            if checking.is_on():
                module.forward = beside("norm", module.forward, stock, ROUNDING)
            count += 1
        elif routed:
            routing.summary.stock("norm", "those that take the variance of a slice")
        elif type(module).__name__.endswith("Norm"):
            routing.summary.stock("norm", type(module).__name__)
    if count:
        routing.prepare(["rms_norm", "add_rms_norm"])
        routing.summary.routed("norm", f"{count} modules")
