"""DeepSeek-V4 inside vLLM. Its NVIDIA, ROCm and CPU models have the same modules, so one code serves them."""

from typing import Any

import torch
from torch import nn

from hal import HalError
from hal.platforms.devices import synchronize
from ops import deepseek_v4
from ops.integrations.vllm import V4_PARTS
from ops.integrations.vllm.routing import Routing


def backbone_of(model: nn.Module) -> Any:
    def is_backbone(kind: type) -> bool:
        return kind.__name__ == "DeepseekV4Model" and kind.__module__.startswith("vllm.models.deepseek_v4.")

    return next((module for module in model.modules() if is_backbone(type(module))), None)


def _refuse_new_weights(*_: Any, **__: Any) -> None:
    raise HalError("HAL_ROUTE has packed this model's weights, so it cannot take new ones. Restart the engine")


def route(routing: Routing, model: Any, backbone: Any, device: torch.device) -> None:
    from ops.integrations.vllm.v4 import attention, experts, head, mhc, obstacles

    layers = list(backbone.layers[backbone.start_layer : backbone.end_layer])
    served = []
    for part in filter(routing.wants, V4_PARTS):
        if why := obstacles.of(part, routing.config, model, layers):
            routing.summary.stock(part, why)
        else:
            routing.summary.routed(part)
            served.append(part)
    if not served:
        return
    routing.prepare(deepseek_v4.OPS)
    if "mhc" in served:
        mhc.route(backbone, layers)
    if "head" in served:
        head.route(model)
    for layer in layers:
        if "attention" in served:
            layer.attn = attention.RoutedAttention(layer.attn, routing.config, device)
            routing.attentions.append(layer.attn)
        if "experts" in served:
            layer.ffn = experts.RoutedExperts(layer.ffn, routing.config, device)
    if {"attention", "experts"} & set(served):
        model.load_weights = _refuse_new_weights
        synchronize(device)  # As `constant_weight` promises.
    backbone.do_not_compile = True  # Only the CPU's model is compiled, and a trace would keep one step's metadata.
