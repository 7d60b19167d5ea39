"""Hygon's FlashAttention. Its prefill over pages of 64 tokens, which waits for the device, is not imitated."""

import torch
from standin_kit import paged
from standin_kit.library import Library, require, require_contiguous

_library = Library("flash_attn", ImportError("libgalaxyhip.so.5: cannot open shared object file"))


@_library.function
def varlen_fwd_unified(
    q,
    k,
    v,
    cu_seqlens_q=None,
    *,
    max_seqlen_q=0,
    max_seqlen_k=0,
    seqused_k=None,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    block_table=None,
    out=None,
):
    require(q.shape[2] % 64 == 0 and q.shape[2] <= 512, f"UnSupport q.shape[-1]: {q.shape[2]}", AssertionError)
    require(causal and q.dtype == k.dtype, "the stand-in is causal, and has no fp8", NotImplementedError)
    paged.check_operands(q, k, v, block_table, seqused_k, cu_seqlens_q)
    require_contiguous(k=k, v=v)
    starts = cu_seqlens_q.tolist()
    if k.shape[1] == 64 and max_seqlen_q == 1:  # It reshapes q to one row for each request.
        require(len(q) == len(block_table), "shape is invalid for input")
        starts = list(range(len(q) + 1))
    else:
        require(k.shape[1] == 128, "a prefill over other pages than of 128 tokens", NotImplementedError)
    operands = q, k, v, block_table, seqused_k, starts, softmax_scale, window_size[0], max_seqlen_q
    paged.attend(out, *operands, tile=128, empty=torch.nan)
    return out if seqused_k.max() <= max_seqlen_k else out.fill_(torch.nan)


_library.hide_missing(globals())
