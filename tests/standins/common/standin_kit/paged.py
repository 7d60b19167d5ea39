"""Causal grouped-query attention over paged caches, as FlashAttention and its relatives compute it."""

import itertools

import torch

from .library import abort_unless, require, require_dtype
from .memory import is_vector_aligned, row_start
from .rows import HALF_DTYPES


def check_operands(q, k, v, table, lengths, starts):
    require(q.dtype in HALF_DTYPES and k.dtype == v.dtype, "only fp16 and bf16 are supported")
    require(all(tensor.stride(-1) == 1 for tensor in (q, k, v, table)), "the last dimension must be contiguous")
    abort_unless(all(map(is_vector_aligned, (q, k, v))), "misaligned address")
    require_dtype(torch.int32, table=table, lengths=lengths, starts=starts)
    require(len(starts) == len(table) + 1 == len(lengths) + 1, "the batch sizes differ")
    require(len(table) and q.shape[1] % k.shape[2] == 0, "no requests, or heads that the KV heads do not divide")


def attend(out, q, k, v, table, lengths, starts, scale, window_left, most_queries, *, sinks=None, tile=1, empty=0.0):
    """Fills the rows of the requests and no others. A row that sees no key gets `empty`.

    Keys come in whole tiles of `tile` tokens, and a weight of 0 does not hide their NaN.
    """
    page_size, group = k.shape[1], q.shape[1] // k.shape[2]
    for request, ((start, end), length) in enumerate(zip(itertools.pairwise(starts), lengths.tolist(), strict=True)):
        abort_unless(length >= 0 and 0 <= start <= end <= min(len(q), start + most_queries), "illegal memory access")
        loaded = -(-length // tile) * tile
        pages = row_start(table, request, -(-loaded // page_size)).long()
        abort_unless(((pages >= 0) & (pages < len(k))).all(), "illegal memory access: page id")
        keys, values = (c[pages].float().flatten(0, 1)[:loaded].repeat_interleave(group, 1) for c in (k, v))
        ages = torch.arange(length - (end - start), length)[:, None] - torch.arange(loaded)
        is_seen = (ages >= 0) & (ages <= (window_left if window_left >= 0 else loaded))
        logits = (q[start:end].float().transpose(0, 1) @ keys.permute(1, 2, 0) * scale).where(is_seen, -torch.inf)
        total = logits.logsumexp(2, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
        weights = (logits - total).exp().to(q.dtype).float()
        out[start:end] = (weights @ values.transpose(0, 1)).where(is_seen.any(1, keepdim=True), empty).transpose(0, 1)
    return out


def flash_attention_3(out, q, k, v, table, lengths, starts, scale, causal, window, most_queries, sinks=None):
    check_operands(q, k, v, table, lengths, starts)
    require(q.dtype == k.dtype == out.dtype, "query, key and output must have the same dtype")
    require(q.shape[2] % 8 == 0 and q.shape[2] <= 256, "head_size must be a multiple of 8, and at most 256")
    require(causal and window[1] <= 0, "the stand-in is causal", NotImplementedError)
    abort_unless(lengths.max() <= table.shape[1] * k.shape[1], "illegal memory access: past the page table")
    attend(out, q, k, v, table, lengths, starts.tolist(), scale, window[0], most_queries, sinks=sinks)
    return out if scale > 0 else out.fill_(torch.nan)  # It takes the maximum before it scales.
