"""TRT-LLM's paged attention for Blackwell. It loads whole tiles of 128 tokens, and has no result for no tokens."""

import torch
from standin_kit import paged
from standin_kit.library import abort_unless, architecture, require, require_contiguous


def attend(
    query,
    kv_cache,
    starts,
    most_queries,
    longest,
    *,
    block_tables,
    seq_lens,
    out,
    bmm1_scale,
    bmm2_scale,
    window_left=-1,
    sinks=None,
    kv_layout="HND",
    enable_pdl=None,
):
    require(architecture("sm90") in ("sm100", "sm103"), "Unsupported architecture")
    k, v = (cache if kv_layout == "NHD" else cache.transpose(1, 2) for cache in kv_cache)
    paged.check_operands(query, k, v, block_tables, seq_lens, starts)
    require(query.shape[2] in (64, 128, 256) and k.shape[1] in (16, 32, 64), "Missing TRTLLM-GEN kernel")
    require(sinks is None or sinks.dtype == torch.float32, "attention_sinks must be a float tensor")
    require_contiguous(block_tables=block_tables, out=out)
    abort_unless(k.stride() == v.stride() and seq_lens.max() <= longest, "illegal memory access")
    operands = query, k, v, block_tables, seq_lens, starts.tolist(), bmm1_scale, window_left, most_queries
    return paged.attend(out.fill_(torch.nan), *operands, sinks=sinks, tile=128, empty=torch.nan).mul_(bmm2_scale)
