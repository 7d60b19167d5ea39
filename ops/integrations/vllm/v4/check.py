"""Checking mode for V4's attention. Each stage is compared on the same inputs, or fp8 noise would hide a fault."""

from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from ops.attention import entries
from ops.deepseek_v4 import Batch, LayerCaches
from ops.deepseek_v4.layer import Attention
from ops.integrations._engine import checking
from ops.integrations.vllm.v4 import ranks

FP8_GEMMS = 0.12
"""The tolerance after GEMMs, or a cache, for which each side rounds to fp8 in its own way."""
_SOFTMAX = 0.03
_OTHER_PICKS = 0.15
"""The share of a row's picks that may differ. Scores near the cut are closer than their fp8 noise."""


def compare_rows(site: str, ours: Tensor, stock: Tensor, tolerance: float) -> None:
    """By the worst token: a fault may touch only a few, as a missing sink does."""
    if len(ours):
        ours, stock = ours.flatten(1).float(), stock.flatten(1).float()
        errors = (ours - stock).norm(dim=1) / stock.norm(dim=1).clamp(min=torch.finfo().tiny)
        checking.record(site, float(errors.max()), tolerance)


def _written(attention: Attention, batch: Batch, caches: LayerCaches) -> dict[str, Tensor]:
    """What the caches hold in this step's slots."""
    head_dim, step = attention.config.head_dim, next(iter(batch.compression.values()), None)
    places = {"window": (caches.window, batch.window_slot, head_dim, caches.window_fp8_dtype)}
    if step and caches.compressor:
        places["compressor"] = caches.compressor.entries, step.entry_slot, head_dim, caches.compressed_fp8_dtype
    if batch.indexing and caches.indexer and not current_platform.is_rocm():  # There vLLM shuffles the keys.
        keys = caches.indexer.entries, batch.indexing.entry_slot
        places["indexer_keys"] = *keys, attention.config.index_head_dim, current_platform.fp8_dtype()
    return {name: entries.loaded(cache, at[at >= 0], d, fp8) for name, (cache, at, d, fp8) in places.items()}


def _stock_stages(stock: Any, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its queries, the result of its softmax, and its output, which is summed over the ranks."""
    forward_mqa, heads, seen = stock.forward_mqa, stock.n_local_heads, []

    def watched(q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        seen.append(q[:, :heads].clone())
        forward_mqa(q, kv, positions, output)
        seen.append(output[:, :heads].clone())

    stock.forward_mqa = watched
    try:
        output = stock(positions, x.clone(), None)
    finally:
        del stock.forward_mqa
    return seen[0], seen[1], output


def _stock_picks(stock: Any, batch: Batch) -> Tensor:
    step, positions = batch.compression[stock.compress_ratio], stock.topk_indices_buffer[: len(batch.positions)]
    page_size = step.page_sizes[1]
    pages = step.entries.gather(1, (positions // page_size).long().clamp(0, step.entries.shape[1] - 1))
    is_picked = (positions >= 0) & (positions < step.entry_counts[:, None])
    return (pages * page_size + positions % page_size).where(is_picked, -1)


def _share_that_differs(ours: Tensor, stock: Tensor) -> float:
    """Of the worst row's picks, in any order."""
    ordered = stock.sort().values
    found = ordered.gather(1, torch.searchsorted(ordered, ours.contiguous()).clamp(max=stock.shape[1] - 1))
    shared, counts = ((found == ours) & (ours >= 0)).sum(1), torch.maximum((ours >= 0).sum(1), (stock >= 0).sum(1))
    return float(((counts - shared) / counts.clamp(min=1)).max())


def attention(ours: Attention, stock: Any, x: Tensor, batch: Batch, caches: LayerCaches) -> Tensor:
    """Ours runs first, so that it reads what it wrote itself. vLLM's then overwrites those slots."""
    q, picked = ours._prepare(x, batch, caches)
    output, written = ours._project(ours._attend(q, picked, batch, caches), batch), _written(ours, batch, caches)
    stock_q, stock_o, stock_output = _stock_stages(stock, x, batch.positions)
    is_token = batch.window_slot >= 0
    compare_rows("attention.queries", q[is_token], stock_q[is_token], FP8_GEMMS)
    for name, rows in _written(ours, batch, caches).items():
        compare_rows(f"attention.{name}", written[name], rows, FP8_GEMMS)
    stock_picked = None if picked is None else _stock_picks(stock, batch)
    if picked is not None and stock_picked is not None and is_token.any() and not current_platform.is_rocm():
        checking.record("attention.picks", _share_that_differs(picked[is_token], stock_picked[is_token]), _OTHER_PICKS)
    o = ours._attend(stock_q, stock_picked, batch, caches)
    compare_rows("attention.softmax", o[is_token], stock_o[is_token], _SOFTMAX)
    projected = ours._project(stock_o, batch)
    projected = ranks.summed(projected) if stock.wo_b.reduce_results else projected
    compare_rows("attention.output", projected[is_token], stock_output[is_token], FP8_GEMMS)
    return output
