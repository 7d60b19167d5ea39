"""Dense and sparse MLA: our kernels, and where they lead."""

import functools
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import (
    has_aligned_rows,
    require,
)
from backends.common.flash_mla import CACHES, has_512_wide_values
from backends.common.launch import cdiv, ceil_pow2
from backends.nvidia.attention import libraries, paged_libraries, prepare_kernels, prepare_libraries  # noqa: F401
from backends.nvidia.runtime import CUDA_PRIORITY, declare_cuda, declare_with_pdl
from backends.portable import attention as portable
from ops.attention.cache import is_packed
from ops.attention.sparse import ENCODINGS, LENGTHS, V32_CACHE, V32_OPTIONS, WIDE_SLOTS

_HALVES = torch.bfloat16, torch.float16
# Up to where ours lead FlashMLA, from `hal bench mla_decode` and `hal bench sparse_mla_decode`.
_DENSE_QUERY_ROWS_WITH_16_HEADS, _DENSE_QUERY_ROWS_WITH_MORE = 768, 128
_PLAIN_ROWS_WITH_16_HEADS, _PLAIN_ROWS_WITH_A_LONG_LIST, _LONG_LIST = 512, 16, 1024
_PLAIN_HEADS_IN_ALL_ROWS = 4096
_BEHIND_OUR_FLASH_MLA_SCHEDULE = 105
"""And ahead of FlashMLA on its own schedule."""
_BEHIND_FLASH_MLA = 98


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
    """It reads the cache again for every 16 query rows; FlashMLA and our wgmma kernel, for every 64."""
    rows = q.shape[1] * q.shape[2]
    most = _DENSE_QUERY_ROWS_WITH_16_HEADS if rows <= 16 else _DENSE_QUERY_ROWS_WITH_MORE
    return CUDA_PRIORITY if len(q) * max(rows, 16) <= most else 95


def _dense_wgmma_priority(platform: hal.Platform, q: Tensor, *_: Tensor, **__: Any) -> int:
    return _BEHIND_OUR_FLASH_MLA_SCHEDULE if q.shape[1] * q.shape[2] > 16 else 90


def _sparse_takes(platform: hal.Platform, q: Tensor, *lists: Any, **options: Any) -> str | None:
    caches, packed = [cache for cache in lists[::2] if cache is not None], is_packed(lists[0])
    return require(
        (q.dtype in _HALVES[: 2 - packed], "a bf16 q, or an fp16 one with caches that are not packed"),
        has_512_wide_values(q, **options),
        (all(has_aligned_rows(cache, 2 - packed) for cache in caches), "cache rows that are 16-byte aligned"),
    )


def _sparse_priority(platform: hal.Platform, q: Tensor, *lists: Any, **__: Any) -> int:
    """It reads the caches again for every 16 heads, which is free only while most of the GPU is idle."""
    rows, heads, _head_dim = q.shape
    is_long = any(slots is not None and slots.shape[1] > _LONG_LIST for slots in lists[1::2])
    if not is_packed(lists[0]) and rows > (_PLAIN_ROWS_WITH_A_LONG_LIST if is_long else _PLAIN_ROWS_WITH_16_HEADS):
        return 90
    # In powers of two, since a warm-up at those must meet the kernel that serves.
    return CUDA_PRIORITY if heads <= 16 or ceil_pow2(rows) * cdiv(heads, 16) * 16 <= platform.num_sms else 90


def _sparse_wgmma_priority(platform: hal.Platform, q: Tensor, window_cache: Tensor, *_: Any, **__: Any) -> int:
    """FlashMLA unpacks a key once for 128 heads, and this kernel for every 64."""
    rows, heads, _head_dim = q.shape
    if not is_packed(window_cache):
        leads = heads % 64 or ceil_pow2(rows) * heads <= _PLAIN_HEADS_IN_ALL_ROWS
        return CUDA_PRIORITY - 10 if leads else _BEHIND_FLASH_MLA
    leads = heads <= 64 or ceil_pow2(rows) * heads <= 1024
    return CUDA_PRIORITY - 10 if leads else _BEHIND_OUR_FLASH_MLA_SCHEDULE


_declare_dense = functools.partial(declare_cuda, "mla_decode", accepts=_dense_takes, strided={"kv_cache"})
_declare_dense(f"{__name__}.dense:launcher", priority=_dense_priority)
_declare_dense(f"{__name__}.dense_wgmma:launcher", name="cuda_wgmma", priority=_dense_wgmma_priority)
_declare_sparse = functools.partial(
    declare_cuda,
    "sparse_mla_decode",
    accepts=_sparse_takes,
    strided=CACHES,
    extras=LENGTHS | WIDE_SLOTS | ENCODINGS | V32_CACHE | V32_OPTIONS,
    adapts_to_batch=True,
)
_declare_sparse(
    f"{__name__}.sparse:launcher",
    priority=_sparse_priority,
    tactics={f"splits{splits}": {"splits": splits, "octets": 2, "round": 2} for splits in (1, 2, 4)},
)
_declare_sparse(f"{__name__}.sparse_wgmma:launcher", name="cuda_wgmma", priority=_sparse_wgmma_priority)
declare_with_pdl(portable.SPARSE, priority=70)
declare_with_pdl(portable.CACHE_WRITE)
declare_with_pdl(portable.PAGED, priority=70)
declare_with_pdl(portable.KV_WRITE)
