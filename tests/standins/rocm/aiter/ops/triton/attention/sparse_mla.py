"""DeepSeek-V3.2's sparse attention on gfx950, over a bf16 cache or the 656-byte one."""

import torch
from standin_kit import sparse
from standin_kit.library import abort_unless, require

from aiter._library import ARCH, LATER, library, since


@since(LATER)
@library.function
def sparse_mla_fwd(
    q,
    kv_buffer,
    kv_indptr,
    kv_indices,
    softmax_scale,
    kv_scale=None,
    kv_lora_rank=512,
    qk_rope_head_dim=64,
    kv_splits=None,
    skip_reduce=False,
    has_invalid=False,
    dot_precision="bf16",
    q_scale=None,
    out=None,
    return_lse=False,
):
    is_plain = kv_scale is q_scale is None and dot_precision == "bf16" and not (skip_reduce or return_lse)
    require(is_plain and kv_lora_rank == 512, "the stand-in has only V3.2's call in bf16", NotImplementedError)
    require(q.dim() == 3 and ARCH == "gfx950", "needs q [b, h, d], on gfx950", AssertionError)
    require(q.dtype == torch.bfloat16, f"q cannot be {q.dtype}", ValueError)
    require(q.shape[2] == kv_lora_rank + qk_rope_head_dim, "q has the wrong width", AssertionError)
    layout = kv_buffer.dim(), kv_buffer.dtype, kv_buffer.shape[-1]
    require(layout in [(3, q.dtype, q.shape[2]), (3, torch.uint8, sparse.V32_BYTES)], "unknown cache", ValueError)
    require(kv_buffer.stride()[1:] == (kv_buffer.shape[2], 1), "rows must lie back to back", AssertionError)
    require(kv_indptr.numel() == len(q) + 1, "kv_indptr has the wrong size", AssertionError)
    abort_unless(q.stride(2) == 1 and kv_indptr[-1] <= kv_indices.numel(), "illegal memory access")
    if out is None:
        out = q.new_empty(*q.shape[:2], kv_lora_rank)
    require(out.shape[:2] == q.shape[:2] and out.dtype == q.dtype and out.stride(2) == 1, "bad out", AssertionError)

    for row, query in enumerate(q):
        slots = kv_indices.reshape(-1)[kv_indptr[row] : kv_indptr[row + 1]]
        abort_unless(has_invalid or (slots >= 0).all(), "illegal memory access: a hole")
        keys = sparse.rows_in(kv_buffer, slots.clamp(min=0), torch.Tensor.float)  # A hole is slot 0 at weight 0.
        values = sparse.attend_with_sink(query, keys[slots >= 0], softmax_scale, None)[0]
        unused = 0 * keys[slots < 0].sum() if (slots >= 0).any() else torch.nan  # No keys: not known to work.
        out[row, :, :kv_lora_rank] = values + unused
    return out, None


library.hide_missing(globals())
