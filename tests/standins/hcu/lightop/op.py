"""The native extension. Each top-k takes its own K and no other."""

import torch
from standin_kit import rotary, rows, sparse
from standin_kit.library import require, require_contiguous, require_dtype
from standin_kit.memory import strided_rows

from ._library import library
from ._native import transform


@library.function
def topk_transform_512(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices, /):
    transform(512, scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


@library.function
def topk_transform_1024(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices, /):
    transform(1024, scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


@library.function
def quantize_nope_fp8_rope_bf16_pack_store(k_bf16, buf, loc, page_size, eps, /):
    require_dtype(torch.bfloat16, k_bf16=k_bf16)
    require_dtype(torch.uint8, buf=buf)
    require_contiguous(buf=buf)
    require(buf.dim() == 2 and buf.shape[1] >= page_size * sparse.PACKED_BYTES, "buf page is too small")
    for row, slot in zip(k_bf16, loc.tolist(), strict=True):  # No slot is checked, not even -1.
        sparse.store_packed(buf, slot, row, page_size, eps)


def _insert(q, kv, weight, k_cache, slots, positions, cos_sin, eps, page_size):
    require_contiguous(q=q)
    require_dtype(torch.int64, position_ids=positions)
    require_dtype(torch.float32, cos_sin_cache=cos_sin)
    require_dtype(torch.uint8, k_cache=k_cache)
    require(q.dtype == kv.dtype and q.dtype in rows.HALF_DTYPES, "q and kv dtype must match")
    require((q.shape[2], kv.shape[1], cos_sin.shape[1]) == (512, 512, 64), "q shape [N, H, 512]")
    angles = rotary.table_rows(cos_sin, positions, 64).chunk(2, 1)
    q.copy_(rotary.turned(rows.rms_norm(q, torch.ones(()), eps), *angles))
    keys = strided_rows(kv) if weight is None else rows.rms_norm(strided_rows(kv), weight, eps).to(kv.dtype)
    for row, slot in zip(rotary.turned(keys[:, None], *angles)[:, 0].to(kv.dtype), slots.tolist(), strict=True):
        if slot >= 0:  # One past the cache is written.
            sparse.store_packed(k_cache, slot, row, page_size, 1e-4)


@library.function
def fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(q, kv, k_cache, slot_mapping, *rest):
    require_dtype(torch.int64, slot_mapping=slot_mapping)
    _insert(q, kv, None, k_cache, slot_mapping, *rest)


@library.function
def fused_deepseek_v4_qnorm_rope_kvnorm_rope_quant_insert_int32(q, kv, kv_norm_weight, k_cache, slot_mapping, *rest):
    require_dtype(torch.int32, slot_mapping=slot_mapping)
    _insert(q, kv, kv_norm_weight, k_cache, slot_mapping, *rest)


library.hide_missing(globals())
