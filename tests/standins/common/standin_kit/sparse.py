"""Attention over listed cache slots."""

import torch

from .attention import attend
from .library import abort_unless

PACKED_BYTES = 584
_VALUE_BYTES, _FP8_VALUES, _GROUP = 576, 448, 64


def rows_in(cache, slots):
    """The rows of a cache [pages, page_size, width] as fp32, without the holes. A cache of bytes is unpacked."""
    page_size = cache.shape[1]
    slots = slots[slots != -1].long()
    abort_unless(((slots >= 0) & (slots < len(cache) * page_size)).all(), "illegal memory access: slot")
    pages, places = slots // page_size, slots % page_size
    if cache.element_size() > 1:
        return cache[pages, places].float()
    values, exponents = cache.view(torch.uint8).flatten(1).tensor_split([page_size * _VALUE_BYTES], dim=1)
    values, exponents = (part.unflatten(1, (page_size, -1))[pages, places] for part in (values, exponents))
    scales = (exponents[:, :-1].float() - 127).exp2().repeat_interleave(_GROUP, dim=1)
    plain = values[:, :_FP8_VALUES].view(torch.float8_e4m3fn).float() * scales
    return torch.cat([plain.bfloat16(), values[:, _FP8_VALUES:].view(torch.bfloat16)], dim=1).float()


def attend_with_sink(query, keys, scale, sink):
    """(out [heads, values], lse [heads]) for one query. The sink leaves lse alone; with no key that is +inf."""
    (out,), (lse,) = attend(query[None], keys, scale, False, [0], query.dtype)
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)
    return (out if sink is None else out * (lse - sink).sigmoid()[:, None]), lse
