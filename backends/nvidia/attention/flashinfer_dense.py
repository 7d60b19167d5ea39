"""`mla_decode` on the TRT-LLM kernels that FlashInfer has for Blackwell."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import require, within_int32
from backends.common.paged_attention import whole_tiles
from backends.nvidia.runtime import ahead_of_triton_if, flashinfer_pdl

WORKSPACE_BYTES = 128 * 2**20  # What its documentation asks for. It does not check the size.
# Not measured on Blackwell. On Hopper, `hal bench mla_decode` has FlashMLA far ahead of Triton only with many heads.
_LEADS_FROM_HEADS, _LEADS_FROM_TOKENS = 64, 2**15


def takes(
    platform: hal.Platform, q: Tensor, kv_cache: Tensor, page_table: Tensor, _: Tensor, *, v_dim: int, **options: Any
) -> str | None:
    return require(
        (q.dtype == kv_cache.dtype == torch.bfloat16, "q and kv_cache both bf16"),
        (options["q_scale"] is None and options["kv_scale"] is None, "no q_scale or kv_scale"),
        (q.shape[1] == 1 and q.shape[2] in (8, 16, 32, 64, 128), "one query, of 8, 16, 32, 64 or 128 heads"),
        (q.shape[3] == 576 and v_dim == 512, "D = 576 and v_dim = 512"),
        (kv_cache.shape[1] in (32, 64), "pages of 32 or 64 tokens"),
        (len(kv_cache) and 0 < page_table.shape[1] < 2**24, "at least one page, and fewer than 2^24 a request"),
        (options["max_splits"] is None, "max_splits=None: it has no control over its splits"),
        (options["softmax_scale"] > 0, "a positive softmax_scale"),
        within_int32(q),
    )


def priority(platform: hal.Platform, q: Tensor, kv_cache: Tensor, page_table: Tensor, *_: Tensor, **__: Any) -> int:
    tokens = page_table.numel() * kv_cache.shape[1]
    return ahead_of_triton_if(q.shape[2] >= _LEADS_FROM_HEADS and tokens >= _LEADS_FROM_TOKENS, 100)


def decode(lib: SimpleNamespace, *tensors: Tensor, softmax_scale: float, out: Tensor, **_: Any) -> None:
    q, kv_cache, page_table, seq_lens = tensors
    longest = page_table.shape[1] * kv_cache.shape[1]
    lengths, counters = seq_lens.clamp(1, longest), max(len(q) * q.shape[2], lib.platform.num_sms) + 8
    lib.decode(
        q,
        kv_cache,
        q.new_empty(WORKSPACE_BYTES, dtype=torch.uint8),
        qk_nope_head_dim=128,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        block_tables=whole_tiles(page_table, lengths, kv_cache),
        seq_lens=lengths,
        max_seq_len=longest,
        out=out,
        bmm1_scale=softmax_scale,
        enable_pdl=flashinfer_pdl(lib),
        backend="trtllm-gen",
        multi_ctas_kv_counter_buffer=q.new_zeros(4 * counters, dtype=torch.uint8),
    )
    out.masked_fill_((seq_lens <= 0)[:, None, None, None], 0)  # It has no result for an empty request.
