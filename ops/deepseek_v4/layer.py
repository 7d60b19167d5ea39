"""One layer of DeepSeek-V4, for prefill, decode and drafts alike. Every kernel that it runs is an op's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ops
from hal import ArgumentError
from ops.deepseek_v4.batch import Batch, Compression
from ops.deepseek_v4.caches import CompressorCaches, LayerCaches
from ops.deepseek_v4.config import SCORINGS, Config
from ops.deepseek_v4.overlap import side_by_side

Arguments = Mapping[str, Any]
"""An op's weights, which may be packed, and its options."""
_MOST_SCORES = 2**27
"""The indexer scores a long prefill in parts of 512 MB."""


class Compressor(NamedTuple):
    ape: Tensor
    norm_weight: Tensor


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Over a window of tokens, and the compressed entries: all of them, or those that an indexer picks."""

    config: Config
    cos_sin: Tensor
    down: Arguments
    """wq_a, then wkv."""
    up: Arguments
    """wq_b, then the indexer's, after q_norm."""
    kv_norm: Tensor
    sinks: Tensor
    wo_a: Arguments
    wo_b: Arguments
    compressor: Compressor | None = None
    indexer: Compressor | None = None
    projection: Arguments | None = None
    """In bf16: the compressor's wkv and wgate, then the indexer's, then weights_proj."""
    hadamard: bool = True
    """Whether the indexer's queries and keys are rotated before they are rounded. vLLM's are not."""

    def __call__(self, x: Tensor, batch: Batch, caches: LayerCaches) -> Tensor:
        q, picked = self._prepare(x, batch, caches)
        return self._project(self._attend(q, picked, batch, caches), batch)

    def _prepare(self, x: Tensor, batch: Batch, caches: LayerCaches) -> tuple[Tensor, Tensor | None]:
        """Writes every cache. Returns the queries, and the slots that the indexer picks."""
        self._check(batch, caches)
        if self.compressor is None:
            return self._queries(x, batch, caches)[0], None
        queries, head_weights = side_by_side(
            x, lambda: self._queries(x, batch, caches), lambda: self._compress(x, batch, caches)
        )
        q, index_q = queries
        return q, self._picked_slots(index_q, head_weights, batch, caches) if self.indexer else None

    def _attend(self, q: Tensor, picked: Tensor | None, batch: Batch, caches: LayerCaches) -> Tensor:
        compressed: dict[str, Any] = {}
        if self.compressor is not None and caches.compressor is not None:
            step = batch.compression[len(self.compressor.ape)]
            compressed = {
                "compressed_cache": caches.compressor.entries,
                "compressed_fp8_dtype": caches.compressed_fp8_dtype,
                "compressed_slots": step.entries if picked is None else picked,
                "compressed_lens": step.entry_counts if picked is None else None,
            }
        return ops.sparse_mla_decode(
            q,
            caches.window,
            batch.window_slots,
            softmax_scale=self.config.head_dim**-0.5,
            sinks=self.sinks,
            window_fp8_dtype=caches.window_fp8_dtype,
            **compressed,
        )

    def _project(self, o: Tensor, batch: Batch) -> Tensor:
        low_rank = ops.output_projection(o, batch.positions, self.cos_sin, **self.wo_a)
        return ops.linear_fp8(low_rank.flatten(1), **self.wo_b)

    def _check(self, batch: Batch, caches: LayerCaches) -> None:
        """A slot means nothing in pages of another size, and no op could tell."""
        ratio = len(self.compressor.ape) if self.compressor else 0
        if ratio and ratio not in batch.compression:
            raise ArgumentError(f"the batch has no page tables for ratio {ratio}")
        expected, got = [batch.window_page_size], [caches.window.shape[1]]
        for compressor, own in ((self.compressor, caches.compressor), (self.indexer, caches.indexer)):
            expected += batch.compression[ratio].page_sizes if compressor else ()
            got += [cache.shape[1] for cache in own or ()]
        if got != expected:
            raise ArgumentError(f"a layer of ratio {ratio}: expected caches with page sizes {expected}, got {got}")

    def _queries(self, x: Tensor, batch: Batch, caches: LayerCaches) -> tuple[Tensor, Tensor]:
        """Attention's and the indexer's. Also stores each token in the window."""
        config, heads = self.config, len(self.sinks)
        low_rank, kv = ops.linear_fp8(x, **self.down).split([config.q_lora_rank, config.head_dim], 1)
        q, index_q = ops.linear_fp8(low_rank, **self.up).tensor_split([heads * config.head_dim], 1)
        q = ops.qkv_prepare(
            q.unflatten(1, (heads, config.head_dim)),
            kv,
            batch.positions,
            self.cos_sin,
            caches.window,
            batch.window_slot,
            kv_weight=self.kv_norm,
            eps=config.rms_norm_eps,
            fp8_dtype=caches.window_fp8_dtype,
        )
        return q, index_q

    def _compress(self, x: Tensor, batch: Batch, caches: LayerCaches) -> Tensor:
        """Stores the entries that these tokens complete. Returns the weights of the indexer's heads."""
        assert self.projection is not None and self.compressor is not None
        rest = ops.gemm_bf16_fp32(x, **self.projection)
        step, fp8_dtype = batch.compression[len(self.compressor.ape)], caches.compressed_fp8_dtype
        rest = self._pool(rest, self.compressor, batch, step, caches.compressor, fp8_dtype=fp8_dtype)
        if self.indexer is None:
            return rest
        return self._pool(rest, self.indexer, batch, batch.indexing or step, caches.indexer, hadamard=self.hadamard)

    def _pool(
        self,
        projected: Tensor,
        compressor: Compressor,
        batch: Batch,
        step: Compression,
        caches: CompressorCaches | None,
        **options: Any,
    ) -> Tensor:
        """Returns the columns that are not this compressor's."""
        assert caches is not None
        width = compressor.ape.shape[1]
        kv, score, rest = projected.tensor_split([width, 2 * width], 1)
        state = caches.state, step.state_slot, step.state_table, batch.requests
        places = batch.positions, self.cos_sin, *state, caches.entries, step.entry_slot
        ops.compress_kv(kv, score, *compressor, *places, eps=self.config.rms_norm_eps, **options)
        return rest

    def _picked_slots(self, q: Tensor, head_weights: Tensor, batch: Batch, caches: LayerCaches) -> Tensor:
        assert self.indexer is not None and caches.indexer is not None
        config, step, keys = self.config, batch.compression[len(self.indexer.ape)], caches.indexer.entries
        q = q.unflatten(1, (config.index_n_heads, config.index_head_dim))
        query = ops.indexer_query(q, head_weights, batch.positions, self.cos_sin, hadamard=self.hadamard)
        key_pages, page_size = (batch.indexing or step).entries, keys.shape[1]

        def pick(q: Tensor, weights: Tensor, key_pages: Tensor, pages: Tensor, counts: Tensor) -> Tensor:
            scores = ops.indexer_logits(q, weights, keys, key_pages, counts)
            return ops.topk_transform(scores, counts, pages, k=config.index_topk, page_size=page_size).slots

        by_row = *query, key_pages, step.entries, step.entry_counts
        rows = max(_MOST_SCORES // (key_pages.shape[1] * page_size), 1)
        if len(q) <= rows:
            return pick(*by_row)
        return torch.cat([pick(*part) for part in zip(*(tensor.split(rows) for tensor in by_row), strict=True)])


@dataclass(frozen=True, kw_only=True)
class Experts:
    config: Config
    router: Arguments
    bias: Tensor | None = None
    table: Tensor | None = None
    """Each token's experts, in the layers that route by it."""
    shared_up: Arguments
    shared_down: Arguments
    routed: Arguments

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        shared, route = side_by_side(x, lambda: self._shared(x), lambda: self._route(x, batch))
        return ops.fused_moe(x, weights=route[0], ids=route[1], addend=shared, **self.routed)

    def _shared(self, x: Tensor) -> Tensor:
        return ops.linear_fp8(ops.linear_fp8(x, **self.shared_up), **self.shared_down)

    def _route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        scoring: Any = SCORINGS[self.config.scoring_func]
        return ops.moe_route(
            ops.gemm_bf16_fp32(x, **self.router),
            k=self.config.num_experts_per_tok,
            scoring=scoring,
            bias=self.bias,
            normalize=self.config.norm_topk_prob,
            scale=self.config.routed_scaling_factor,
            tokens=None if self.table is None else batch.tokens,
            table=self.table,
        )


class Streams(NamedTuple):
    """The arguments of `mhc_post`: the next sublayer mixes the last one's output in, as part of its own first op."""

    output: Tensor
    residual: Tensor
    post: Tensor
    comb: Tensor


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_mixer: Arguments
    attention: Attention
    experts_mixer: Arguments
    experts: Experts
    all_reduce: Callable[[Tensor], Tensor] | None = None
    """Sums a sublayer's output over the ranks that share it."""

    def __call__(self, streams: Streams | Tensor, batch: Batch, caches: LayerCaches) -> Streams:
        """The first layer gets the residual [M, n, H] alone."""
        streams = self._around(streams, self.attention_mixer, lambda x: self.attention(x, batch, caches))
        return self._around(streams, self.experts_mixer, lambda x: self.experts(x, batch))

    def _around(self, streams: Streams | Tensor, mixer: Arguments, sublayer: Callable[[Tensor], Tensor]) -> Streams:
        if isinstance(streams, Tensor):
            residual, (x, post, comb) = streams, ops.mhc_pre(streams, **mixer)
        else:
            residual, x, post, comb = ops.mhc_post_pre(*streams, **mixer)
        output = sublayer(x)
        return Streams(self.all_reduce(output) if self.all_reduce else output, residual, post, comb)
