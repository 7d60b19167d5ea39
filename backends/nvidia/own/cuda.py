"""Our kernels in CUDA C++: what each takes, and where it leads."""

from typing import Any

import torch
from torch import Tensor

import hal
from backends._common import four_bf16_streams, require
from backends._own import OwnKernel, declare
from backends._shared_sparse import CACHES
from backends.nvidia.registry import ONLY_HOPPER, backend
from backends.portable import catalog
from ops.grouped import result_dtype
from ops.sparse import PACKED_D, is_packed

_HALVES = torch.bfloat16, torch.float16


def _has_aligned_rows(tensor: Tensor, dims: int = 2) -> bool:
    """Whether the start, and the strides of the first `dims` dimensions, are multiples of 16 bytes."""
    steps = [stride * tensor.element_size() for stride in tensor.stride()[:dims]]
    return tensor.stride(-1) == 1 and not any(size % 16 for size in (tensor.data_ptr(), *steps))


def _mhc_takes(residual: Tensor, *_: Tensor, norm_weight: Tensor | None = None, **__: Any) -> str | None:
    hidden = residual.shape[2]
    # Its offsets have 64 bits, so any number of tokens will do.
    return four_bf16_streams(residual[:1]) or require(
        (hidden <= 2**20, "H of at most 2^20"),
        (norm_weight is None or hidden <= 2**14, "H of at most 2^14 for a norm_weight"),
        (norm_weight is None or norm_weight.dtype != torch.float16, "a bf16 or fp32 norm_weight"),
    )


def _grouped_takes(a: Tensor, b: Tensor, *_: Any, out_dtype: torch.dtype | None, **__: Any) -> str | None:
    (groups, columns, depth), size, result = b.shape, b.element_size(), result_dtype(a, out_dtype)
    return require(
        (result != torch.float32, "a bf16 or fp16 result"),
        (a.dtype == b.dtype and a.dtype in (result, torch.float8_e4m3fn), "operands of e4m3fn or the result's dtype"),
        (b.numel() and columns % 8 == 0 and depth * size % 16 == 0, "rows of whole 16 bytes in b and the result"),
        (_has_aligned_rows(b) and all(b.stride()), "rows of b that are dense and 16-byte aligned"),
        (groups <= 2047, "at most 2047 groups"),
    )


def _grouped_priority(platform: hal.Platform, a: Tensor, b: Tensor, *_: Tensor, **__: Any) -> int:
    """With a row or so to an expert, the portable kernel's narrower tiles fill the GPU better."""
    return 200 if len(a) > len(b) else 48


def _dense_priority(platform: hal.Platform, a: Tensor, a_scale: Tensor, b: Tensor, *_: Tensor, **__: Any) -> int:
    """DeepGEMM leads in a long prefill, and where one wave of 128 x 128 tiles goes through a long K."""
    rows, depth = a.shape
    is_one_long_wave = rows > 256 and depth > 4096 and 0.5 < rows * len(b) / 128**2 / platform.cores <= 1
    return 95 if rows >= 2048 or is_one_long_wave else 200


def _mla_takes(
    q: Tensor, kv_cache: Tensor, *_: Tensor, v_dim: int, q_scale: Any, kv_scale: Any, **__: Any
) -> str | None:
    return require(
        (q.dtype == kv_cache.dtype and q.dtype in _HALVES, "q and kv_cache both bf16 or both fp16"),
        (q_scale is None and kv_scale is None, "no q_scale or kv_scale"),
        (q.shape[3] == 576 and v_dim == 512, "D = 576 and v_dim = 512"),
        (_has_aligned_rows(kv_cache), "cache rows that are dense and 16-byte aligned"),
    )


def _mla_priority(platform: hal.Platform, q: Tensor, *_: Tensor, **__: Any) -> int:
    """Ours reads the cache again for every 16 query rows, and FlashMLA for every 64."""
    rows = q.shape[1] * q.shape[2]
    return 200 if len(q) * max(rows, 16) <= (768 if rows <= 16 else 128) else 95


