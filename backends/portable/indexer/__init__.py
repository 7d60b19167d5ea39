"""The indexer's scores, its cache's writer and reader, and top-k."""

from typing import Any

from torch import Tensor

import hal
from backends.common.checks import (
    require,
    word_aligned_pages,
)
from backends.portable.rope import takes_heads
from backends.portable.runtime import declare


def _small_heads(q: Tensor) -> tuple[bool, str]:
    return q.shape[1] <= 128 and q.shape[2] <= 128, "at most 128 heads and D of at most 128"


def _logits_take(
    platform: hal.Platform, q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, _: Tensor
) -> str | None:
    return require(
        _small_heads(q),
        (page_table.shape[1] * k_cache.shape[1] <= 2**30, "at most 2^30 scores a row"),
        word_aligned_pages(k_cache),
    )


def prefill_takes(
    platform: hal.Platform, q: Tensor, weights: Tensor, keys: Tensor, *_: Tensor, width: int | None
) -> str | None:
    return require(_small_heads(q), (max(len(keys), width or 0) <= 2**30, "at most 2^30 keys, and scores a row"))


def _gather_takes(platform: hal.Platform, k_cache: Tensor, *_: Tensor, **__: Any) -> str | None:
    return require(word_aligned_pages(k_cache))


def _small_k(platform: hal.Platform, *_: Tensor, k: int, **__: Any) -> str | None:
    return require((k <= 2048, "k of at most 2048"))


def _write_takes(platform: hal.Platform, keys: Tensor, scales: Tensor, k_cache: Tensor, slots: Tensor) -> str | None:
    return require(word_aligned_pages(k_cache))


LOGITS = declare("indexer_logits", f"{__name__}.logits:launcher", accepts=_logits_take, strided={"k_cache"})
CACHE_WRITE = declare(
    "indexer_cache_write", f"{__name__}.cache_write:launcher", accepts=_write_takes, strided={"k_cache"}
)
QUERY = declare("indexer_query", f"{__name__}.query:launcher", accepts=takes_heads, strided={"q", "weights"})
GATHER = declare("indexer_cache_gather", f"{__name__}.gather:launcher", accepts=_gather_takes, strided={"k_cache"})
declare("indexer_prefill_logits", f"{__name__}.logits:prefill_launcher", accepts=prefill_takes)
declare(
    "topk_transform",
    f"{__name__}.topk:launcher",
    accepts=_small_k,
    strided={"scores"},
    extras={"page_table=None", "starts"},
)
