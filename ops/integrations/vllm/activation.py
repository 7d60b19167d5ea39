"""The part `activation`: any model's SwiGLU."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.activation import SiluAndMul, SiluAndMulWithClamp

import ops
from ops.integrations._engine import checking, sites
from ops.integrations.vllm.routing import Routing
from ops.integrations.vllm.site import ROUNDING, beside


class RoutedSiluAndMul(SiluAndMul):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return ops.swiglu(x)


class RoutedSiluAndMulWithClamp(SiluAndMulWithClamp):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return ops.swiglu(x, limit=self.swiglu_limit)


_ROUTED = {SiluAndMul: RoutedSiluAndMul, SiluAndMulWithClamp: RoutedSiluAndMulWithClamp}


def route(routing: Routing, model: Any) -> None:
    for stock_class in _ROUTED:
        sites.require_signature(stock_class.forward_native, ("x",))
    count = 0
    for module in model.modules():
        kind = type(module)
        if kind is SiluAndMulWithClamp and not (module.alpha == 1 and module.beta == 0 and module.swiglu_limit > 0):
            routing.summary.stock("activation", "SwiGLU with a scale, a bias or a limit of 0")
        elif kind in _ROUTED:
            stock, module.__class__ = module.forward, _ROUTED[kind]
            if checking.is_on():
                module.forward = beside("activation", module.forward, stock, ROUNDING)
            count += 1
        elif kind.__module__ == SiluAndMul.__module__:
            routing.summary.stock("activation", kind.__name__)
    if count:
        routing.prepare(["swiglu"])
        routing.summary.routed("activation", f"{count} modules")
