"""What the vendors' adapters for the indexer's scores and top-k share."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import has_dense_rows, is_power_of_two, require, within_int32
from ops.indexer import usable_lengths


def paged_logits_take(platform: hal.Platform, q: Tensor, k_cache: Tensor, page_table: Tensor) -> str | None:
    return require(
        (q.dtype == platform.fp8_dtype, f"q in {platform.fp8_dtype}"),
        (q.shape[1] in (32, 64) and q.shape[2] == 128, "32 or 64 heads of 128"),
        (len(k_cache) and page_table.shape[1], "at least one page"),
        (max(q.nbytes, k_cache.nbytes, 4 * page_table.numel() * k_cache.shape[1]) < 2**31, "tensors under 2 GiB"),
    )


def ranged_logits_take(
    platform: hal.Platform, q: Tensor, weights: Tensor, keys: Tensor, *_: Tensor, **__: Any
) -> str | None:
    return require(
        (q.dtype == platform.fp8_dtype, f"q in {platform.fp8_dtype}"),
        (q.shape[1] in (32, 64) and q.shape[2] == 128, "32 or 64 heads of 128"),
        (len(keys) and len(q) < 2**16, "at least one key, and fewer than 65536 rows"),
        (max(q.nbytes, keys.nbytes, 4 * len(q) * (len(keys) + 256)) < 2**31, "tensors under 2 GiB"),
    )


def from_own_starts(
    score: Callable[[Tensor, Tensor], Tensor], starts: Tensor, ends: Tensor, count: int, width: int | None
) -> Tensor:
    """For a library that leaves each score in its key's column. `score` gets ranges within the `count` keys."""
    starts = starts.clamp(0, count)
    ends = torch.maximum(ends.clamp(max=count), starts)
    columns = starts[:, None] + torch.arange(count if width is None else width, device=starts.device)
    is_past = columns >= ends[:, None]
    return score(starts, ends).gather(1, columns.clamp_(max=count - 1)).masked_fill_(is_past, -torch.inf)


def paged_topk_takes(scores: Tensor, page_table: Tensor, page_size: int) -> str | None:
    return require(
        (scores.shape[1] and page_table.shape[1], "at least one score and one page a row"),
        (has_dense_rows(scores), "scores with dense rows"),
        (is_power_of_two(page_size), "page_size to be a power of two"),
        within_int32(scores),
    )


def sglang_style_topk(
    lib: SimpleNamespace,
    scores: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    *,
    k: int,
    page_size: int,
    out: tuple[Tensor, Tensor],
) -> None:
    """sgl-kernel and LightOp take the same six arguments, under different names, and sgl-kernel trusts the lengths."""
    slots, positions = out
    lib.topk(scores, usable_lengths(scores, seq_lens, page_table, page_size), page_table, slots, page_size, positions)


def declare_sgl_kernel_topk(declare: Callable[..., Any]) -> None:
    def takes(platform: hal.Platform, scores: Tensor, _: Tensor, page_table: Tensor, *, k: int, page_size: int) -> Any:
        return require((k <= 1024, "k of at most 1024")) or paged_topk_takes(scores, page_table, page_size)

    def may_drop_winners(platform: hal.Platform, scores: Tensor, *_: Tensor, **__: int) -> bool:
        """It buckets the scores, and keeps only so many candidates of the bucket at the cut."""
        return scores.shape[1] > (16384 if platform.arch == "gfx950" else 6144)

    needs = {"topk": "sgl_kernel:torch.ops.sgl_kernel.deepseek_v4_topk_transform_512"}
    declare(
        "topk_transform",
        "sgl_kernel",
        needs=needs,
        accepts=takes,
        lossy=may_drop_winners,
        strided={"scores"},
        writes_out=True,
    )(sglang_style_topk)
