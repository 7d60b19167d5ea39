"""Paged attention for prefill and decode. It reads the page table in whole tiles, without a mask."""

import torch
from standin_kit import paged
from standin_kit.library import abort_unless, require

from aiter._library import ARCH, library

_FP8 = torch.float8_e4m3fnuz if ARCH == "gfx942" else torch.float8_e4m3fn


@library.function
def unified_attention(
    q,
    k,
    v,
    out,
    cu_seqlens_q,
    max_seqlen_q,
    seqused_k,
    max_seqlen_k,
    softmax_scale,
    causal,
    window_size,
    block_table,
    softcap,
    q_descale,
    k_descale,
    v_descale,
    *,
    sinks=None,
):
    require(causal, "Only causal attention is supported", AssertionError)
    require(softcap == 0 and q_descale is None, "the stand-in has no softcap or fp8 q", NotImplementedError)
    require(k.dtype in (q.dtype, _FP8), "type not supported in this architecture", ValueError)
    paged.check_operands(q, k, v, block_table, seqused_k, cu_seqlens_q)
    # With one query at most it takes row i for request i's. Otherwise it searches, and finds request -1 for padding.
    starts = list(range(len(seqused_k) + 1)) if max_seqlen_q == 1 else cu_seqlens_q.tolist()
    abort_unless(starts[0] == 0, "illegal memory access: a row before the first request")
    if k_descale is not None:  # One value of each, whatever their shape.
        k, v = k.float() * k_descale.flatten()[0], v.float() * v_descale.flatten()[0]
    operands = q, k, v, block_table, seqused_k, starts, softmax_scale, window_size[0], max_seqlen_q
    paged.attend(out, *operands, sinks=sinks, tile=64, empty=torch.nan)


library.hide_missing(globals())