def _indexer_takes(q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, _: Tensor) -> str | None:
    return require(
        (q.dtype == torch.float8_e4m3fn, "e4m3fn"),
        (q.shape[1] <= 64 and q.shape[2] == 128, "at most 64 heads, and D = 128"),
        (k_cache.shape[1] % 64 == 0, "pages of a multiple of 64 tokens"),
        (len(k_cache) and page_table.shape[1] * k_cache.shape[1] <= 2**30, "a page, and at most 2^30 scores a row"),
        (_has_aligned_rows(k_cache, 1) and k_cache.stride(0), "pages that start at multiples of 16 bytes"),
    )


def _sparse_takes(q: Tensor, *lists: Any, **_: Any) -> str | None:
    caches, packed = [cache for cache in lists[::2] if cache is not None], is_packed(lists[0])
    return require(
        (q.dtype in _HALVES[: 2 - packed], "a bf16 q, or an fp16 one with caches that are not packed"),
        (q.shape[2] == PACKED_D, f"D = {PACKED_D}"),
        (all(_has_aligned_rows(cache, 2 - packed) for cache in caches), "cache rows that are 16-byte aligned"),
    )


def _sparse_priority(platform: hal.Platform, q: Tensor, *lists: Any, **_: Any) -> int:
    """Ours reads the caches again for every 16 heads. FlashMLA takes 64 at a time, and pads fewer."""
    rows, heads, _depth = q.shape
    listed = sum(slots.numel() for slots in lists[1::2] if slots is not None)
    if heads <= 16 or (heads <= 32 and rows <= 256) or heads * listed <= 300_000:
        return 200
    return 90 if is_packed(lists[0]) or rows * heads <= 2048 else 60


def _cuda(op: str, plan: str, takes: Any, priority: Any = 200, **traits: Any) -> None:
    def accepts(platform: hal.Platform, *args: Tensor, **options: Any) -> str | None:
        return takes(*args, **options)

    needs = {"driver": "cuda.bindings.driver", "plan": f"backends.nvidia.kernels.{plan}"}
    kernel = OwnKernel(op, needs, accepts, **traits)
    declare(backend, kernel, "cuda", priority=priority, simulable=False, **ONLY_HOPPER)


_MHC_TACTICS = {f"warps{warps}": {"warps": warps} for warps in (4, 8)}
_cuda(
    "mhc_post_pre",
    "mhc:plan_post_pre",
    lambda x, *args, **options: _mhc_takes(*args, **options),
    extras=catalog.NORM,
    tactics=_MHC_TACTICS,
)
_cuda("mhc_pre", "mhc:plan_pre", _mhc_takes, extras=catalog.NORM)
_cuda("hc_head", "mhc:plan_pre", _mhc_takes)
_cuda(
    "grouped_gemm",
    "grouped_gemm:plan_grouped",
    _grouped_takes,
    _grouped_priority,
    strided=("b",),
    adapts_to_batch=False,
)
_cuda(
    "gemm_fp8_block",
    "thin_gemm:plan",
    lambda a, a_scale, b, b_scale, **options: _grouped_takes(a, b[None], **options),
    priority=_dense_priority,
    strided=("b",),
    tactics={f"{h}x{w}": {"rows": h, "columns": w, "splits": 1} for h, w in ((64, 64), (128, 128), (128, 256))},
)
_cuda("indexer_logits", "indexer:plan", _indexer_takes, strided=("k_cache",), adapts_to_batch=False)
_cuda(
    "sparse_mla_decode",
    "sparse_mla:plan",
    _sparse_takes,
    _sparse_priority,
    strided=tuple(CACHES),
    tactics={f"splits{splits}": {"splits": splits} for splits in (1, 2, 4)},
)
_cuda("mla_decode", "mla:plan", _mla_takes, _mla_priority, strided=("kv_cache",), adapts_to_batch=False)
_cuda(
    "topk_transform",
    "topk:plan",
    lambda scores, *_, **__: require((scores.shape[1] <= 2**30, "L of at most 2^30")),
    # Ours reads the scores several times, which is cheap only while the L2 cache holds most of them.
    priority=lambda platform, scores, *_, **__: 200 if scores.numel() <= 2**24 else 95,
    strided=("scores",),
    tactics={f"blocks{blocks}": {"blocks": blocks} for blocks in (1, 2, 4, 8)},
    adapts_to_batch=False,
)
