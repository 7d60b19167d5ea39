"""Checks a whole model, and only then changes it."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hal.base.logs import logger
from hal.errors import ArgumentError
from ops._common import ACTIVATIONS
from ops.integrations.transformers._dense import SILU
from ops.integrations.transformers._family import Family
from ops.integrations.transformers._llama import LLAMA_STYLE
from ops.integrations.transformers._placement import change_class, has_foreign_forward
from ops.integrations.transformers._routing import Routing
from ops.integrations.transformers._v4 import DEEPSEEK_V4

_FAMILIES = {"DeepSeek-V4": DEEPSEEK_V4, **LLAMA_STYLE}
_BUILDING_BLOCKS = (nn.Linear, nn.Embedding, nn.ModuleList, nn.Dropout)
_ACTIVATION_SOURCES = ("transformers.activations", "torch.nn.modules.activation")


def route(model: Any) -> None:
    family = _family_of(model)
    if (settings := getattr(model.config, "quantization_config", None)) is not None:
        method = (settings if isinstance(settings, dict) else vars(settings)).get("quant_method")
        if (method := getattr(method, "value", method)) not in family.quant_methods:
            known = " or ".join(map(repr, family.quant_methods)) or "no method"
            raise ArgumentError(
                f"cannot accelerate {type(model).__name__}: it is quantised by {method!r}; {known} is routed for it"
            )
    for name, module in model.named_modules():
        if objection := _objection(module, family) or family.objection(module):
            raise ArgumentError(f"cannot accelerate {type(model).__name__}: {name or 'the model'} {objection}")

    family.connect(model)
    for module in model.modules():
        if routed := family.replacements.get(type(module)):
            change_class(module, routed)
    logger.info("accelerated %s. %s", type(model).__name__, routing_of(model))


def routing_of(model: Any) -> Routing:
    family = _family_of(model)
    replaced = {name: ops for name, module in model.named_modules() if (ops := family.ops_of(module))}
    return Routing(replaced, family.stock_parts(model) if replaced else {"everything": "it was not accelerated"})


def _family_of(model: object) -> Family:
    for family in _FAMILIES.values():
        if isinstance(model, PreTrainedModel) and type(model).__module__ == family.source:
            return family
    known = ", ".join(_FAMILIES)
    raise ArgumentError(f"{_full_name(model)} is not a known model; those are transformers' own classes for {known}")


def _objection(module: nn.Module, family: Family) -> str | None:
    kind = type(module)
    is_stock = kind in (*_BUILDING_BLOCKS, *family.replacements) or kind.__module__ in (
        family.source,
        *_ACTIVATION_SOURCES,
    )
    if not is_stock and kind not in family.replacements.values():
        return f"is a {_full_name(module)}, which the stock model does not have"
    if has_foreign_forward(module):
        return "has had its forward replaced, as by a kernel library or a hook that is not a device map's"
    if kind in family.replacements and getattr(kind.forward, "__module__", None) != kind.__module__:
        return f"is a {kind.__name__}, whose forward has been patched"
    if hasattr(module, "act_fn") and type(module.act_fn) not in SILU:
        return f"has the activation {type(module.act_fn).__name__}, and swiglu computes only SiLU"
    for name, weight in module.named_parameters(recurse=False):
        if type(weight) is not nn.Parameter:
            return f"holds {name} as a {type(weight).__name__}; tensor subclasses and sharded weights are not supported"
        if weight.dtype not in ACTIVATIONS and not isinstance(module, family.quantised):
            return f"holds {name} in {weight.dtype}, and the ops take bf16, fp16 or fp32"
    return None


def _full_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
