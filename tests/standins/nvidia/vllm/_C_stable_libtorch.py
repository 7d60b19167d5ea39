import torch
from standin_kit import engine_cache, rotary, rows
from standin_kit.library import Library, require, require_contiguous, require_dtype, require_shape

_library = Library("vllm", ImportError("libcudart.so.13: cannot open shared object file"))


@_library.torch_op(
    "_C",
    "Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, Tensor cos_sin_cache, bool is_neox, "
    "int rope_dim_offset=0, bool inverse=False",
)
def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox, rope_dim_offset=0, inverse=False):
    require(key is None and query.dim() == 3, "the stand-in has a query [M, heads, D]", NotImplementedError)
    require_dtype(torch.int64, positions=positions)
    require_contiguous(cos_sin_cache=cos_sin_cache, positions=positions, query=query[0, 0])
    require(query.shape[2] == head_size >= rope_dim_offset + cos_sin_cache.shape[1], "the head is too small")
    query.copy_(rotary.turned_by(query, cos_sin_cache, positions, not is_neox, rope_dim_offset, -1 if inverse else 1))


@_library.torch_op(
    "_C",
    "Tensor q_in, Tensor kv, Tensor(a!) k_cache, Tensor slot_mapping, Tensor position_ids, Tensor cos_sin_cache, "
    "int q_head_padded, float eps, int cache_block_size",
    returns="Tensor",
)
def fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(q, kv, cache, slots, positions, cos_sin, heads, eps, page_size):
    """kv comes normed. It is rounded before it is quantised, and its last 64 values are stored in its own dtype."""
    require_contiguous(q_in=q, kv=kv, cos_sin_cache=cos_sin)
    require_dtype(torch.int64, slot_mapping=slots, position_ids=positions)
    require_dtype(torch.uint8, k_cache=cache)
    require_shape("kv", kv, (len(q), 512))
    require(q.dtype == kv.dtype and q.dtype in rows.HALF_DTYPES, "q_in and kv dtype must match")
    require(cos_sin.shape[1] == 64, "cos_sin_cache shape [max_pos, 64]")
    require(heads in (8, 16, 32, 64, 128) and heads >= q.shape[1], f"unsupported num_heads_q_padded={heads}")
    keys = rotary.turned_by(kv[:, None], cos_sin, positions)[:, 0].to(kv.dtype)
    engine_cache.write_packed(keys.float(), cache, slots, page_size, kv.dtype)
    turned = rotary.turned_by(rows.rms_norm(q, torch.ones(()), eps), cos_sin, positions).to(q.dtype)
    return torch.nn.functional.pad(turned, (0, 0, 0, heads - q.shape[1]))
