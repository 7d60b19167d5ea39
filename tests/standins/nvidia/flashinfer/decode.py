import torch
from standin_kit.library import require

from ._library import library
from ._trtllm_attention import attend


@library.function
def trtllm_batch_decode_with_kv_cache(query, kv_cache, workspace_buffer, *, max_seq_len, backend="auto", **keywords):
    require(backend == "trtllm-gen", "the stand-in has one backend", NotImplementedError)
    return attend(query, kv_cache, torch.arange(len(query) + 1, dtype=torch.int32), 1, max_seq_len, **keywords)


library.hide_missing(globals())
