import torch
from standin_kit import mqa
from standin_kit.library import abort_unless, is_newer, require, require_contiguous, require_dtype, require_shape

from ._library import ARCH, library

_PAGE_SIZES = (4, 8, 16, 32, 64) if is_newer("lightop") else (64,)


@library.function
def paged_mqa_logits(
    q, fused_kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits=True
):
    batch, next_n, heads, depth = q.shape
    require(next_n == 1 and schedule_meta is None, "the stand-in has one plain kernel", NotImplementedError)
    require(ARCH in ("gfx936", "gfx938"), "Unsupported device configuration")
    require(heads in (32, 64) and depth == 128, "unsupported head size")
    require_dtype(torch.float8_e4m3fn, q=q)
    require_dtype(torch.uint8, fused_kv_cache=fused_kv_cache)
    require_dtype(torch.float32, weights=weights)
    require_dtype(torch.int32, context_lens=context_lens, block_table=block_table)
    require_contiguous(q=q, weights=weights, context_lens=context_lens)
    require_shape("context_lens", context_lens, (batch,))  # DeepGEMM wants two dimensions.
    require(fused_kv_cache.shape[1] in _PAGE_SIZES, "unsupported block_kv size")
    require_shape("fused_kv_cache", fused_kv_cache, (*fused_kv_cache.shape[:2], 1, depth + 4))
    require(fused_kv_cache.stride()[1:] == (depth + 4, depth + 4, 1), "a page must be contiguous")
    abort_unless(max_context_len > 0, "invalid configuration argument: empty grid")
    out = mqa.padded_output(batch, max_context_len, multiple=64)
    if clean_logits:
        out.fill_(-torch.inf)
    for row, length in enumerate(context_lens.tolist()):
        abort_unless(length <= max_context_len, "illegal memory access: a length past the logits")
        out[row, :length] = mqa.paged_logits(q[row, 0], weights[row], fused_kv_cache, block_table, row, length)
    return out


@library.function
def mqa_logits(Q, K, Weights, ks, ke, kv_scale=None, clean_logit=True, D_out=None):
    require(clean_logit and D_out is None and kv_scale is not None, "the stand-in has one form", NotImplementedError)
    require(Q.shape[1] in (1, 2, 4, 8, 16, 32, 64, 128) and Q.shape[2] == 128, "unsupported head size", AssertionError)
    require(ARCH == "gfx938", "fp8 needs gfx938")
    require_dtype(torch.float8_e4m3fn, Q=Q, K=K)
    require_dtype(torch.int32, ks=ks, ke=ke)
    require_contiguous(Q=Q, K=K, kv_scale=kv_scale)
    return mqa.ranged_logits(Q, Weights, K, kv_scale.flatten(), ks, ke)


library.hide_missing(globals())
