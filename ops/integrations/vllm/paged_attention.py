"""The part `paged_attention`: the attention and the cache write of any model's grouped-query layers.

It takes over a layer's `AttentionImpl`, and keeps the backend's metadata builder and cache layout. So routed and stock
layers can share a cache, and checking mode has the backend's own kernels to compare with.
"""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention.attention import Attention
from vllm.platforms import current_platform

import ops
from ops._pages import is_slot, read
from ops.integrations._engine import checking, sites
from ops.integrations.vllm import v4
from ops.integrations.vllm.routing import Routing, logger, powers_of_two
from ops.integrations.vllm.site import ROUNDING

PART = "paged_attention"
_IMPLS = ("FlashAttentionImpl", "TritonAttentionImpl", "RocmAiterUnifiedAttentionImpl")
"""Those whose cache is [pages, kv_heads, page_size, 2 D], and whose metadata has a page table on the device."""
_FP8_CACHES = ("fp8", "fp8_e4m3")
_WITH_FP8_QUERIES = 1e-1  # The tolerance where vLLM rounds q and the softmax's weights to fp8, and we do not.
_FORWARD = ("layer", "query", "key", "value", "kv_cache", "attn_metadata", "output", "output_scale")


class RoutedAttention:
    def __init__(self, layer: Any) -> None:
        impl = layer.impl
        self.layer, self.is_fp8, self.is_checked = layer, layer.kv_cache_dtype in _FP8_CACHES, checking.is_on()
        self._forward, self._update = impl.forward, impl.do_kv_cache_update
        self._quantise, layer.query_quant = layer.query_quant, None
        impl.forward, impl.do_kv_cache_update = self.forward, self.update

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        stored = kv_cache.view(current_platform.fp8_dtype()) if self.is_fp8 else kv_cache
        return stored.transpose(1, 2).split(self.layer.head_size, dim=3)

    def _scales(self) -> dict[str, Tensor]:
        return {"k_scale": self.layer._k_scale, "v_scale": self.layer._v_scale} if self.is_fp8 else {}

    def _attend(self, q: Tensor, kv_cache: Tensor, pages: tuple[Tensor, Tensor, Tensor], out: Tensor) -> None:
        impl = self.layer.impl
        before, _ = impl.sliding_window
        options = {"softmax_scale": impl.scale, "window": None if before < 0 else before + 1, "sinks": impl.sinks}
        ops.paged_attention(q, *self._caches(kv_cache), *pages, **options, **self._scales(), out=out)

    def _stock(self, query: Tensor, *others: Any, **options: Any) -> Tensor:
        if self._quantise is not None:
            query = self._quantise(query.flatten(1), self.layer._q_scale)[0].view(query.shape)
        return self._forward(self.layer, query, *others, **options)

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor, step: Any, **options: Any
    ) -> Tensor:
        output = options["output"]
        if step is None:  # vLLM is measuring memory, and has no caches yet.
            return output.zero_()
        if step.causal is not True:
            logger.warning_once("kernel-hal: steps whose attention is not causal stay stock")
            return self._stock(query, key, value, kv_cache, step, **options)
        rows = step.num_actual_tokens
        self._attend(query[:rows], kv_cache, (step.block_table, step.seq_lens, step.query_start_loc), output[:rows])
        if self.is_checked:
            stock = self._stock(query, key, value, kv_cache, step, output=torch.zeros_like(output))
            tolerance = ROUNDING if self._quantise is None else _WITH_FP8_QUERIES
            checking.compare(PART, output[:rows], stock[:rows], tolerance)
        return output

    def update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        caches = self._caches(kv_cache)
        write = functools.partial(ops.kv_cache_write, key[: len(slots)], value[: len(slots)], *caches, slots)
        write(**self._scales())
        if self.is_checked:
            kept = slots[is_slot(slots, caches[0])]
            ours = [read(cache, kept) for cache in caches]
            self._update(layer, key, value, kv_cache, slots)
            checking.compare("kv_cache_write", ours, [read(cache, kept) for cache in caches], ROUNDING)
            write(**self._scales())

    def warm_up(self, config: Any) -> None:
        """vLLM's own dummy steps mostly skip the attention. These have no tokens, and write no slot."""
        layer, scheduler = self.layer, config.scheduler_config
        kv_cache = layer.kv_cache
        ints = functools.partial(torch.zeros, dtype=torch.int32, device=kv_cache.device)
        width = -(-config.model_config.max_model_len // kv_cache.shape[2])
        sizes = powers_of_two(scheduler.max_num_batched_tokens), powers_of_two(scheduler.max_num_seqs)
        for rows, requests in itertools.product(*sizes):
            q = kv_cache.new_zeros(rows, layer.num_heads, layer.head_size, dtype=layer.dtype)
            self._attend(q, kv_cache, (ints(requests, width), ints(requests), ints(requests + 1)), torch.empty_like(q))
            k = q[:, : layer.num_kv_heads]
            ops.kv_cache_write(k, k, *self._caches(kv_cache), ints(rows).long() - 1, **self._scales())


def _obstacle(layer: Any, config: Any) -> str | None:
    impl, passes = layer.impl, config.compilation_config.pass_config
    if type(impl).__name__ not in _IMPLS or getattr(impl, "_shuffle_kv_layout", False):
        hint = "" if current_platform.is_cpu() else "; choose --attention-backend TRITON_ATTN"
        return f"backend {layer.attn_backend.get_name()} has a cache or metadata of its own{hint}"
    obstacles = {
        f"layers of class {type(layer).__name__}": type(layer).forward is not Attention.forward,
        "encoder and cross attention": layer.attn_type != "decoder",
        f"a KV cache in {layer.kv_cache_dtype}": layer.kv_cache_dtype not in _FP8_CACHES
        and layer.kv_cache_torch_dtype != layer.dtype,
        "heads of more than 256 values": layer.head_size > 256,
        "values of another width than the keys": layer.head_size_v != layer.head_size,
        "ALiBi": impl.alibi_slopes is not None,
        "a soft cap on the logits": impl.logits_soft_cap,
        "chunks with lookback": getattr(impl, "chunk_lookback", -1) > -1,
        "a prefix that is not causal": layer.use_mm_prefix,
        "a window that keeps the prompt": config.model_config.rswa_window is not None,
        "context parallelism": impl.dcp_world_size > 1 or impl.pcp_world_size > 1,
        "attention fused with quantisation": passes.fuse_attn_quant,
        "queries that the model quantises itself": layer.kv_cache_dtype in _FP8_CACHES
        and impl.supports_quant_query_input
        and layer.query_quant is None,
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def route(routing: Routing, model: nn.Module) -> None:
    layers, routed = [module for module in model.modules() if isinstance(module, Attention)], []
    if not (layers or routing.has_reached_draft or v4.backbone_of(model)):
        routing.summary.stock(PART, "the model has no grouped-query attention")
    for layer in layers:
        if obstacle := _obstacle(layer, routing.config):
            routing.summary.stock(PART, obstacle)
            continue
        sites.require_signature(layer.impl.forward, (*_FORWARD, "output_block_scale"))
        sites.require_signature(layer.impl.do_kv_cache_update, ("layer", "key", "value", "kv_cache", "slot_mapping"))
        routed.append(RoutedAttention(layer))
    if routed:
        routing.prepare(["paged_attention", "kv_cache_write"])
        routing.summary.routed(PART, f"{len(routed)} layers")
        kinds = {
            (repr(each.layer), each.layer.impl.sliding_window, each.is_fp8, each.layer.has_sink): each
            for each in routed
        }
        routing.warm_ups += [functools.partial(each.warm_up, routing.config) for each in kinds.values()]
