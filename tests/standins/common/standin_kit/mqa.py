"""The indexer's logits."""

import torch

from .library import abort_unless
from .memory import row_start, unwritten


def logits(query, weights, keys, scales):
    """One query [heads, D] against keys [N, D]."""
    return weights @ (query.float() @ keys.float().T * scales).relu()


def paged_logits(query, weights, cache, block_table, row, length, by_tensor_map=False):
    """`cache` is bytes [pages, page_size, 1, D + 4], each page all its keys and then all their scales.

    A tensor map reads a page outside the cache as zeros, where a plain load faults.
    """
    page_size, depth = cache.shape[1], query.shape[1]
    abort_unless(length >= 0, "illegal memory access: negative length")
    if length == 0:
        return torch.empty(0)
    pages = row_start(block_table, row, -(-length // page_size)).long()
    is_inside = (pages >= 0) & (pages < len(cache))
    abort_unless(by_tensor_map or is_inside.all(), "illegal memory access: page id")
    contents = cache[pages * is_inside].flatten(1) * is_inside[:, None]
    keys, scales = contents.split([page_size * depth, page_size * 4], dim=1)
    keys, scales = keys.reshape(-1, depth).view(query.dtype), scales.flatten().view(torch.float32)
    return logits(query, weights, keys[:length], scales[:length])


def ranged_logits(queries, weights, keys, scales, starts, ends):
    """Each row's scores in the keys' own columns, and -inf outside its range. Rows are padded."""
    out = padded_output(len(queries), len(keys)).fill_(-torch.inf)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        abort_unless(0 <= start <= end <= len(keys), "illegal memory access: a range outside the keys")
        out[row, start:end] = logits(queries[row], weights[row], keys[start:end], scales[start:end])
    return out


def padded_output(rows, width, multiple=256):
    """Unwritten logits, as a view of longer rows."""
    return unwritten((rows, -(-width // multiple) * multiple))[:, :width]
