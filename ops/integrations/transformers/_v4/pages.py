"""transformers' growing caches as the pages that the ops take.

Whole pages keep the shapes alike for many steps, so that the ops' calls stay warm.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

PAGE_SIZE = 64


def page_count(entries: int) -> int:
    return -(-entries // PAGE_SIZE)


def padded(entries: Tensor) -> Tensor:
    """[B, T, D] with T rounded up to whole pages."""
    missing = -entries.shape[1] % PAGE_SIZE
    return pad(entries, (0, 0, 0, missing)) if missing else entries


def paged(entries: Tensor) -> Tensor:
    """[B, T, D] as [pages, PAGE_SIZE, D], request after request."""
    return padded(entries).reshape(-1, PAGE_SIZE, entries.shape[2])


def all_slots(batch: int, entries: int, device: torch.device) -> Tensor:
    """The slots of `paged`, padding included, as i32 [B, 1, T rounded up]."""
    width = page_count(entries) * PAGE_SIZE
    return torch.arange(batch * width, dtype=torch.int32, device=device).view(batch, 1, width)


def page_table(batch: int, queries: int, entries: int, device: torch.device) -> Tensor:
    """The pages of `paged`, with a row for each query."""
    pages = page_count(entries)
    table = torch.arange(batch * pages, dtype=torch.int32, device=device).view(batch, 1, pages)
    return table.expand(-1, queries, -1).flatten(0, 1)
