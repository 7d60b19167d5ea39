"""Dense and sparse MLA: our kernels, and where they lead."""

from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import (
    has_aligned_rows,
    require,
)
from backends.common.flash_mla import CACHES
from backends.common.launch import ceil_pow2
from backends.nvidia.attention import libraries, prepare_kernels, prepare_libraries  # noqa: F401
from backends.nvidia.runtime import CUDA_PRIORITY, declare_cuda, declare_with_pdl
from backends.portable import attention as portable
from ops.attention.cache import PACKED_D, is_packed

_HALVES = torch.bfloat16, torch.float16
# Up to where ours lead FlashMLA, from `hal bench mla_decode` and `hal bench sparse_mla_decode`.
_DENSE_QUERY_ROWS_WITH_16_HEADS, _DENSE_QUERY_ROWS_WITH_MORE = 768, 128
_SPARSE_ROWS_WITH_32_HEADS, _SPARSE_HEADS_TIMES_SLOTS = 256, 64 * 8 * 640
_UNPACKED_QUERY_ROWS = 2048
"""Beyond these, our Triton kernel is the faster one over caches that are not packed."""


def _dense_takes(
    platform: hal.Platform, q: Tensor, kv_cache: Tensor, *_: Tensor, v_dim: int, q_scale: Any, kv_scale: Any, **__: Any
) -> str | None:
    return require(
        (q.dtype == kv_cache.dtype and q.dtype in _HALVES, "q and kv_cache both bf16 or both fp16"),
        (q_scale is None and kv_scale is None, "no q_scale or kv_scale"),
        (q.shape[3] == 576 and v_dim == 512, "D = 576 and v_dim = 512"),
        (has_aligned_rows(kv_cache), "cache rows that are dense and 16-byte aligned"),
    )


def _dense_priority(platform: hal.Platform, q: Tensor, *_: Tensor, **__: Any) -> int:
    """Ours reads the cache again for every 16 query rows, and FlashMLA for every 64."""
    rows = q.shape[1] * q.shape[2]
    most = _DENSE_QUERY_ROWS_WITH_16_HEADS if rows <= 16 else _DENSE_QUERY_ROWS_WITH_MORE
    return CUDA_PRIORITY if len(q) * max(rows, 16) <= most else 95


def _sparse_takes(platform: hal.Platform, q: Tensor, *lists: Any, **_: Any) -> str | None:
    caches, packed = [cache for cache in lists[::2] if cache is not None], is_packed(lists[0])
    return require(
        (q.dtype in _HALVES[: 2 - packed], "a bf16 q, or an fp16 one with caches that are not packed"),
        (q.shape[2] == PACKED_D, f"D = {PACKED_D}"),
        (all(has_aligned_rows(cache, 2 - packed) for cache in caches), "cache rows that are 16-byte aligned"),
    )


def _sparse_priority(platform: hal.Platform, q: Tensor, *lists: Any, **_: Any) -> int:
    """Ours reads the caches again for every 16 heads. FlashMLA takes 64 at a time, and pads fewer."""
    rows, heads, _head_dim = q.shape
    # In powers of two, since a warm-up at those must meet the kernel that serves.
    listed = ceil_pow2(rows) * sum(slots.shape[1] for slots in lists[1::2] if slots is not None)
    if (
        heads <= 16
        or (heads <= 32 and rows <= _SPARSE_ROWS_WITH_32_HEADS)
        or heads * listed <= _SPARSE_HEADS_TIMES_SLOTS
    ):
        return CUDA_PRIORITY
    return 90 if is_packed(lists[0]) or rows * heads <= _UNPACKED_QUERY_ROWS else 60


declare_cuda(
    "mla_decode", f"{__name__}.dense:launcher", accepts=_dense_takes, priority=_dense_priority, strided={"kv_cache"}
)
declare_cuda(
    "sparse_mla_decode",
    f"{__name__}.sparse:launcher",
    accepts=_sparse_takes,
    priority=_sparse_priority,
    strided=CACHES,
    adapts_to_batch=True,
    tactics={f"splits{splits}": {"splits": splits} for splits in (1, 2, 4)},
)
declare_with_pdl(portable.SPARSE, priority=70)
declare_with_pdl(portable.CACHE_WRITE)
