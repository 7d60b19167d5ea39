"""What our Triton kernels take. The portable backend declares them, and a vendor's may again, with hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import hal
from backends._common import require
from backends._mla_splits import product_dtype
from backends._own import OwnKernel

TRITON = hal.Library(install="pip install 'triton>=3.6' on NVIDIA; on ROCm and Hygon, the vendor's own build of it")


def _triton(op: str, plan: str, accepts: Callable[..., str | None] | None = None, **traits: Any) -> OwnKernel:
    return OwnKernel(op, {"triton": "triton", "plan": f"backends.portable.kernels.{plan}"}, accepts, **traits)


def _few_streams(residual: Tensor) -> str | None:
    return require((residual.shape[1] <= 8, "at most 8 streams"))


def _projects(residual: Tensor, norm_weight: Tensor | None = None, **options: Any) -> str | None:
    _, streams, hidden = residual.shape
    return require(
        (streams in (4, 8), "4 or 8 streams"),
        (hidden <= 2**20, "H of at most 2^20"),
        (norm_weight is None or hidden <= 2**14, "H of at most 2^14 for a norm_weight"),
    )


def _small_k(platform: hal.Platform, *_: Tensor, k: int, page_size: int) -> str | None:
    return require((k <= 2048, "k of at most 2048"))


def _fits_on_chip(platform: hal.Platform, q: Tensor, kv_cache: Tensor, *_: Tensor, v_dim: int, **__: Any) -> str | None:
    is_narrow = product_dtype(q, kv_cache) != torch.float32
    is_tight = platform.vendor == "nvidia" and platform.shared_memory < 128 * 1024
    return require(
        (v_dim <= 512 and q.shape[3] <= 640, "v_dim of at most 512 and D of at most 640"),
        (is_narrow or not is_tight or q.shape[3] <= 256, "bf16, fp16 or fp8 to fit in this GPU's shared memory"),
    )


def _small_groups(platform: hal.Platform, x: Tensor, *, group_size: int, **_: Any) -> str | None:
    return require((min(group_size, x.shape[-1]) <= 2**14, "groups of at most 2^14 values"))


def _few_groups(platform: hal.Platform, a: Tensor, b: Tensor, *_: Tensor, **__: Any) -> str | None:
    return require((len(b) <= 8190, "at most 8190 groups"))


def _aligned_pages(*caches: Tensor | None) -> tuple[bool, str]:
    packed = (cache for cache in caches if cache is not None and cache.dtype == torch.uint8)
    is_aligned = all(cache.data_ptr() % 4 == cache.stride(0) % 4 == cache.shape[2] % 4 == 0 for cache in packed)
    return is_aligned, "packed pages and tokens that are 4-byte aligned"


def _indexer_takes(
    platform: hal.Platform, q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, _: Tensor
) -> Any:
    return require(
        (q.shape[1] <= 128 and q.shape[2] <= 128, "at most 128 heads and D of at most 128"),
        (page_table.shape[1] * k_cache.shape[1] <= 2**30, "at most 2^30 scores a row"),
        _aligned_pages(k_cache),
    )


def _sparse_takes(platform: hal.Platform, q: Tensor, *lists: Tensor | None, **_: Any) -> str | None:
    return require((q.shape[2] <= 512, "D of at most 512"), _aligned_pages(*lists[::2]))


def _writer(op: str, plan: str, cache: str) -> OwnKernel:
    def accepts(platform: hal.Platform, *tensors: Tensor) -> str | None:
        return require(_aligned_pages(tensors[-2]))

    return _triton(op, f"cache_write:{plan}", accepts, strided=(cache,), adapts_to_batch=False)


NORM = ("norm_weight",)
_GEMM_TACTICS = {f"splits{splits}": {"splits": splits} for splits in (1, 4, 16)}

KERNELS = [
    _triton("hc_combine", "hc_combine:plan", lambda _, r, pre: _few_streams(r), adapts_to_batch=False),
    _triton("mhc_post", "mhc_post:plan", lambda _, x, r, *gates: _few_streams(r), adapts_to_batch=False),
    _triton("mhc_pre", "mhc_pre:plan_pre", lambda _, r, *rest, **options: _projects(r, **options), extras=NORM),
    _triton("mhc_post_pre", "mhc_pre:plan_post_pre", lambda _, x, r, *rest, **kw: _projects(r, **kw), extras=NORM),
    _triton("hc_head", "mhc_pre:plan_pre", lambda _, r, *rest, **options: _projects(r)),
    _triton("gemm_bf16_fp32", "gemm:plan", strided=("b",), tactics=_GEMM_TACTICS),
    _triton("topk_transform", "topk:plan", _small_k, strided=("scores",), adapts_to_batch=False),
    _triton("markov_greedy_step", "markov:plan", strided=("base_logits", "w1", "w2")),
    _triton("mla_decode", "mla:plan", _fits_on_chip, strided=("kv_cache",)),
    _triton("grouped_splits", "grouped_splits:plan", strided=("split_sizes",), adapts_to_batch=False),
    _triton("rms_norm", "norm:plan", strided=("x",), adapts_to_batch=False),
    _triton("add_rms_norm", "norm:plan_add", strided=("x", "residual"), adapts_to_batch=False),
    _triton("swiglu", "swiglu:plan", strided=("x", "up"), adapts_to_batch=False),
    _triton("quant_fp8", "quant:plan", _small_groups, strided=("x",), adapts_to_batch=False),
    _triton("gemm_fp8_block", "block_gemm:plan_dense", strided=("b",), tactics=_GEMM_TACTICS),
    _triton("grouped_gemm", "block_gemm:plan_grouped", _few_groups, strided=("b",)),
    _triton("indexer_logits", "indexer:plan", _indexer_takes, strided=("k_cache",), adapts_to_batch=False),
    _writer("indexer_cache_write", "plan_indexer", "k_cache"),
    _triton("sparse_mla_decode", "sparse_mla:plan", _sparse_takes, strided=("window_cache", "compressed_cache")),
    _writer("sparse_cache_write", "plan_sparse", "cache"),
]
