"""The part `attention`: from the normed input to wo_b, over vLLM's own caches."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context

from ops.deepseek_v4 import LayerCaches, Pages
from ops.integrations._engine import checking, sites
from ops.integrations.vllm.v4 import check, ranks, step
from ops.integrations.vllm.v4.weights import Share, release


def _share(stock: Any, config: Any) -> Share:
    share, compressors = Share(config), {"attn.compressor": stock.compressor}
    share.add_linear("attn.wq_a attn.wkv", stock.fused_wqa_wkv, first=stock.q_lora_rank)
    for name in ("wq_b", "wo_a", "wo_b", "q_norm", "kv_norm"):
        share.add_linear(f"attn.{name}", getattr(stock, name))
    share["attn.attn_sink"] = stock.attn_sink.data[: stock.n_local_heads]
    if stock.indexer:
        share.add_linear("attn.indexer.wq_b", stock.indexer.wq_b)
        share.add_linear("attn.indexer.weights_proj", stock.indexer.weights_proj)
        compressors["attn.indexer.compressor"] = stock.indexer.compressor
    for name, compressor in compressors.items():
        if compressor:
            share.add_linear(f"{name}.wkv {name}.wgate", compressor.fused_wkv_wgate)
            share.add_linear(f"{name}.norm", compressor.norm)
            share[f"{name}.ape"] = compressor.ape.data
    return share


class RoutedAttention(nn.Module):
    """Takes the place of vLLM's module, which stays registered as the owner of the caches."""

    def __init__(self, stock: Any, config: Any, device: torch.device) -> None:
        super().__init__()
        sites.require_signature(stock.forward, ("positions", "hidden_states", "llama_4_scaling"))
        self.ratio = stock.compress_ratio if stock.compressor else 0
        self.has_drafts, self.block_size = config.speculative_config is not None, config.cache_config.block_size
        rotary = stock.rotary_emb
        rotary.cos_sin_cache = rotary.cos_sin_cache.float()  # In place, because the layers share it.
        attention = _share(stock, config).loader(device).attention("attn", self.ratio, rotary.cos_sin_cache)
        self.attention = dataclasses.replace(attention, hadamard=False)
        self.is_checked = checking.is_on()
        if self.is_checked:
            sites.require_signature(stock.forward_mqa, ("q", "kv", "positions", "output"))
            self.stock = stock
        else:
            vars(self)["stock"] = stock  # Not as a submodule, which vLLM would repack.
            release(stock)

    def forward(self, positions: Tensor, x: Tensor, _: None = None) -> Tensor:
        context = get_forward_context()
        if context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
            output = torch.empty_like(x)
            eager_break_during_capture(self._between_graphs)(positions, x, output)
        elif not isinstance(context.attn_metadata, dict):
            output = self._profile(positions, x)
        elif step.rows_of(self.stock) < len(x):
            output = torch.empty_like(x)
            self._between_graphs(positions, x, output)
        else:
            output = self._step(positions, x)
        return ranks.summed(output) if self.stock.wo_b.reduce_results else output

    def _between_graphs(self, positions: Tensor, x: Tensor, output: Tensor) -> None:
        """A piecewise graph is replayed for any mix of requests, and has rows beyond theirs."""
        rows = step.rows_of(self.stock) if isinstance(get_forward_context().attn_metadata, dict) else 0
        if rows:
            output[:rows] = self._step(positions[:rows], x[:rows])
        output[rows:] = 0

    def _step(self, positions: Tensor, x: Tensor) -> Tensor:
        batch, caches = step.Step(self.stock, positions, self.has_drafts).batch(), step.caches_of(self.stock)
        if self.is_checked:
            return check.attention(self.attention, self.stock, x, batch, caches)
        return self.attention(x, batch, caches)

    def _pages(self, length: int) -> int:
        return step.pages_for(length, self.block_size, -(-self.stock.max_model_len // self.block_size))

    def _profile(self, positions: Tensor, x: Tensor) -> Tensor:
        """vLLM measures a step's memory before there are caches, so this takes what the longest request would."""
        stock = self.stock
        if self.is_checked:
            stock(positions, x, None)  # It reserves its workspace now.
        pages = [Pages(1, stock.swa_cache_layer.block_size)]
        if self.ratio:
            pages += Pages(1, stock.compressor.state_cache.block_size), Pages(1, self.block_size // self.ratio)
        is_packed = stock.kv_cache_torch_dtype == torch.uint8
        caches = LayerCaches.allocate(self.attention.config, self.ratio, x.device, *pages, packed=is_packed)
        return self.attention(x, step.padding(stock, caches, len(x), self._pages(stock.max_model_len)), caches)

    @torch.inference_mode()
    def warm_up(self, rows: int, length: int) -> None:
        if length >= min(self.block_size, self.stock.max_model_len):
            caches = step.caches_of(self.stock)
            x = caches.window.new_zeros(rows, self.stock.hidden_size, dtype=torch.bfloat16)
            self.attention(x, step.padding(self.stock, caches, rows, self._pages(length)), caches)
