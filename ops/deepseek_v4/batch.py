"""What the layers need to know of a step: which slots each row writes and reads. It is worked out once for all."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ops.deepseek_v4.config import INDEXED_RATIO


class PageTable(NamedTuple):
    pages: Tensor
    """i32 [requests, P]. -1 stands for a page that the request does not hold; nothing is stored there."""
    page_size: int

    def slots(self, requests: Tensor, places: Tensor, is_wanted: Tensor) -> Tensor:
        """The arguments broadcast. A place that is not wanted, or has no page, gets -1."""
        columns = places // self.page_size
        pages = self.pages[requests.clamp(min=0), columns.clamp(0, self.pages.shape[1] - 1)]
        has_page = (requests >= 0) & (columns < self.pages.shape[1]) & (pages >= 0)
        return (pages * self.page_size + places % self.page_size).where(is_wanted & has_page, -1).int()


class PageTables(NamedTuple):
    """All layers of a ratio share them."""

    window: PageTable
    """By position."""
    states: Mapping[int, PageTable]
    """For each ratio, by position: the compressor's state, and the indexer's."""
    entries: Mapping[int, PageTable]
    """For each ratio, by position // ratio: the compressed cache, and the indexer's keys."""


@dataclass(frozen=True)
class Compression:
    """A step as the layers of one ratio see it. The tensors are i32."""

    state_table: Tensor
    state_slot: Tensor
    entry_slot: Tensor
    """[M]: where a row's new entry goes, or -1 if it completes none."""
    entry_counts: Tensor
    """[M]: the entries that a row may see."""
    entries: Tensor
    """Where those are: each row's page table if an indexer picks among them, or else each row's slots."""
    page_sizes: tuple[int, int]
    """Of the state and of the entries."""


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    positions: Tensor
    requests: Tensor
    window_slot: Tensor
    """[M]: where a row is stored."""
    window_slots: Tensor
    """[M, window]: what it attends to, itself included."""
    window_page_size: int
    compression: Mapping[int, Compression]
    indexing: Compression | None = None
    """For an indexer whose caches do not share the compressor's page tables."""

    @classmethod
    def of(cls, tokens: Tensor, positions: Tensor, requests: Tensor, tables: PageTables, window: int) -> "Batch":
        """Row i is token `positions[i]` of request `requests[i]`, or padding if that is -1. All three are i32 [M].

        A request's rows are adjacent and in order: one to decode, several for drafts, many for a prefill. Nothing
        here waits for the device, so a graph may hold it.
        """
        is_token, rows, own = requests >= 0, requests[:, None], positions[:, None]
        seen = (own + 1 - window).clamp(min=0) + torch.arange(window, device=tokens.device)

        def compression(ratio: int) -> Compression:
            state, entries, counts = tables.states[ratio], tables.entries[ratio], (positions + 1) // ratio * is_token
            if ratio == INDEXED_RATIO:
                places = entries.pages[requests.clamp(min=0)]
            else:
                every = torch.arange(entries.pages.shape[1] * entries.page_size, device=tokens.device)
                places = entries.slots(rows, every, every < counts[:, None])
            entry_slot = entries.slots(requests, positions // ratio, (positions + 1) % ratio == 0)
            state_slot, page_sizes = state.slots(requests, positions, is_token), (state.page_size, entries.page_size)
            return Compression(state.pages, state_slot, entry_slot, counts, places, page_sizes)

        written, read = tables.window.slots(requests, positions, is_token), tables.window.slots(rows, seen, seen <= own)
        by_ratio = {ratio: compression(ratio) for ratio in tables.entries}
        return cls(tokens, positions, requests, written, read, tables.window.page_size, by_ratio)
