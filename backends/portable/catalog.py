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


def _projects(residual: Tensor) -> str | None:
    return require((residual.shape[1] in (4, 8), "4 or 8 streams"), (residual.shape[2] <= 2**20, "H of at most 2^20"))


def _small_k(platform: hal.Platform, *_: Tensor, k: int, page_size: int) -> str | None:
    return require((k <= 2048, "k of at most 2048"))


def _fits_on_chip(platform: hal.Platform, q: Tensor, kv_cache: Tensor, *_: Tensor, v_dim: int, **__: Any) -> str | None:
    is_narrow = product_dtype(q, kv_cache) != torch.float32
    is_tight = platform.vendor == "nvidia" and platform.shared_memory < 128 * 1024
    return require(
        (v_dim <= 512 and q.shape[3] <= 640, "v_dim of at most 512 and D of at most 640"),
        (is_narrow or not is_tight or q.shape[3] <= 256, "bf16, fp16 or fp8 to fit in this GPU's shared memory"),
    )


_GEMM_TACTICS = {f"splits{splits}": {"splits": splits} for splits in (1, 4, 16)}

KERNELS = [
    _triton("hc_combine", "hc_combine:plan", lambda _, r, pre: _few_streams(r), adapts_to_batch=False),
    _triton("mhc_post", "mhc_post:plan", lambda _, x, r, *gates: _few_streams(r), adapts_to_batch=False),
    _triton("mhc_pre", "mhc_pre:plan_pre", lambda _, r, *rest, **options: _projects(r)),
    _triton("mhc_post_pre", "mhc_pre:plan_post_pre", lambda _, x, r, *rest, **options: _projects(r)),
    _triton("hc_head", "mhc_pre:plan_pre", lambda _, r, *rest, **options: _projects(r)),
    _triton("gemm_bf16_fp32", "gemm:plan", strided=("b",), tactics=_GEMM_TACTICS),
    _triton("topk_transform", "topk:plan", _small_k, strided=("scores",), adapts_to_batch=False),
    _triton("markov_greedy_step", "markov:plan", strided=("base_logits", "w1", "w2")),
    _triton("mla_decode", "mla:plan", _fits_on_chip, strided=("kv_cache",)),
    _triton("grouped_splits", "grouped_splits:plan", strided=("split_sizes",), adapts_to_batch=False),
]
