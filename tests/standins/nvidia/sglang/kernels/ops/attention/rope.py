import torch
from standin_kit import rotary, rows
from standin_kit.library import abort_unless, require, require_contiguous, require_dtype
from standin_kit.memory import is_vector_aligned

from sglang import library


@library.function
def apply_rope_inplace(q, k, cos_sin_cache, positions, *, is_neox, rope_dim=0):
    """q and k are the channels that turn, and no others."""
    require(q.dtype in rows.HALF_DTYPES, "the stand-in has 16-bit dtypes", NotImplementedError)
    require_dtype(torch.float32, cos_sin_cache=cos_sin_cache)
    require_contiguous(cos_sin_cache=cos_sin_cache, positions=positions)
    require(q.shape[2] == k.shape[2] == cos_sin_cache.shape[1] and q.stride(2) == 1, "rope_dim mismatch")
    require(q.stride(1) == k.stride(1) and len(q) == len(k) == len(positions), "q and k must have one head stride")
    abort_unless(is_vector_aligned(q) and q.shape[2] % 16 == 0, "misaligned address")
    for heads in (q, k):
        heads.copy_(rotary.turned_by(heads, cos_sin_cache, positions, not is_neox))


library.hide_missing(globals())
