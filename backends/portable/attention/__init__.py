"""Dense and sparse MLA, grouped-query attention, and their caches' writers."""

from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import (
    require,
    word_aligned_pages,
)
from backends.common.mla_splits import product_dtype
from backends.portable.rope import narrow_heads
from backends.portable.runtime import declare
from ops.attention.sparse import ENCODINGS, LENGTHS, V32_CACHE, V32_OPTIONS, WIDE_SLOTS, value_width


def _fits_on_chip(platform: hal.Platform, q: Tensor, kv_cache: Tensor, *_: Tensor, v_dim: int, **__: Any) -> str | None:
    is_narrow = product_dtype(q, kv_cache) != torch.float32
    is_tight = platform.vendor == "nvidia" and platform.shared_memory < 128 * 1024
    return require(
        (v_dim <= 512 and q.shape[3] <= 640, "v_dim of at most 512 and D of at most 640"),
        (is_narrow or not is_tight or q.shape[3] <= 256, "bf16, fp16 or fp8 to fit in this GPU's shared memory"),
    )


def _sparse_takes(platform: hal.Platform, q: Tensor, *lists: Tensor | None, **options: Any) -> str | None:
    fits = value_width(q, **options) <= 512 and q.shape[2] <= 576
    return require((fits, "D of at most 512, or of at most 576 with such a v_dim"), word_aligned_pages(*lists[::2]))


def _write_takes(platform: hal.Platform, kv: Tensor, cache: Tensor, slots: Tensor, **_: Any) -> str | None:
    return require(word_aligned_pages(cache))


declare("mla_decode", f"{__name__}.dense:launcher", accepts=_fits_on_chip, strided={"kv_cache"}, adapts_to_batch=True)
SPARSE = declare(
    "sparse_mla_decode",
    f"{__name__}.sparse:launcher",
    accepts=_sparse_takes,
    strided={"window_cache", "compressed_cache"},
    extras=LENGTHS | WIDE_SLOTS | ENCODINGS | V32_CACHE | V32_OPTIONS,
    adapts_to_batch=True,
)
CACHE_WRITE = declare(
    "sparse_cache_write",
    f"{__name__}.cache_write:launcher",
    accepts=_write_takes,
    strided={"cache"},
    extras={"fp8_dtype", *V32_CACHE},
)


def _prepare_takes(platform: hal.Platform, q: Tensor, *tensors: Tensor, **_: Any) -> str | None:
    return require(narrow_heads(q.shape[2]), word_aligned_pages(tensors[3]))


def _compress_takes(platform: hal.Platform, *tensors: Tensor, **_: Any) -> str | None:
    norm_weight, cache = tensors[3], tensors[-2]
    return require(narrow_heads(len(norm_weight)), word_aligned_pages(cache))


PREPARE = declare("qkv_prepare", f"{__name__}.prepare:launcher", accepts=_prepare_takes, strided={"q", "kv", "cache"})
COMPRESS = declare(
    "compress_kv",
    f"{__name__}.compress:launcher",
    accepts=_compress_takes,
    strided={"kv", "score", "state", "state_table", "cache"},
)


def _paged_takes(platform: hal.Platform, q: Tensor, *_: Tensor, **__: Any) -> str | None:
    return require((q.shape[2] <= 256, "D of at most 256"))


def _kv_write_takes(platform: hal.Platform, k: Tensor, *_: Tensor, **__: Any) -> str | None:
    return require(narrow_heads(k.shape[2]))


PAGED = declare(
    "paged_attention",
    f"{__name__}.paged:launcher",
    accepts=_paged_takes,
    strided={"q", "k_cache", "v_cache"},
    adapts_to_batch=True,
)
KV_WRITE = declare(
    "kv_cache_write",
    f"{__name__}.kv_write:launcher",
    accepts=_kv_write_takes,
    strided={"k", "v", "k_cache", "v_cache"},
)
