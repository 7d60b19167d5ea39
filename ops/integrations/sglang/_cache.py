"""Storing keys in the attention's packed cache."""

from typing import Any

import torch
from torch import Tensor

import ops
from hal.platforms.devices import platform_of
from ops.attention.cache import gathered
from ops.integrations.sglang._site import Arguments, Site, Unserved

_TOKEN_BYTES = 584


def _pages(cache: Tensor, page_size: int) -> Tensor:
    """SGLang's cache is [pages, bytes], with padding at the end of a page."""
    return cache.view(torch.uint8)[:, : page_size * _TOKEN_BYTES].unflatten(1, (page_size, _TOKEN_BYTES))


def store(
    input: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    page_size: int,
    type: str,
    layout: str = "v4",
    freqs_cis: Tensor | None = None,
) -> None:
    if type != "flashmla":
        raise Unserved("it writes the indexer's cache")
    if layout != "v4" or freqs_cis is not None or cache.dim() != 2:
        raise Unserved("its cache is not in V4's layout")
    ops.sparse_cache_write(input, _pages(cache, page_size), indices, fp8_dtype=platform_of(cache.device).fp8_dtype)


def _touched_pages(given: Arguments) -> Arguments:
    """A copy of the whole cache would not fit."""
    slots, page_size = given["indices"], given["page_size"]
    pages, places = (slots // page_size).unique(return_inverse=True)
    moved = (places * page_size + slots % page_size).to(slots.dtype)
    return {"cache": given["cache"].view(torch.uint8)[pages].view(given["cache"].dtype), "indices": moved}


def _stored_rows(_: Any, given: Arguments) -> Tensor:
    slots, cache = given["indices"], _pages(given["cache"], given["page_size"])
    _, places, counts = slots.unique(return_inverse=True, return_counts=True)
    alone = slots[counts[places] == 1]  # Padding rows all go to one slot.
    return gathered(cache, alone, torch.float32, platform_of(cache.device).fp8_dtype)


_TARGET = "kernels.ops.attention.dsv4.attn.fused_store_cache"
SITES = (Site("cache", _TARGET, store, ["sparse_cache_write"], compared=_stored_rows, scratch=_touched_pages),)
