import torch
from standin_kit import mqa
from standin_kit.library import require, require_dtype
from standin_kit.memory import view_at

from aiter._library import library
from aiter.utility import dtypes


@library.function
def fp8_mqa_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits=True):
    require(not any(size & (size - 1) for size in Q.shape[1:]), "heads and D must be powers of 2", AssertionError)
    require_dtype(dtypes.fp8, Q=Q, KV=KV)
    require_dtype(torch.int32, cu_starts=cu_starts, cu_ends=cu_ends)
    return mqa.ranged_logits(Q, weights, KV, view_at(kv_scales, (len(KV),), torch.float32), cu_starts, cu_ends)


library.hide_missing(globals())
