"""The indexer's scores, its cache's writer, and top-k."""

from torch import Tensor

import hal
from backends.common.checks import (
    require,
    word_aligned_pages,
)
from backends.portable.rope import takes_heads
from backends.portable.runtime import declare


def _logits_take(
    platform: hal.Platform, q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, _: Tensor
) -> str | None:
    return require(
        (q.shape[1] <= 128 and q.shape[2] <= 128, "at most 128 heads and D of at most 128"),
        (page_table.shape[1] * k_cache.shape[1] <= 2**30, "at most 2^30 scores a row"),
        word_aligned_pages(k_cache),
    )


def _small_k(platform: hal.Platform, *_: Tensor, k: int, page_size: int) -> str | None:
    return require((k <= 2048, "k of at most 2048"))


def _write_takes(platform: hal.Platform, keys: Tensor, scales: Tensor, k_cache: Tensor, slots: Tensor) -> str | None:
    return require(word_aligned_pages(k_cache))


LOGITS = declare("indexer_logits", f"{__name__}.logits:launcher", accepts=_logits_take, strided={"k_cache"})
CACHE_WRITE = declare(
    "indexer_cache_write", f"{__name__}.cache_write:launcher", accepts=_write_takes, strided={"k_cache"}
)
declare("topk_transform", f"{__name__}.topk:launcher", accepts=_small_k, strided={"scores"})
QUERY = declare("indexer_query", f"{__name__}.query:launcher", accepts=takes_heads, strided={"q", "weights"})
