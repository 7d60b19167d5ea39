"""The least of an engine: it owns the caches of a few requests, and feeds their tokens to the model."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hal.op.arguments import Arguments
from hal.platforms.devices import on_device, vendor_of
from ops.deepseek_v4.batch import Batch, PageTables
from ops.deepseek_v4.caches import LayerCaches
from ops.deepseek_v4.config import INDEXED_RATIO
from ops.deepseek_v4.model import Model
from ops.deepseek_v4.pages import PagePool

MOST_DRAFTS = 16
"""How many of a request's newest tokens can be taken back."""


class Row(NamedTuple):
    token: int
    position: int
    request: int


_PADDING = Row(0, 0, -1)


class Runner:
    def __init__(
        self,
        model: Model,
        requests: int = 1,
        *,
        chunk: int = 2048,
        page_size: int = 64,
        state_page_size: int = 8,
        packed: bool = True,
        graphs: bool = True,
    ) -> None:
        """A step has at most `chunk` rows. With `graphs`, on a GPU, each step of decoding or of drafts is one."""
        self._check = Arguments("Runner")
        sizes = {"requests": requests, "chunk": chunk, "page_size": page_size, "state_page_size": state_page_size}
        for name, size in sizes.items():
            self._check.integer(name, size, least=1)
        self.model, self.chunk, self.device = model, chunk, model.embedding.device
        self.lengths, self._settled = [0] * requests, [0] * requests
        config, length = model.config, model.max_length
        # The tokens before a row that it reads: of the window, and of each compressor's state.
        self._reach = {ratio: 2 * ratio if ratio == INDEXED_RATIO else ratio for ratio in config.compress_ratios}
        self._reach[0] = config.sliding_window

        def pool(places: int, size: int, spans: int, span: int, more: int = 0) -> PagePool:
            return PagePool(requests, places, requests * spans * (span // size + 2) + more // size, size, self.device)

        self._recent = {
            ratio: pool(length, state_page_size if ratio else page_size, 2, reach + MOST_DRAFTS, 0 if ratio else chunk)
            for ratio, reach in self._reach.items()
        }
        self._entries = {
            ratio: pool(length // ratio + 1, page_size, 1, length // ratio) for ratio in self._reach if ratio
        }
        self.caches = [
            LayerCaches.allocate(
                config,
                ratio,
                self.device,
                self._recent[0].size,
                *((self._recent[ratio].size, self._entries[ratio].size) if ratio else ()),
                packed=packed,
            )
            for ratio in config.compress_ratios
        ]
        self._graph_class = vendor_of(self.device).graph_class if graphs else None
        self._graphs: dict[int, Callable[[Tensor], Tensor]] = {}
        self._graph_pool = None

    @torch.no_grad()
    def feed(self, tokens: Mapping[int, Sequence[int]], *, every_token: bool = False) -> Tensor:
        """Appends tokens to requests. Returns f32 logits: after each request's last token, or after every one."""
        rows = [row for request, own in tokens.items() for row in self._rows(request, own)]
        ends = {request: self.lengths[request] + len(own) for request, own in tokens.items()}
        is_decode = len(rows) <= self.chunk and all(
            self.lengths[r] and len(t) <= MOST_DRAFTS for r, t in tokens.items()
        )
        logits = [self.model.norm.new_empty(0, self.model.config.vocab_size, dtype=torch.float32)]
        for start in range(0, len(rows), self.chunk):
            step = rows[start : start + self.chunk]
            wanted = [i for i, row in enumerate(step) if every_token or row.position + 1 == ends[row.request]]
            inputs = self.reserve(step)
            if is_decode and self._graph_class:
                logits.append(self._replay(inputs)[wanted])
            else:
                batch = self.batch(inputs.to(self.device), max(row.position for row in step) + 1)
                logits.append(self.model.logits(self.model(batch, self.caches)[wanted]))
            for request, end in {row.request: row.position + 1 for row in step}.items():
                self._set_length(request, end)
        return torch.cat(logits)

    def generate(self, prompts: Sequence[Sequence[int]], steps: int) -> Iterator[list[int]]:
        """Each step's greedy token for every prompt. They become requests 0, 1 and so on, which start afresh."""
        for request in range(len(prompts)):
            self.rewind(request, 0)
        tokens = dict(enumerate(prompts))
        for _ in range(steps):
            chosen = self.feed(tokens).argmax(1).tolist()
            yield chosen
            tokens = {request: [token] for request, token in enumerate(chosen)}

    def rewind(self, request: int, length: int) -> None:
        """Takes back rejected drafts. A length of 0 frees the request for another."""
        self._check_request(request)
        if length != 0 and length not in range(self._settled[request], self.lengths[request] + 1):
            self._check.fail("length", f"0, or {self._settled[request]} to {self.lengths[request]}", length)
        self._set_length(request, length)

    def reserve(self, rows: Sequence[Row]) -> Tensor:
        """Gives the rows' requests the pages for a step, and returns its tokens, positions and requests [3, M]."""
        for request, own in itertools.groupby(rows, operator.attrgetter("request")):
            start = self.lengths[request]
            end = start + len(list(own))
            for ratio, pool in self._recent.items():
                # A compressor pools this step's tokens from its arguments, so it stores only what later steps read.
                pool.hold(request, self._kept(ratio, start), self._kept(ratio, end) if ratio else range(start, end))
            for ratio, pool in self._entries.items():
                pool.hold(request, range(end // ratio))
        return torch.tensor(rows, dtype=torch.int32, device="cpu").T.contiguous()

    def batch(self, inputs: Tensor, longest: int | None = None) -> Batch:
        """Without `longest`, for any lengths."""
        states = {ratio: pool.table() for ratio, pool in self._recent.items()}
        entries = {ratio: pool.table(longest and longest // ratio) for ratio, pool in self._entries.items()}
        tokens, positions, requests = (row.clone() for row in inputs)  # Each aligned, or the ops would copy it.
        return Batch.of(tokens, positions, requests, PageTables(states.pop(0), states, entries), self._reach[0])

    def _kept(self, ratio: int, length: int) -> range:
        return range(max(length - MOST_DRAFTS - self._reach[ratio], 0), length)

    def _set_length(self, request: int, length: int) -> None:
        self.lengths[request] = length
        self._settled[request] = max(self._settled[request], length - MOST_DRAFTS) if length else 0
        for ratio, pool in self._recent.items():
            pool.hold(request, self._kept(ratio, length))

    def _check_request(self, request: int) -> None:
        if not isinstance(request, int) or not 0 <= request < len(self.lengths):
            self._check.fail("request", f"0 to {len(self.lengths) - 1}", repr(request))

    def _rows(self, request: int, tokens: Sequence[int]) -> list[Row]:
        self._check_request(request)
        start, size, name = self.lengths[request], self.model.config.vocab_size, f"request {request}"
        if not len(tokens):
            self._check.fail(name, "at least one token", "none")
        if start + len(tokens) > self.model.max_length:
            self._check.fail(name, f"at most max_length={self.model.max_length} tokens", start + len(tokens))
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        for token in tokens:
            if not isinstance(token, int) or not 0 <= token < size:
                self._check.fail(name, f"tokens from 0 to {size - 1}", repr(token))
        return [Row(token, start + index, request) for index, token in enumerate(tokens)]

    def _replay(self, inputs: Tensor) -> Tensor:
        """Graphs are for powers of two of the rows. The next replay overwrites the logits."""
        rows = 1 << (inputs.shape[1] - 1).bit_length()
        padded = torch.tensor([_PADDING] * rows, dtype=torch.int32, device="cpu").T.contiguous()
        for pool in (*self._recent.values(), *self._entries.values()):
            pool.table()  # Brings the device's copy up to date.
        if rows not in self._graphs:
            self._graphs[rows] = self._captured(padded.to(self.device))
        padded[:, : inputs.shape[1]] = inputs
        return self._graphs[rows](padded)

    def _captured(self, padding: Tensor) -> Callable[[Tensor], Tensor]:
        def step() -> Tensor:
            return self.model.logits(self.model(self.batch(padding), self.caches))

        assert self._graph_class is not None
        graph = self._graph_class()
        step()  # Kernels compile now, and padding stores nothing.
        with on_device(self.device), vendor_of(self.device).runtime.graph(graph, self._graph_pool):
            logits = step()
        self._graph_pool = graph.pool()

        def replay(inputs: Tensor) -> Tensor:
            padding.copy_(inputs)
            graph.replay()
            return logits

        return replay
