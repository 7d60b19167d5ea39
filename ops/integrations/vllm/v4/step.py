"""vLLM's caches and attention metadata, as V4's layer takes them.

A decode step's graph launches nothing for this: vLLM's builders have worked out its slots, in buffers that stay put.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform

from hal.platforms.devices import is_capturing
from ops.deepseek_v4 import Batch, CompressorCaches, LayerCaches
from ops.deepseek_v4.batch import Compression

T = TypeVar("T")


def caches_of(stock: Any) -> LayerCaches:
    """On gfx942 vLLM writes the window in the platform's fp8, and the compressed entries in e4m3fn."""
    compressor, indexer = stock.compressor, stock.indexer
    return LayerCaches(
        stock.swa_cache_layer.kv_cache,
        compressor and CompressorCaches(compressor.state_cache.kv_cache, stock.kv_cache),
        indexer and CompressorCaches(indexer.compressor.state_cache.kv_cache, indexer.k_cache.kv_cache),
        window_fp8_dtype=current_platform.fp8_dtype(),
    )


def pages_for(length: int, block_size: int, most: int) -> int:
    """A power of two, so that few widths of table occur."""
    return min(1 << (max(length - 1, 0) // block_size).bit_length(), most)


def rows_of(stock: Any) -> int:
    window = get_forward_context().attn_metadata[stock.swa_cache_layer.prefix]
    return window.num_decode_tokens + window.num_prefill_tokens


class Step:
    """One layer's view of the step. Layers of one cache group share what has to be computed."""

    def __init__(self, stock: Any, positions: Tensor, has_drafts: bool) -> None:
        context = get_forward_context()
        self.stock, self.positions, self.metadata = stock, positions, context.attn_metadata
        self.window, self.rows = self.metadata[stock.swa_cache_layer.prefix], len(positions)
        self.requests = self.window.token_to_req_indices[: self.rows]
        self.is_in_graph = is_capturing(positions.device) and context.cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE
        # With drafts, one graph may be replayed for requests of other lengths.
        self.has_one_row_each = not has_drafts and not self.window.num_prefills and self.window.num_decodes == self.rows
        self._known = vars(context).setdefault("kernel_hal", {})

    def _once(self, key: Hashable, compute: Callable[[], T]) -> T:
        key = key, self.is_in_graph  # A graph must hold the launches that fill what it reads.
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def batch(self) -> Batch:
        stock, window = self.stock, self.window
        compression, indexing = {}, None
        if stock.compressor:
            compression[stock.compress_ratio] = self._compression(stock.compressor, stock.kv_cache)
        if stock.indexer:
            indexing = self._compression(stock.indexer.compressor, stock.indexer.k_cache.kv_cache)
        slots = window.slot_mapping[: self.rows], self._once(id(window), self._window_slots)
        return Batch(self.positions, self.positions, self.requests, *slots, window.block_size, compression, indexing)

    def _window_slots(self) -> Tensor:
        lists = self.window.decode_swa_indices, self.window.prefill_swa_indices
        parts = [slots[:, 0] for slots in lists if slots is not None and len(slots)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _compression(self, compressor: Any, cache: Tensor) -> Compression:
        state, entries = self.metadata[compressor.state_cache.prefix], self.metadata[compressor.k_cache_prefix]
        counts, places = self._once(id(entries), lambda: self._entries(entries, cache.shape[1]))
        slots = state.slot_mapping[: self.rows], entries.slot_mapping[: self.rows]
        return Compression(state.block_table, *slots, counts, places, (state.block_size, cache.shape[1]))

    def _entries(self, metadata: Any, page_size: int) -> tuple[Tensor, Tensor]:
        """Each row's count, and its page table if an indexer picks among them, or else its slots."""
        indexer, ratio, table = self.stock.indexer, self.stock.compress_ratio, metadata.block_table
        if indexer and self.has_one_row_each:
            return self.metadata[indexer.k_cache.prefix].decode.seq_lens.view(-1), table[: self.rows]
        if not self.window.num_prefills and getattr(metadata, "c128a_decode_topk_lens", None) is not None:
            return metadata.c128a_decode_topk_lens, metadata.c128a_global_decode_topk_indices[:, 0]
        if not self.is_in_graph:
            table = table[:, : pages_for(metadata.max_seq_len, page_size * ratio, table.shape[1])]
        if not indexer:
            table = (table[..., None] * page_size + torch.arange(page_size, out=table.new_empty(0))).flatten(1)
        return self._once(ratio, self._counts), table.index_select(0, self.requests)

    def _counts(self) -> Tensor:
        return ((self.positions + 1) // self.stock.compress_ratio * self.window.is_valid_token[: self.rows]).int()


def padding(stock: Any, caches: LayerCaches, rows: int, pages: int) -> Batch:
    """A step that stores and reads nothing, with the dtypes of a real one over `pages` pages of entries."""

    def full(value: int, *widths: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.full((rows, *widths), value, dtype=dtype, device=caches.window.device)

    positions, nowhere, compression = full(0, dtype=torch.int64), full(-1, dtype=torch.int64), {}
    if caches.compressor:
        sizes = caches.compressor.state.shape[1], caches.compressor.entries.shape[1]
        places = full(0, pages if caches.indexer else pages * sizes[1])
        compression[stock.compress_ratio] = Compression(full(0, 1), nowhere, nowhere, full(0), places, sizes)
    window = nowhere, full(-1, stock.window_size), caches.window.shape[1]
    return Batch(positions, positions, full(0), *window, compression)
