"""Attention over listed cache slots."""

import math

import torch

from .attention import attend
from .library import abort_unless
from .memory import view_at

PACKED_BYTES, V32_BYTES = 584, 656
_VALUE_BYTES, _FP8_VALUES, _GROUP = 576, 448, 64


def rows_in(cache, slots, read_scales=torch.Tensor.bfloat16):
    """The rows of a cache [pages, page_size, width] as fp32, without the holes. A cache of bytes is unpacked."""
    page_size = cache.shape[1]
    slots = slots[slots != -1].long()
    abort_unless(((slots >= 0) & (slots < len(cache) * page_size)).all(), "illegal memory access: slot")
    pages, places = slots // page_size, slots % page_size
    if cache.element_size() > 1:
        return cache[pages, places].float()
    if cache.shape[2] == V32_BYTES:
        values, scales, rotary = cache.view(torch.uint8)[pages, places].split([512, 16, 128], dim=1)
        scales = read_scales(scales.view(torch.float32)).repeat_interleave(128, dim=1)
        plain = values.view(torch.float8_e4m3fn).float() * scales
        return torch.cat([plain.bfloat16(), rotary.view(torch.bfloat16)], dim=1).float()
    values, exponents = cache.view(torch.uint8).flatten(1).tensor_split([page_size * _VALUE_BYTES], dim=1)
    values, exponents = (part.unflatten(1, (page_size, -1))[pages, places] for part in (values, exponents))
    scales = (exponents[:, :-1].float() - 127).exp2().repeat_interleave(_GROUP, dim=1)
    plain = values[:, :_FP8_VALUES].view(torch.float8_e4m3fn).float() * scales
    return torch.cat([plain.bfloat16(), values[:, _FP8_VALUES:].view(torch.bfloat16)], dim=1).float()


def store_packed(pages, slot, row, page_size, floor):
    """Writes one 16-bit row, with its rotary part as it is. Of `pages` it knows the address and first stride."""
    page, place = int(slot / page_size), int(math.fmod(slot, page_size))  # As C divides a negative slot.
    groups = row[:_FP8_VALUES].double().view(-1, _GROUP)
    scales = (groups.abs().amax(1).clamp(min=floor) / 448).log2().ceil().exp2()
    values = (groups / scales[:, None]).flatten().to(torch.float8_e4m3fn)
    exponents = torch.cat([scales.log2() + 127, torch.zeros(1)]).to(torch.uint8)
    start = page * pages.stride(0)
    abort_unless(start % 16 == 0, "misaligned address")
    parts = values.view(torch.uint8), row[_FP8_VALUES:].view(torch.uint8)
    view_at(pages, (_VALUE_BYTES,), skip=start + place * _VALUE_BYTES).copy_(torch.cat(parts))
    view_at(pages, (8,), skip=start + page_size * _VALUE_BYTES + place * 8).copy_(exponents)


def attend_with_sink(query, keys, scale, sink):
    """(out [heads, values], lse [heads]) for one query. The sink leaves lse alone; with no key that is +inf."""
    (out,), (lse,) = attend(query[None], keys, scale, False, [0], query.dtype)
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)
    return (out if sink is None else out * (lse - sink).sigmoid()[:, None]), lse
