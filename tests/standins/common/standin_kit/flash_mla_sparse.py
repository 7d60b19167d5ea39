"""FlashMLA's sparse decode over DeepSeek-V4's and V3.2's packed caches, and its sparse prefill."""

import torch

from . import sparse
from .attention import VALUE_DIM
from .library import abort_unless, require, require_contiguous, require_dtype, require_shape
from .memory import is_vector_aligned

_BYTE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)


def _check_sink(attn_sink, heads):
    if attn_sink is not None:
        require_dtype(torch.float32, attn_sink=attn_sink)
        require_contiguous(attn_sink=attn_sink)
        require_shape("attn_sink", attn_sink, (heads,))


def _check_list(q, cache, indices, lengths):
    require(cache is not None and indices is not None, "an extra cache and its indices go together")
    require(cache.dtype in _BYTE_DTYPES, f"key cannot be {cache.dtype}")
    token_bytes = sparse.PACKED_BYTES if q.shape[3] == VALUE_DIM else sparse.V32_BYTES
    require_shape("k_cache", cache, (*cache.shape[:2], 1, token_bytes))
    require(cache.stride(3) == indices.stride(-1) == 1, "the last dimension must be contiguous")
    require(cache.stride(1) == token_bytes, "the whole block must be contiguous")
    require_dtype(torch.int32, indices=indices)
    require_shape("indices", indices, (*q.shape[:2], indices.shape[-1]))
    require(indices.shape[2] > 0 and indices.shape[2] % 64 == 0, "topk must be a positive multiple of 64")
    abort_unless(cache.data_ptr() % 16 == 0 and cache.stride(0) % 16 == 0, "misaligned address")
    if lengths is not None:
        require_dtype(torch.int32, topk_length=lengths)
        require_shape("topk_length", lengths, (len(q),))


def _without_fraction(scales):
    return (scales.view(torch.int32) & 0x7F800000).view(torch.float32)


def sparse_decoder(head_counts, bf16_error=AssertionError, is_blackwell=False):
    """For `flash_mla_core.decoder`. `bf16_error` is what a cache that is not packed raises."""
    read_scales = _without_fraction if is_blackwell else torch.Tensor.bfloat16

    def decode(q, main, extra, attn_sink, scale, is_fp8_kvcache, meta):
        lists = [main] if all(part is None for part in extra) else [main, extra]
        require(is_fp8_kvcache, "is_fp8_kvcache must be True when sparse attention is enabled", bf16_error)
        require_dtype(torch.bfloat16, q=q)
        batch, query_count, heads, head_dim = q.shape
        require(head_dim in (512, 576) and q.numel() and q.stride(3) == 1, "q must be [b > 0, s_q, h_q, 512 or 576]")
        is_bare = len(lists) == 1 and main[2] is None
        require(head_dim == 512 or is_bare or is_blackwell, "V3.2's cache takes no topk_length and no extra cache")
        page_stride_multiple = 16 if not is_blackwell else 576 if head_dim == 512 else sparse.V32_BYTES
        abort_unless(is_vector_aligned(q), "misaligned address")
        require(heads in head_counts, f"Unsupported h_q: {heads}")
        _check_sink(attn_sink, heads)
        for parts in lists:
            _check_list(q, *parts)
            require(parts[0].stride(0) % page_stride_multiple == 0, "stride_kv_block must be in whole tokens")

        if meta.tile_scheduler_metadata is None:
            counts = [torch.full((batch,), slots.shape[2]) if used is None else used for _, slots, used in lists]
            meta.tile_scheduler_metadata = torch.stack(counts, dim=1).int()
            meta.num_splits = torch.arange(batch + 1, dtype=torch.int32)
        out, lse = q.new_empty(batch, query_count, heads, VALUE_DIM), torch.empty(batch, query_count, heads)
        for request, counts in enumerate(meta.tile_scheduler_metadata.tolist()):
            for query in range(query_count):
                keys = [
                    sparse.rows_in(cache[:, :, 0], slots[request, query, :count], read_scales)
                    for (cache, slots, _), count in zip(lists, counts, strict=True)
                ]
                results = sparse.attend_with_sink(q[request, query], torch.cat(keys), scale, attn_sink)
                out[request, query], lse[request, query] = results
        return out, lse.transpose(1, 2)

    return decode


def sparse_prefill(head_counts):
    def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None):
        require_dtype(torch.bfloat16, q=q, kv=kv)
        require_dtype(torch.int32, indices=indices)
        tokens, heads, head_dim = q.shape
        require(head_dim in (512, 576) and d_v == 512, "Invalid d_qk or d_v")
        require(heads in head_counts, f"Unsupported h_q: {heads}")
        require_shape("kv", kv, (len(kv), 1, head_dim))
        require_shape("indices", indices, (tokens, 1, indices.shape[-1]))
        require(q.stride(2) == kv.stride(2) == indices.stride(2) == 1, "the last dimension must be contiguous")
        require(indices.shape[2] > 0 and indices.shape[2] % 128 == 0, "topk must be a positive multiple of 128")
        _check_sink(attn_sink, heads)
        abort_unless(is_vector_aligned(q) and is_vector_aligned(kv), "misaligned address")

        out, (peaks, lse) = q.new_empty(tokens, heads, d_v), torch.full((2, tokens, heads), -torch.inf)
        for token, (slots,) in enumerate(indices):
            slots = slots if topk_length is None else slots[: topk_length[token]]
            keys = sparse.rows_in(kv, slots[(slots >= 0) & (slots < len(kv))])
            out[token], lse[token] = sparse.attend_with_sink(q[token], keys, sm_scale, attn_sink)
            if len(keys):
                peaks[token] = (q[token].float() @ keys.T * sm_scale).amax(1)
        return out, peaks, lse

    return flash_mla_sparse_fwd
