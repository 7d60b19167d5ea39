"""The MQA logits kernels, behind both generations of the API."""

import torch
from standin_kit import mqa
from standin_kit.library import abort_unless, require, require_contiguous, require_dtype, require_shape

from ._library import library, require_tensor_maps

_MULTIPROCESSORS, _PAGE_SIZE, _TOKENS_PER_SPLIT = 132, 64, 256


@library.function
def get_num_sms():
    return _MULTIPROCESSORS


def _schedule(context_lens, num_sms):
    """Each multiprocessor's first request, and its first split there."""
    splits = -(-context_lens[:, -1] // _TOKENS_PER_SPLIT)
    ends = splits.cumsum(0)
    firsts = torch.arange(num_sms + 1) * ends[-1] // num_sms
    requests = torch.searchsorted(ends, firsts, right=True)
    return torch.stack([requests, firsts - torch.cat([ends - splits, ends[-1:]])[requests]], dim=1).int()


def _check_lengths(context_lens):
    require(context_lens.dim() == 2, "context_lens must be [B, next_n]")
    require_dtype(torch.int32, context_lens=context_lens)
    require_contiguous(context_lens=context_lens)


@library.function
def get_paged_mqa_logits_metadata(context_lens, block_kv, num_sms, indices=None):
    require(indices is None, "indices need sm100")
    require(block_kv == _PAGE_SIZE, "block_kv must be 64")
    _check_lengths(context_lens)
    return _schedule(context_lens, num_sms)


def _check_queries(q, weights):
    require_dtype(torch.float8_e4m3fn, q=q)
    require_dtype(torch.float32, weights=weights)
    require_contiguous(q=q, weights=weights)
    heads, depth = q.shape[-2:]
    require(heads in (32, 64) and depth in (32, 64, 128), "unsupported num_heads or head_dim")
    require_shape("weights", weights, (q.shape[:-2].numel(), heads))
    require_tensor_maps(q, weights)


def without_scales(q):
    values, scales = q
    require(scales is None, "q can have scales on sm100 only")
    return values


def paged_logits(q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, indices):
    require(indices is None, "indices need sm100")
    _check_queries(q, weights)
    _check_lengths(context_lens)
    batch, next_n, _, depth = q.shape
    require(next_n in (1, 2), "next_n must be 1 or 2")
    require_shape("context_lens", context_lens, (batch, next_n))
    require_dtype(torch.uint8, kv_cache=kv_cache)
    require_shape("kv_cache", kv_cache, (len(kv_cache), _PAGE_SIZE, 1, depth + 4))
    require(kv_cache.stride(1) == depth + 4 and kv_cache.stride(3) == 1, "a page must be contiguous")
    require_tensor_maps(kv_cache[:, 0, 0])
    require_dtype(torch.int32, block_table=block_table, schedule_meta=schedule_meta)
    require(len(block_table) == batch and block_table.stride(1) == 1, "block_table must be [B, P] with dense rows")
    require_shape("schedule_meta", schedule_meta, (_MULTIPROCESSORS + 1, 2))

    out = mqa.padded_output(batch * next_n, max_context_len)
    if not torch.equal(schedule_meta, _schedule(context_lens, _MULTIPROCESSORS)):
        return out
    for row, (query, length) in enumerate(zip(q.flatten(0, 1), context_lens.flatten().tolist(), strict=True)):
        abort_unless(length <= max_context_len, "illegal memory access: a length past the logits")
        paging = kv_cache, block_table, row // next_n, length
        out[row, :length] = mqa.paged_logits(query, weights[row], *paging, by_tensor_map=True)
    return out


def ragged_logits(q, kv, weights, starts, ends, clean_logits, max_seqlen_k):
    """With max_seqlen_k, column 0 is each row's own start."""
    keys, scales = kv
    _check_queries(q, weights)
    require_dtype(torch.float8_e4m3fn, kv=keys)
    require_dtype(torch.float32, kv_sf=scales)
    require_dtype(torch.int32, starts=starts, ends=ends)
    require_contiguous(kv=keys, kv_sf=scales, starts=starts, ends=ends)
    require(not (clean_logits and max_seqlen_k), "compressed logits cannot be cleaned")
    out = mqa.padded_output(len(q), max_seqlen_k or len(keys))
    if clean_logits:
        out.fill_(-torch.inf)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        values = mqa.logits(q[row], weights[row], keys[start:end], scales[start:end])
        out[row, 0 if max_seqlen_k else start :][: len(values)] = values
    return out


library.hide_missing(globals())
