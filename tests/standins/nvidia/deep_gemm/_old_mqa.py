"""The MQA logits API up to sgl-deep-gemm 0.1."""

import torch
from standin_kit.library import require

from ._attention import paged_logits, ragged_logits, without_scales
from ._library import library


@library.function
def fp8_mqa_logits(q, kv, weights, ks, ke, clean_logits=False, max_seqlen_k=0):
    return ragged_logits(q, kv, weights, ks, ke, clean_logits, max_seqlen_k)


@library.function
def fp8_fp4_mqa_logits(q, kv, weights, ks, ke, clean_logits=False, max_seqlen_k=0, logits_dtype=torch.float32):
    return ragged_logits(without_scales(q), kv, weights, ks, ke, clean_logits, max_seqlen_k).to(logits_dtype)


def _require_unclean(clean_logits):
    require(isinstance(clean_logits, bool), "clean_logits must be a bool", TypeError)
    require(not clean_logits, "clean_logits needs 1-D context_lens, which are refused")


@library.function
def fp8_paged_mqa_logits(
    q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits=False, indices=None
):
    _require_unclean(clean_logits)
    return paged_logits(q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, indices)


@library.function
def fp8_fp4_paged_mqa_logits(
    q,
    kv_cache,
    weights,
    context_lens,
    block_table,
    schedule_meta,
    max_context_len,
    clean_logits=False,
    logits_dtype=torch.float32,
    indices=None,
):
    _require_unclean(clean_logits)
    paging = context_lens, block_table, schedule_meta, max_context_len, indices
    return paged_logits(without_scales(q), kv_cache, weights, *paging).to(logits_dtype)


library.hide_missing(globals())
