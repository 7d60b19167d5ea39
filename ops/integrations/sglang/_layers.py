"""The norm and the activation, in every model that uses SGLang's layers for them."""

import itertools
from typing import Any

from torch import Tensor

import ops
from ops.integrations.sglang._site import Site, Unserved, copies_of


def _overrides_forward(layer_class: type, base: str) -> bool:
    below = itertools.takewhile(lambda ancestor: ancestor.__name__ != base, layer_class.__mro__)
    return any(name.startswith("forward_") for subclass in below for name in vars(subclass))


def _require_plain(layer: Any, base: str, more: tuple[Any, ...], options: dict[str, Any]) -> None:
    if more or options:
        raise Unserved(f"it is given {', '.join(options) or 'further arguments'}")
    if _overrides_forward(type(layer), base):
        raise Unserved(f"{type(layer).__name__} has a forward of its own")


def rms_norm(
    self: Any,
    x: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
    quant_linear: Any = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    _require_plain(self, "RMSNorm", (), options)
    for setting in ("variance_size_override", "cast_x_before_out_mul", "fp32_residual", "override_orig_dtype"):
        if getattr(self, setting):
            raise Unserved(f"the layer has {setting}")
    if getattr(self, "x_pad_to_multiple", 0):
        raise Unserved("the layer pads its result")
    if _has_static_scale(self._quant_linear if quant_linear is None else quant_linear):
        raise Unserved("the layer also quantises its result")
    is_left_on_the_host = not self.has_weight and self.weight.device != x.device  # Ones, and no parameter.
    weight, eps = None if is_left_on_the_host else self.weight, self.variance_epsilon
    if residual is None:
        return ops.rms_norm(x, weight, eps=eps)
    if post_residual_addition is not None:
        residual = residual + post_residual_addition
    normed, residual = ops.add_rms_norm(x, residual, weight, eps=eps)
    return normed, residual


def _has_static_scale(linear: Any) -> bool:
    return getattr(linear, "input_scale", None) is not None


def silu_and_mul(self: Any, x: Tensor, *more: Any, **options: Any) -> Tensor:
    _require_plain(self, "SiluAndMul", more, options)
    return ops.swiglu(x)


def silu_and_mul_clamp(input: Tensor, output: Tensor, swiglu_limit: float) -> None:
    if swiglu_limit <= 0:
        raise Unserved("its limit is not positive")
    ops.swiglu(input, limit=float(swiglu_limit), out=output)


_NORM, _ACTIVATION = "srt.layers.layernorm.RMSNorm", "srt.layers.activation.SiluAndMul"
SITES = (
    Site(
        "norm",
        f"{_NORM}.forward",
        rms_norm,
        ["rms_norm", "add_rms_norm"],
        scratch=copies_of("x", "residual"),
        declared_by=f"{_NORM}.forward_native",
    ),
    Site("activation", f"{_ACTIVATION}.forward", silu_and_mul, ["swiglu"], declared_by=f"{_ACTIVATION}.forward_native"),
    Site(
        "activation",
        "kernels.ops.activation.silu_and_mul_clamp.silu_and_mul_clamp",
        silu_and_mul_clamp,
        ["swiglu"],
        compared=lambda _, given: given["output"],
        scratch=copies_of("output"),
    ),
)
