"""Hands a cache's pages to requests, and takes back those that no later step can read."""

import torch

from ops.deepseek_v4.batch import PageTable
from ops.deepseek_v4.caches import Pages


class PagePool:
    def __init__(self, requests: int, length: int, most_held: int, page_size: int, device: torch.device) -> None:
        """`length` places for each request, of which all requests together hold `most_held` pages at a time."""
        self.size = Pages(most_held, page_size)
        self._free = list(range(most_held))
        self._held: list[dict[int, int]] = [{} for _ in range(requests)]
        self._on_host = torch.full((requests, -(-length // page_size)), -1, dtype=torch.int32, device="cpu")
        self._on_device, self._has_changed = self._on_host.to(device, copy=True), False

    def hold(self, request: int, *spans: range) -> None:
        """From now on the request has the pages of these places, and no others."""
        size, held = self.size.page_size, self._held[request]
        wanted = {page for span in spans if span for page in range(max(span[0], 0) // size, span[-1] // size + 1)}
        released, new = sorted(held.keys() - wanted), sorted(wanted - held.keys())
        self._free += map(held.pop, released)
        held |= {column: self._free.pop() for column in new}
        if changed := released + new:
            self._on_host[request, changed] = self._on_host.new_tensor([held.get(column, -1) for column in changed])
            self._has_changed = True

    def table(self, length: int | None = None) -> PageTable:
        """The whole table is always the same tensor, as a graph needs. With a `length` it is cut to that."""
        if self._has_changed:
            self._on_device.copy_(self._on_host)
            self._has_changed = False
        if length is None:
            return PageTable(self._on_device, self.size.page_size)
        return PageTable(
            self._on_device[:, : max(-(-length // self.size.page_size), 1)].contiguous(), self.size.page_size
        )
