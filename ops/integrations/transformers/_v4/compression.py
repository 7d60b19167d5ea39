"""The compressed entries that each query attends to, as lists of slots."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4CSACompressor, DeepseekV4Indexer

import ops
from ops.indexer import TopK
from ops.integrations.transformers._routed import Routed, may_bypass
from ops.integrations.transformers._v4.pages import PAGE_SIZE, all_slots, padded, page_table
from ops.integrations.transformers._v4.rotary import Angles, angles_of, rotated


def compressed_lists(
    compressor: Any, hidden_states: Tensor, q_residual: Tensor, position_ids: Tensor, cache: Any, layer_idx: int
) -> tuple[Tensor, Tensor]:
    """All entries so far [B, T, D], and i32 [B * S, any]: the slots that each query sees once they are paged."""
    if may_bypass(compressor, DeepseekV4CSACompressor) and may_bypass(compressor.indexer, RoutedIndexer):
        state = None if cache is None else cache.layers[layer_idx]
        entries = _entries(compressor, "compressor", hidden_states, state)
        return entries, compressor.indexer.select(hidden_states, q_residual, position_ids, state).slots

    entries, bias = compressor(hidden_states, q_residual, position_ids, cache, layer_idx)
    batch, _, count, _ = entries.shape
    slots = all_slots(batch, count, entries.device)
    slots[..., count:].fill_(-1)
    if bias is not None:
        slots = torch.where(pad(bias[:, 0], (0, slots.shape[2] - count)).isneginf(), -1, slots)
    return entries[:, 0], slots.expand(-1, hidden_states.shape[1], -1).flatten(0, 1)


class RoutedIndexer(Routed, DeepseekV4Indexer):
    ops = ("rope", "topk_transform")

    def forward(
        self, hidden_states: Tensor, q_residual: Tensor, position_ids: Tensor, past_key_values: Any, layer_idx: int
    ) -> Any:
        state = None if past_key_values is None else past_key_values.layers[layer_idx]
        positions = self.select(hidden_states, q_residual, position_ids, state).positions
        return torch.unflatten(positions.long(), 0, hidden_states.shape[:2])

    def select(self, hidden_states: Tensor, q_residual: Tensor, position_ids: Tensor, state: Any) -> TopK:
        keys = _entries(self, "indexer", hidden_states, state)
        batch, queries, _ = hidden_states.shape
        count = keys.shape[1]
        if not count:
            nothing = keys.new_empty(batch * queries, 0, dtype=torch.int32)
            return TopK(nothing, nothing)
        angles = _angles(self, hidden_states, position_ids)
        q = rotated(torch.unflatten(self.q_b_proj(q_residual), -1, (-1, self.head_dim)), angles)
        scores = self.scorer(q, padded(keys), hidden_states).detach().float().flatten(0, 1)
        closed = ((position_ids + 1) // self.compress_rate).clamp_(max=count).expand(batch, queries)
        table = page_table(batch, queries, count, keys.device)
        return ops.topk_transform(scores, closed.int().flatten(), table, k=self.index_topk, page_size=PAGE_SIZE)


def _angles(module: DeepseekV4CSACompressor | DeepseekV4Indexer, tokens: Tensor, positions: Tensor) -> Angles:
    cos, sin = module.rotary_emb(tokens, position_ids=positions, layer_type=module.rope_layer_type)
    return angles_of(cos, sin, tokens.shape[0])


def _entries(module: DeepseekV4CSACompressor | DeepseekV4Indexer, name: str, tokens: Tensor, state: Any) -> Tensor:
    """Every entry so far, [B, T, D]. The stock modules compute these only together with their own top-k."""
    values, gates, start = module.kv_proj(tokens), module.gate_proj(tokens), 0
    if state is not None:
        values, gates, start = state.store_compression_weights(name, values, gates)
    rate, depth = module.compress_rate, module.head_dim
    count = values.shape[1] // rate
    if count:
        values, gates = (torch.unflatten(part[:, : count * rate], 1, (count, rate)) for part in (values, gates))
        gates = gates + module.position_bias
        earlier = (None, None) if state is None else state.update_overlap_state(name, values, gates, depth)
        shares = _overlapped(gates, earlier[1], -torch.inf).softmax(2, dtype=torch.float32).to(values.dtype)
        fresh = module.kv_norm((_overlapped(values, earlier[0], 0.0) * shares).sum(2))
        positions = torch.arange(start, start + count * rate, rate, device=fresh.device).unsqueeze(0)
        fresh = rotated(fresh.unsqueeze(2), _angles(module, fresh, positions)).squeeze(2)
    else:
        fresh = values.new_empty(len(values), 0, depth)
    return fresh if state is None else state.update_compressor_states(name, fresh)


def _overlapped(blocks: Tensor, earlier: Tensor | None, absent: float) -> Tensor:
    """[B, N, rate, 2D] to [B, N, 2 * rate, D]: the first halves of the block before, then a block's second halves."""
    for_next, for_own = blocks.chunk(2, -1)
    before = torch.full_like(for_next[:, :1], absent) if earlier is None else earlier.unsqueeze(1)
    if blocks.shape[1] > 1:
        before = torch.cat([before, for_next[:, :-1]], 1)
    return torch.cat([before, for_own], 2)
