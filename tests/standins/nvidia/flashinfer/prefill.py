import torch
from standin_kit.library import abort_unless, require_dtype

from ._library import library
from ._trtllm_attention import attend


@library.function
def trtllm_batch_context_with_kv_cache(
    query, kv_cache, workspace_buffer, *, max_q_len, max_kv_len, batch_size, cum_seq_lens_q, cum_seq_lens_kv, **keywords
):
    require_dtype(torch.int32, cum_seq_lens_kv=cum_seq_lens_kv)
    abort_unless(len(cum_seq_lens_q) == len(cum_seq_lens_kv) == batch_size + 1, "illegal memory access: batch_size")
    return attend(query, kv_cache, cum_seq_lens_q, max_q_len, max_kv_len, **keywords)


library.hide_missing(globals())
