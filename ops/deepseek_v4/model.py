"""The layers between the embedding and the head."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

import ops
from ops.deepseek_v4.batch import Batch
from ops.deepseek_v4.caches import LayerCaches
from ops.deepseek_v4.config import Config
from ops.deepseek_v4.layer import Arguments, Layer, Streams

OPS = (
    *("mhc_pre", "mhc_post_pre", "mhc_post", "hc_head", "rms_norm", "gemm_bf16_fp32", "linear_fp8"),
    *("qkv_prepare", "compress_kv", "indexer_query", "indexer_logits", "topk_transform", "sparse_mla_decode"),
    *("output_projection", "moe_route", "fused_moe"),
)
"""For `hal.prepare`."""


@dataclass(frozen=True, kw_only=True)
class Model:
    config: Config
    max_length: int
    embedding: Tensor
    layers: Sequence[Layer]
    head_mixer: Arguments
    norm: Tensor
    head: Arguments

    def __call__(self, batch: Batch, caches: Sequence[LayerCaches]) -> Tensor:
        """The hidden states [M, H] that `logits` takes."""
        streams: Streams | Tensor = self.embedding[batch.tokens[:, None].expand(-1, self.config.hc_mult)]
        for layer, own in zip(self.layers, caches, strict=True):
            streams = layer(streams, batch, own)
        return self.collapse(ops.mhc_post(*streams))

    def collapse(self, residual: Tensor) -> Tensor:
        return ops.rms_norm(ops.hc_head(residual, **self.head_mixer), self.norm, eps=self.config.rms_norm_eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return ops.gemm_bf16_fp32(hidden, **self.head)
