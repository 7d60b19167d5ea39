"""FlashMLA's sparse decode over DeepSeek-V4's caches."""

import torch

from . import sparse
from .attention import VALUE_DIM
from .library import abort_unless, require, require_contiguous, require_dtype, require_shape
from .memory import is_vector_aligned

_BYTE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)


def check_sink(attn_sink, heads):
    if attn_sink is not None:
        require_dtype(torch.float32, attn_sink=attn_sink)
        require_contiguous(attn_sink=attn_sink)
        require_shape("attn_sink", attn_sink, (heads,))


def _check_list(q, cache, indices, lengths, is_packed):
    require(cache is not None and indices is not None, "an extra cache and its indices go together")
    require(cache.dtype in (_BYTE_DTYPES if is_packed else (torch.bfloat16,)), f"key cannot be {cache.dtype}")
    width = sparse.PACKED_BYTES if is_packed else VALUE_DIM
    require_shape("k_cache", cache, (*cache.shape[:2], 1, width))
    require(cache.stride(3) == indices.stride(-1) == 1, "the last dimension must be contiguous")
    require(cache.stride(1) == width, "the whole block must be contiguous")
    require_dtype(torch.int32, indices=indices)
    require_shape("indices", indices, (*q.shape[:2], indices.shape[-1]))
    require(indices.shape[2] > 0 and indices.shape[2] % 64 == 0, "topk must be a positive multiple of 64")
    abort_unless(cache.data_ptr() % 16 == 0 and cache.stride(0) * cache.element_size() % 16 == 0, "misaligned address")
    if lengths is not None:
        require_dtype(torch.int32, topk_length=lengths)
        require_shape("topk_length", lengths, (len(q),))


def sparse_decoder(head_counts, check_bf16=None):
    """For `flash_mla_core.decoder`. A build that also reads bf16 caches gives its checks for those."""

    def decode(q, main, extra, attn_sink, scale, is_fp8_kvcache, meta):
        lists = [main] if all(part is None for part in extra) else [main, extra]
        is_packed = not (check_bf16 and main[0].dtype == torch.bfloat16)
        require(is_fp8_kvcache == is_packed, f"is_fp8_kvcache must be {is_packed} for this cache", AssertionError)
        require_dtype(torch.bfloat16, q=q)
        batch, query_count, heads, head_dim = q.shape
        require(head_dim != 576, "the stand-in has no V3.2 cache", NotImplementedError)
        require(head_dim == VALUE_DIM and q.numel() and q.stride(3) == 1, "q must be [b > 0, s_q, h_q, 512]")
        abort_unless(is_vector_aligned(q), "misaligned address")
        if is_packed:
            require(heads in head_counts, f"Unsupported h_q: {heads}")
        else:
            check_bf16(q, lists)
        check_sink(attn_sink, heads)
        for parts in lists:
            _check_list(q, *parts, is_packed)

        if meta.tile_scheduler_metadata is None:
            counts = [torch.full((batch,), slots.shape[2]) if used is None else used for _, slots, used in lists]
            meta.tile_scheduler_metadata = torch.stack(counts, dim=1).int()
            meta.num_splits = torch.arange(batch + 1, dtype=torch.int32)
        out, lse = torch.empty_like(q), torch.empty(batch, query_count, heads)
        for request, counts in enumerate(meta.tile_scheduler_metadata.tolist()):
            for query in range(query_count):
                keys = [
                    sparse.rows_in(cache[:, :, 0], slots[request, query, :count])
                    for (cache, slots, _), count in zip(lists, counts, strict=True)
                ]
                results = sparse.attend_with_sink(q[request, query], torch.cat(keys), scale, attn_sink)
                out[request, query], lse[request, query] = results
        return out, lse.transpose(1, 2)

    return decode
