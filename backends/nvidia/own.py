"""Our kernels that need Hopper: the Triton ones with programmatic dependent launch, and those in CUDA C++."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hal
from backends._common import ON_HOPPER, four_bf16_streams, require
from backends._own import OwnKernel, declare, planner
from backends._shared_adapters import FLASH_MLA_NEEDS, flash_mla_takes
from backends._shared_sparse import CACHES, packed_takes
from backends.nvidia.attention import FLASH_MLA_HEADS
from backends.nvidia.registry import backend
from backends.portable import catalog
from ops.grouped import result_dtype

_ON_HOPPER: dict[str, Any] = {"archs": {"sm90"}, "verified": ON_HOPPER}
_DEPENDENT_LAUNCH = "backends.nvidia.kernels.dependent_launch"


def _gemm_priority(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> int:
    return 150 if b.stride(1) == 1 and len(a) <= (256 if len(b) <= 2048 else 16) else 70


def _mla_priority(platform: hal.Platform, q: Tensor, *_: Tensor, **__: Any) -> int:
    """Ours reads the cache again for every 16 query rows, and FlashMLA for every 64."""
    rows = q.shape[1] * q.shape[2]
    return 200 if len(q) * max(rows, 16) <= (768 if rows <= 16 else 128) else 95


# With more launches in flight, the others gain nothing or lose.
_DEPENDENT_LAUNCH_PRIORITIES: dict[str, Any] = {
    "hc_combine": 150,
    "mhc_post": 150,
    "gemm_bf16_fp32": _gemm_priority,
    "markov_greedy_step": 150,
    "grouped_splits": 150,
    "rms_norm": 150,
    "add_rms_norm": 150,
    "swiglu": 150,
    "quant_fp8": 150,
    "gemm_fp8_block": lambda platform, a, *_, **__: 150 if len(a) <= 32 else 70,
    "grouped_gemm": 90,
    "indexer_logits": 150,
    "indexer_cache_write": 150,
    "sparse_mla_decode": 70,
    "sparse_cache_write": 150,
}

for _kernel in catalog.KERNELS:
    if _kernel.op in _DEPENDENT_LAUNCH_PRIORITIES:
        _needs = {**_kernel.needs, "hooks": f"{_DEPENDENT_LAUNCH}:HOOKS"}
        _priority = _DEPENDENT_LAUNCH_PRIORITIES[_kernel.op]
        declare(backend, replace(_kernel, needs=_needs), "triton_pdl", priority=_priority, **_ON_HOPPER)

backend.kernel(
    "mla_decode",
    "flash_mla_scheduled",
    needs={
        **FLASH_MLA_NEEDS,
        "triton": "triton",
        "hooks": f"{_DEPENDENT_LAUNCH}:BEFORE_FLASH_MLA",
        "plan": "backends.nvidia.kernels.flash_mla_schedule:plan",
    },
    accepts=flash_mla_takes,
    determinism="run",
    priority=110,
    planned=True,
    simulable=False,
    **_ON_HOPPER,
)(planner(invariant=False))


def _sparse_takes(platform: hal.Platform, q: Tensor, *lists: Tensor | None, **options: Any) -> str | None:
    # Our schedule takes more rows than FlashMLA's own.
    refusal = packed_takes(FLASH_MLA_HEADS, platform, q[:1], *lists, **options)
    return refusal or require((len(q) <= 16384, "at most 16384 rows"))


backend.kernel(
    "sparse_mla_decode",
    "flash_mla_scheduled",
    needs={**FLASH_MLA_NEEDS, "triton": "triton", "plan": "backends.nvidia.kernels.flash_mla_sparse:plan"},
    accepts=_sparse_takes,
    strided=CACHES,
    determinism="run",
    priority=110,
    planned=True,
    simulable=False,
    **_ON_HOPPER,
)(planner(invariant=False))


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
    is_aligned = b.data_ptr() % 16 == 0 and all(stride * size % 16 == 0 < stride for stride in b.stride()[:2])
    return require(
        (result != torch.float32, "a bf16 or fp16 result"),
        (a.dtype == b.dtype and a.dtype in (result, torch.float8_e4m3fn), "operands of e4m3fn or the result's dtype"),
        (b.numel() and columns % 8 == 0 and depth * size % 16 == 0, "rows of whole 16 bytes in b and the result"),
        (b.stride(2) == 1 and is_aligned, "rows of b that are dense and 16-byte aligned"),
        (groups <= 2047, "at most 2047 groups"),
    )


def _mla_takes(
    q: Tensor, kv_cache: Tensor, *_: Tensor, v_dim: int, q_scale: Any, kv_scale: Any, **__: Any
) -> str | None:
    is_aligned = kv_cache.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in kv_cache.stride()[:2])
    return require(
        (
            q.dtype == kv_cache.dtype and q.dtype in (torch.bfloat16, torch.float16),
            "q and kv_cache both bf16 or both fp16",
        ),
        (q_scale is None and kv_scale is None, "no q_scale or kv_scale"),
        (q.shape[3] == 576 and v_dim == 512, "D = 576 and v_dim = 512"),
        (kv_cache.stride(2) == 1 and is_aligned, "cache rows that are dense and 16-byte aligned"),
    )


def _cuda(op: str, plan: str, takes: Any, priority: Any = 200, **traits: Any) -> None:
    def accepts(platform: hal.Platform, *args: Tensor, **options: Any) -> str | None:
        return takes(*args, **options)

    needs = {"driver": "cuda.bindings.driver", "plan": f"backends.nvidia.kernels.{plan}"}
    kernel = OwnKernel(op, needs, accepts, **traits)
    declare(backend, kernel, "cuda", priority=priority, simulable=False, **_ON_HOPPER)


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
_cuda("grouped_gemm", "grouped_gemm:plan_grouped", _grouped_takes, strided=("b",), adapts_to_batch=False)
_cuda(
    "gemm_fp8_block",
    "grouped_gemm:plan_dense",
    lambda a, a_scale, b, b_scale, **options: _grouped_takes(a, b[None], **options),
    priority=80,
    strided=("b",),
    adapts_to_batch=False,
)
_cuda("mla_decode", "mla:plan", _mla_takes, _mla_priority, strided=("kv_cache",), adapts_to_batch=False)
_cuda(
    "topk_transform",
    "topk:plan",
    lambda scores, *_, **__: require((scores.shape[1] <= 2**30, "L of at most 2^30")),
    strided=("scores",),
    tactics={f"blocks{blocks}": {"blocks": blocks} for blocks in (1, 2, 4, 8)},
    adapts_to_batch=False,
)
