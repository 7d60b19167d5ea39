"""The indexer: our kernels, and where they lead."""

from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import (
    has_aligned_rows,
    require,
)
from backends.common.launch import ceil_pow2
from backends.nvidia.indexer import libraries  # noqa: F401
from backends.nvidia.runtime import CUDA_PRIORITY, PDL_PRIORITY, declare_cuda, declare_with_pdl
from backends.portable import indexer as portable

_TRITON_LOGITS_LEAD_UP_TO = 512  # Rows, from `hal bench indexer_logits`.


def _fits_wgmma(q: Tensor) -> str | None:
    return require(
        (q.dtype == torch.float8_e4m3fn, "e4m3fn"),
        (q.shape[1] <= 64 and q.shape[2] == 128, "at most 64 heads, and D = 128"),
    )


def _logits_take(
    platform: hal.Platform, q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, _: Tensor
) -> str | None:
    return _fits_wgmma(q) or require(
        (k_cache.shape[1] % 64 == 0, "pages of a multiple of 64 tokens"),
        (len(k_cache) and page_table.shape[1] * k_cache.shape[1] <= 2**30, "a page, and at most 2^30 scores a row"),
        (has_aligned_rows(k_cache, 1) and k_cache.stride(0), "pages that start at multiples of 16 bytes"),
    )


def _prefill_takes(platform: hal.Platform, q: Tensor, *tensors: Tensor, width: int | None) -> str | None:
    return _fits_wgmma(q) or portable.prefill_takes(platform, q, *tensors, width=width)


def _query_takes(
    platform: hal.Platform, q: Tensor, _: Tensor, __: Tensor, cos_sin: Tensor, *, fp8_dtype: Any, **options: Any
) -> str | None:
    return require(
        (q.itemsize == 2 and fp8_dtype in (None, torch.float8_e4m3fn), "bf16 or fp16, to e4m3fn"),
        (q.shape[2] == 128 and cos_sin.shape[1] % 16 == 0, "D = 128, and an R that is a multiple of 16"),
        (has_aligned_rows(q), "heads that are dense and 16-byte aligned"),
        (q.shape[0] * q.shape[1] <= 2**30, "at most 2^30 heads in all"),
    )


def _query_priority(platform: hal.Platform, q: Tensor, *_: Tensor, **__: Any) -> int:
    """Up to 256 heads in all, our Triton kernel has a program for each, and is done sooner."""
    return CUDA_PRIORITY if ceil_pow2(len(q)) * q.shape[1] > 256 else PDL_PRIORITY - 1


def _topk_takes(platform: hal.Platform, scores: Tensor, *_: Tensor, **__: Any) -> str | None:
    return require((scores.shape[1] <= 2**30, "L of at most 2^30"))


_TOPK_TRAITS: dict[str, Any] = {
    "accepts": _topk_takes,
    "strided": {"scores"},
    "extras": {"page_table=None", "starts"},
    "tactics": {f"blocks{blocks}": {"blocks": blocks} for blocks in (1, 2, 4, 8)},
}

declare_cuda(
    "indexer_logits",
    f"{__name__}.logits:launcher",
    accepts=_logits_take,
    strided={"k_cache"},
    tactics={"own_keys": {"shares_keys": False}, "shared_keys": {"shares_keys": True}},
)
declare_cuda("indexer_prefill_logits", f"{__name__}.prefill:launcher", accepts=_prefill_takes)
declare_cuda(
    "indexer_query",
    f"{__name__}.query:launcher",
    accepts=_query_takes,
    priority=_query_priority,
    strided={"q", "weights"},
)
declare_cuda("topk_transform", f"{__name__}.topk:launcher", **_TOPK_TRAITS)
declare_cuda(
    "topk_transform",
    f"{__name__}.topk:unordered_launcher",
    name="cuda_unordered",
    determinism="none",
    priority=CUDA_PRIORITY + 5,
    **_TOPK_TRAITS,
)
declare_with_pdl(portable.LOGITS, lambda platform, q, *_: PDL_PRIORITY if len(q) <= _TRITON_LOGITS_LEAD_UP_TO else 90)
declare_with_pdl(portable.CACHE_WRITE)
declare_with_pdl(portable.QUERY)
declare_with_pdl(portable.GATHER)
