"""What the adapters of `paged_attention` share. No library takes every length and table that the op does."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.common.checks import has_aligned_rows
from backends.common.launch import cdiv, ceil_pow2
from ops.attention.paged import as_decode

STRIDED = frozenset({"q", "k_cache", "v_cache"})
_TILE = 128  # The most tokens that a library loads at a time, whatever a request's length.
_PREFILL_FROM_TOKENS = 512  # From benchmarks/paged_attention.py.


def is_prefill(q: Tensor, page_table: Tensor) -> bool:
    """Whether products outweigh the reading of the caches. In powers of two, which a warm-up meets."""
    return ceil_pow2(len(q)) >= max(_PREFILL_FROM_TOKENS, 2 * ceil_pow2(len(page_table)))


def usual_needs(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, softmax_scale: float
) -> list[tuple[object, str]]:
    is_aligned = all(has_aligned_rows(tensor, tensor.dim() - 1) for tensor in (q, k_cache, v_cache))
    return [
        (q.element_size() == 2, "bf16 or fp16"),
        (q.shape[2] % 8 == 0 and is_aligned, "heads that are dense and 16-byte aligned"),
        (len(k_cache) and page_table.numel(), "at least one request and one page"),
        (longest_request(k_cache, page_table) < 2**30, "a page table of fewer than 2^30 tokens a request"),
        (softmax_scale > 0, "a positive softmax_scale"),
    ]


def longest_request(k_cache: Tensor, page_table: Tensor) -> int:
    return page_table.shape[1] * k_cache.shape[1]


def window_size(window: int | None) -> tuple[int, int]:
    """As FlashAttention counts: the tokens before the query's own, and after it."""
    return (-1, -1) if window is None else (window - 1, 0)


def whole_tiles(page_table: Tensor, lengths: Tensor, cache: Tensor) -> Tensor:
    """A request's first page again in place of those that it does not own, whose NaN would reach its result."""
    pages, page_size = cache.shape[:2]
    missing = -page_table.shape[1] % cdiv(_TILE, page_size)
    table = pad(page_table, (0, missing)) if missing else page_table
    starts = torch.arange(0, table.shape[1] * page_size, page_size, dtype=torch.int32, device=table.device)
    return table.where(starts < lengths[:, None], table[:, :1]).clamp_(0, pages - 1)


def zero_rows(out: Tensor, is_void: Tensor) -> Tensor:
    """In words of 8 bytes, which torch moves several times as fast."""
    out.flatten(1).view(torch.int64).masked_fill_(is_void[:, None], 0)
    return out


class Batch(NamedTuple):
    """For a library that reads whole tiles of pages, and has no result for a row that sees no token."""

    page_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor
    most_queries: int
    """At 1, each row is a request of its own: decode kernels take that for granted, and ignore query_starts."""
    longest: int
    is_void: Tensor
    """[T]: the rows to zero afterwards."""

    @classmethod
    def of(cls, q: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor, query_starts: Tensor) -> "Batch":
        longest, most_queries = longest_request(k_cache, page_table), 1 if len(q) <= len(seq_lens) else len(q)
        lengths = seq_lens.clamp(0, longest)
        requests, ends = as_decode(len(q), lengths, query_starts)
        if most_queries == 1:
            page_table, lengths = page_table[requests], ends.int()
            query_starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        else:  # Padding in front becomes earlier queries of the first request, which changes no other row.
            query_starts = pad(query_starts[1:], (1, 0))
        table = whole_tiles(page_table, lengths, k_cache)
        return cls(table, lengths.clamp(min=1), query_starts, most_queries, longest, ends == 0)

    def as_varlen(self, softmax_scale: float, window: int | None) -> dict[str, Any]:
        """The keywords of vLLM's `flash_attn_varlen_func`, which others have adopted."""
        return {
            "cu_seqlens_q": self.query_starts,
            "max_seqlen_q": self.most_queries,
            "seqused_k": self.seq_lens,
            "max_seqlen_k": self.longest,
            "block_table": self.page_table,
            "softmax_scale": softmax_scale,
            "causal": True,
            "window_size": window_size(window),
        }
