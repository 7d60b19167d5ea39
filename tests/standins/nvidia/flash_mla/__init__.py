"""DeepSeek's FlashMLA on a 132-SM Hopper. Dense head dim 512 passes the API check, then ends the process."""

import torch
from standin_kit import flash_mla_core, flash_mla_sparse, sparse
from standin_kit.library import Library, abort_unless, require, require_dtype, require_shape
from standin_kit.memory import is_vector_aligned

__version__ = "1.0.0"
_library = Library("flash_mla", ImportError("libcudart.so.13: cannot open shared object file"))
_SPARSE_HEADS = (64, 128)

get_mla_metadata = _library.function(flash_mla_core.get_mla_metadata)
flash_mla_with_kvcache = _library.function(
    flash_mla_core.decoder(
        multiprocessors=132,
        query_rows_per_block=64,
        compiled_head_dims=(576,),
        sparse_decode=flash_mla_sparse.sparse_decoder(_SPARSE_HEADS),
    )
)


@_library.function
def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None):
    require_dtype(torch.bfloat16, q=q, kv=kv)
    require_dtype(torch.int32, indices=indices)
    tokens, heads, head_dim = q.shape
    require(head_dim in (512, 576) and d_v == 512, "Invalid d_qk or d_v")
    require(heads in _SPARSE_HEADS, f"Unsupported h_q: {heads}")
    require_shape("kv", kv, (len(kv), 1, head_dim))
    require_shape("indices", indices, (tokens, 1, indices.shape[-1]))
    require(q.stride(2) == kv.stride(2) == indices.stride(2) == 1, "the last dimension must be contiguous")
    require(indices.shape[2] > 0 and indices.shape[2] % 128 == 0, "Assertion `params.topk % (2*B_TOPK) == 0` failed")
    flash_mla_sparse.check_sink(attn_sink, heads)
    abort_unless(is_vector_aligned(q) and is_vector_aligned(kv), "misaligned address")

    out, (peaks, lse) = q.new_empty(tokens, heads, d_v), torch.full((2, tokens, heads), -torch.inf)
    for token, (slots,) in enumerate(indices):
        slots = slots if topk_length is None else slots[: topk_length[token]]
        keys = sparse.rows_in(kv, slots[(slots >= 0) & (slots < len(kv))])
        out[token], lse[token] = sparse.attend_with_sink(q[token], keys, sm_scale, attn_sink)
        if len(keys):
            peaks[token] = (q[token].float() @ keys.T * sm_scale).amax(1)
    return out, peaks, lse


_library.hide_missing(globals())
