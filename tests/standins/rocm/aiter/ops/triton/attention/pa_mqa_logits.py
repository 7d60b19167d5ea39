import torch
from standin_kit import mqa
from standin_kit.library import abort_unless, require, require_dtype
from standin_kit.memory import view_at
from standin_kit.tiles import untiled

from aiter._library import library
from aiter.utility import dtypes


@library.function
def deepgemm_fp8_paged_mqa_logits(
    q_fp8,
    kv_cache,
    weights,
    out_logits,
    context_lens,
    kv_indices,
    max_model_len,
    Preshuffle=False,
    KVBlockSize=1,
    ChunkK=256,
):
    batch, next_n, heads, depth = q_fp8.shape
    require(next_n == 1, "the stand-in has one query a request", NotImplementedError)
    require(kv_cache.shape[1:] == (KVBlockSize, 1, depth + 4), "KVBlockSize must be the page size", AssertionError)
    require(heads % 32 == 0 and depth == 128, "the kernel's layouts do not compile for these sizes")
    require_dtype(torch.int32, context_lens=context_lens, kv_indices=kv_indices)
    if Preshuffle:
        require(KVBlockSize % 16 == 0, "Preshuffle mode only supports KVBlockSize aligned to 16", AssertionError)
        require(ChunkK // 2 % KVBlockSize == 0, "the stand-in has the path for small pages", NotImplementedError)
        keys, scales = kv_cache.view(-1, KVBlockSize * (depth + 4)).tensor_split([KVBlockSize * depth], 1)
        keys = untiled(keys.unflatten(1, (KVBlockSize, depth))).flatten(1)
        kv_cache = torch.cat([keys, scales], 1).view(kv_cache.shape)
    # Without Preshuffle, KVBlockSize passes the checks but the table is still read one entry a token.
    abort_unless(Preshuffle or KVBlockSize == 1, "illegal memory access: past the page table")
    table = view_at(kv_indices, kv_indices.shape)
    for row, length in enumerate(view_at(context_lens, (batch,)).tolist()):
        length = -(-length // KVBlockSize) * KVBlockSize  # It scores whole pages.
        abort_unless(length <= out_logits.shape[1], "illegal memory access: a length past the logits")
        query = q_fp8[row, 0].view(dtypes.fp8)
        out_logits[row, : max(length, 0)] = mqa.paged_logits(query, weights[row], kv_cache, table, row, max(length, 0))


library.hide_missing(globals())
