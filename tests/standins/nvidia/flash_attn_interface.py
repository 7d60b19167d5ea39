"""FlashAttention 3. Only this function takes a page table, and it has no `out` and no sinks."""

from standin_kit.library import Library
from standin_kit.memory import unwritten
from standin_kit.paged import flash_attention_3

_library = Library("flash_attn_interface", ImportError("flash_attn_3/_C.abi3.so: undefined symbol"))


@_library.function
def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens,
    page_table,
    cu_seqlens_q,
    max_seqlen_q,
    softmax_scale,
    causal=False,
    window_size=(-1, -1),
):
    operands = q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q
    return flash_attention_3(unwritten(q.shape, q.dtype), *operands, softmax_scale, causal, window_size, max_seqlen_q)


_library.hide_missing(globals())
