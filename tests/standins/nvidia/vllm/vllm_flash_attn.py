"""vLLM's FlashAttention 3, which adds `out` and sinks. Its default is FlashAttention 2, which is not imitated."""

import torch
from standin_kit.library import Library, require
from standin_kit.paged import flash_attention_3

_library = Library("vllm", ImportError("vllm.vllm_flash_attn requires the CUDA flash attention extensions"))


@_library.torch_op("_vllm_fa3_C", "Tensor q")
def fwd(q):
    raise NotImplementedError("only flash_attn_varlen_func is imitated")


@_library.function
def flash_attn_varlen_func(
    q,
    k,
    v,
    max_seqlen_q,
    cu_seqlens_q,
    max_seqlen_k,
    *,
    seqused_k,
    softmax_scale,
    block_table,
    out,
    causal=False,
    window_size=(-1, -1),
    fa_version=2,
    s_aux=None,
):
    require(fa_version == 3, "FlashAttention 2", NotImplementedError)
    require(s_aux is None or (s_aux.dtype == torch.bfloat16 and len(s_aux) <= 64), "s_aux: bf16, at most 64 heads")
    operands = q, k, v, block_table, seqused_k, cu_seqlens_q
    flash_attention_3(out, *operands, softmax_scale, causal, window_size, max_seqlen_q, s_aux)
    return out if seqused_k.max() <= max_seqlen_k else out.fill_(torch.nan)


_library.hide_missing(globals())
