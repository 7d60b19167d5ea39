"""The hyper-connections: each sublayer's output is mixed in by the op that also prepares the next one's input."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4DecoderLayer,
    DeepseekV4HyperConnection,
    DeepseekV4HyperHead,
    DeepseekV4Model,
)

import ops
from ops.integrations.transformers._routed import Routed, is_watched, may_bypass
from ops.integrations.transformers._v4.norms import RoutedRMSNorm, RoutedUnweightedRMSNorm

_Result = TypeVar("_Result")


def _by_request(rows: Tensor, tokens: torch.Size) -> Tensor:
    return torch.unflatten(rows, 0, tokens)  # Dynamo cannot trace the method under a default device.


def _mix(op: Callable[..., _Result], site: DeepseekV4HyperConnection, *tensors: Tensor, **options: Any) -> _Result:
    # A kept fp32 copy could go stale. `from_pretrained` loads these in fp32, and then the casts do nothing.
    weights = site.fn.float(), site.scale.float(), site.base.float()
    return op(
        *tensors,
        *weights,
        rms_eps=site.input_norm.eps,
        hc_eps=site.hc_eps,
        sinkhorn_iters=max(site.hc_sinkhorn_iters, 1),  # The stock module does the first round even for 0.
        **options,
    )


class RoutedHyperConnection(Routed, DeepseekV4HyperConnection):
    """Called only where its layer cannot fuse."""

    ops = ("mhc_pre",)

    def forward(self, hidden_streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not may_bypass(self.input_norm, RoutedUnweightedRMSNorm):
            return super().forward(hidden_streams)
        tokens = hidden_streams.shape[:2]
        layer_input, post, comb = _mix(ops.mhc_pre, self, hidden_streams.flatten(0, 1))
        return _by_request(post, tokens), _by_request(comb, tokens), _by_request(layer_input, tokens)


class RoutedHyperHead(Routed, DeepseekV4HyperHead):
    ops = ("hc_head",)

    def forward(self, x: Tensor) -> Tensor:
        if not may_bypass(self.input_norm, RoutedUnweightedRMSNorm):
            return super().forward(x)
        weights = self.hc_fn.float(), self.hc_scale.float(), self.hc_base.float()
        merged = ops.hc_head(x.flatten(0, 1), *weights, rms_eps=self.input_norm.eps, hc_eps=self.eps)
        return _by_request(merged, x.shape[:2])


class Relay:
    """Carries what a layer has computed for the next. Each forward pass has its own, so nothing outlives it."""

    def __init__(self, layers: nn.ModuleList) -> None:
        self._layers = list(layers)
        self._held: tuple[nn.Module, Tensor, tuple[Tensor, ...]] | None = None

    def successor(self, layer: "RoutedDecoderLayer", device: torch.device) -> "RoutedDecoderLayer | None":
        """The next layer, if it is sure to get this one's output as it is."""
        pair = self._layers[layer.layer_idx : layer.layer_idx + 2]
        if len(pair) < 2 or pair[0] is not layer or not isinstance(following := pair[1], RoutedDecoderLayer):
            return None
        is_direct = layer.is_undisturbed() and following.is_undisturbed()
        return following if is_direct and following.can_fuse(device) else None

    def give(self, layer: nn.Module, hidden_states: Tensor, mixed: tuple[Tensor, ...]) -> None:
        self._held = layer, hidden_states, mixed

    def take(self, layer: nn.Module, hidden_states: Tensor) -> tuple[Tensor, ...] | None:
        held, self._held = self._held, None
        return held[2] if held is not None and held[0] is layer and held[1] is hidden_states else None


def start_relay(model: DeepseekV4Model, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A forward pre-hook. The model passes the keywords that it does not know on to every layer."""
    return args, {**kwargs, "hal_relay": Relay(model.layers)}


def _can_fuse(site: DeepseekV4HyperConnection, norm: Any, device: torch.device) -> bool:
    return (
        may_bypass(site, RoutedHyperConnection)
        and may_bypass(norm, RoutedRMSNorm)
        and may_bypass(site.input_norm, RoutedUnweightedRMSNorm)
        and site.fn.device == norm.weight.device == device
        and norm.variance_epsilon == site.input_norm.eps  # The op has one epsilon for both.
    )


class RoutedDecoderLayer(Routed, DeepseekV4DecoderLayer):
    ops = ("mhc_pre", "mhc_post_pre", "mhc_post")

    def can_fuse(self, device: torch.device) -> bool:
        before_attention = _can_fuse(self.attn_hc, self.input_layernorm, device)
        return before_attention and _can_fuse(self.ffn_hc, self.post_attention_layernorm, device)

    def is_undisturbed(self) -> bool:
        """A hook may change the streams in place, and a checkpointed layer is run again without its neighbours."""
        return not is_watched(self) and not (self.gradient_checkpointing and self.training)

    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None, **kwargs: Any) -> Tensor:
        relay: Relay | None = kwargs.pop("hal_relay", None)
        mixed = relay.take(self, hidden_states) if relay else None
        if mixed is None:
            if not self.can_fuse(hidden_states.device):
                return super().forward(hidden_states, input_ids, **kwargs)
            residual = hidden_states.flatten(0, 1)
            mixed = residual, *_mix(ops.mhc_pre, self.attn_hc, residual, norm_weight=self.input_layernorm.weight)
        tokens = hidden_states.shape[:2]

        def pending(output: Tensor, mixed: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            residual, _, post, comb = mixed
            return output.flatten(0, 1).to(residual.dtype), residual, post, comb  # The dtypes differ under autocast.

        attended, _ = self.self_attn(_by_request(mixed[1], tokens), **kwargs)
        norm_weight = self.post_attention_layernorm.weight
        mixed = _mix(ops.mhc_post_pre, self.ffn_hc, *pending(attended, mixed), norm_weight=norm_weight)
        last = pending(self.mlp(_by_request(mixed[1], tokens), input_ids=input_ids), mixed)

        if relay is None or (following := relay.successor(self, hidden_states.device)) is None:
            return _by_request(ops.mhc_post(*last), tokens)
        mixed = _mix(ops.mhc_post_pre, following.attn_hc, *last, norm_weight=following.input_layernorm.weight)
        streams = _by_request(mixed[0], tokens)
        relay.give(following, streams, mixed)
        return streams
