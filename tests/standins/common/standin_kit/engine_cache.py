"""How SGLang and vLLM write DeepSeek-V4's packed cache."""

import torch

from .memory import view_at


def write_packed(rows, cache, slots, page_size, rotary_dtype=torch.bfloat16):
    """Only a negative slot is skipped. A group's largest magnitude counts as at least 1e-4."""
    for row, slot in zip(rows, slots.tolist(), strict=True):
        if slot < 0:
            continue
        page, place = slot // page_size * cache.stride(0), slot % page_size
        groups = row[:448].view(7, 64)
        exponents = (groups.abs().amax(1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil()
        values = (groups / exponents.exp2()).to(torch.float8_e4m3fn).flatten(), row[448:].to(rotary_dtype)
        view_at(cache, (576,), skip=page + place * 576).copy_(torch.cat([part.view(torch.uint8) for part in values]))
        view_at(cache, (7,), skip=page + page_size * 576 + place * 8).copy_(exponents[:, 0] + 127)
