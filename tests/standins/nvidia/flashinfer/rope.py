import torch
from standin_kit import rotary, rows
from standin_kit.library import abort_unless, require, require_contiguous, require_dtype
from standin_kit.memory import is_vector_aligned

from ._library import library


@library.function
def apply_rope_with_cos_sin_cache(positions, query, key, head_size, cos_sin_cache, is_neox=True):
    require_dtype(torch.float32, ValueError, cos_sin_cache=cos_sin_cache)
    require_contiguous(cos_sin_cache=cos_sin_cache, positions=positions)
    require(query.dtype in rows.HALF_DTYPES, f"failed to dispatch data type {query.dtype}")
    require(head_size in (64, 128, 256, 512), "the stand-in has the kernel for these heads", NotImplementedError)
    is_whole = cos_sin_cache.shape[1] % max(16, head_size // 16) == 0
    abort_unless(is_whole and is_vector_aligned(query) and is_vector_aligned(key), "misaligned address")
    heads = (x.view(len(x), -1, head_size) for x in (query, key))
    turned = (rotary.turned_by(x, cos_sin_cache, positions, not is_neox, 0) for x in heads)
    return tuple(x.flatten(1).to(query.dtype) for x in turned)


library.hide_missing(globals())
