"""V4's attention over lists of slots, as an entry of transformers' attention registry."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention, eager_attention_forward

import ops
from hal.errors import ArgumentError
from ops.integrations.transformers._routed import IMPLEMENTATION, Routed, may_bypass
from ops.integrations.transformers._v4.compression import compressed_lists
from ops.integrations.transformers._v4.pages import paged
from ops.integrations.transformers._v4.quantised import RoutedFP8GroupedLinear
from ops.integrations.transformers._v4.rotary import Angles, angles_of, rotated
from ops.integrations.transformers._v4.window import Window


class RoutedAttention(Routed, DeepseekV4Attention):
    """The stock forward tells a registered function the indexer's choice only as a mask over every entry."""

    ops = ("rope", "sparse_mla_decode")

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Any,
        position_ids: Tensor,
        attention_mask: Window | Tensor | None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(attention_mask, Window) and self._needs_weights(kwargs):
            attention_mask = attention_mask.dense().to(hidden_states.device)
        if not isinstance(attention_mask, Window):
            return super().forward(
                hidden_states, position_embeddings, position_ids, attention_mask, past_key_values, **kwargs
            )

        batch, queries, _ = hidden_states.shape
        cos, sin = position_embeddings[self.rope_layer_type]
        angles = angles_of(cos, sin, batch)
        q_residual = self.q_a_norm(self.q_a_proj(hidden_states))
        q = rotated(self.q_b_norm(self.q_b_proj(q_residual).view(batch, queries, -1, self.head_dim)), angles)
        keys = rotated(self.kv_norm(self.kv_proj(hidden_states)).unsqueeze(2), angles).transpose(1, 2)
        if past_key_values is not None:
            keys = past_key_values.update(keys, keys, self.layer_idx)[0]
        if keys.shape[2] != attention_mask.keys:
            raise ArgumentError(
                f"layer {self.layer_idx} has {keys.shape[2]} keys, but the mask is for {attention_mask.keys}"
            )

        lists = [paged(keys[:, 0].to(q.dtype)), attention_mask.slots]
        if (compressor := self.compressor) is not None:
            entries, slots = compressed_lists(
                compressor, hidden_states, q_residual, position_ids, past_key_values, self.layer_idx
            )
            if entries.shape[1]:
                lists += [paged(entries.to(q.dtype)), slots]
        heads = ops.sparse_mla_decode(q.flatten(0, 1), *lists, softmax_scale=self.scaling, sinks=self.sinks.float())
        return self.o_b_proj(self._by_groups(heads.view(q.shape), angles).view(batch, queries, -1)), None

    def _by_groups(self, heads: Tensor, angles: Angles) -> Tensor:
        """The values are the keys, so they came turned."""
        projection: Any = self.o_a_proj
        if may_bypass(projection, RoutedFP8GroupedLinear) and projection.weight.device == heads.device:
            return ops.output_projection(heads.flatten(0, 1), *angles, *projection.by_group())
        groups = rotated(heads, angles, inverse=True).view(*heads.shape[:2], self.config.o_groups, -1)
        return projection(groups).flatten(2)

    def _needs_weights(self, options: dict[str, Any]) -> bool:
        """The op never forms the attention weights, so it can neither return nor drop them."""
        is_asked = options.get("output_attentions", self.config.output_attentions)
        return bool(is_asked or (self.training and self.attention_dropout))


def attend_to_mask(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    """Reached through the stock forward, which serves what lists cannot express."""
    if isinstance(mask, Window) or not isinstance(module, DeepseekV4Attention):
        raise ArgumentError(
            f"this model has the attention {IMPLEMENTATION!r}, perhaps from an accelerated model's config, but was "
            "not accelerated; pass it to accelerate, or call its set_attn_implementation('eager')"
        )
    return eager_attention_forward(module, query, key, value, mask, **options)


AttentionInterface.register(IMPLEMENTATION, attend_to_mask)
