"""The experts' GEMM and its offsets: our kernels, and where they lead."""

from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import (
    has_aligned_rows,
    require,
)
from backends.common.in_house import declare_in_house
from backends.common.launch import ceil_pow2
from backends.nvidia import HOPPER, backend
from backends.nvidia.moe import fused_libraries, libraries, mxfp4_kernels, route_libraries  # noqa: F401
from backends.nvidia.runtime import CUDA_PRIORITY, PDL_HOOKS, declare_cuda, declare_with_pdl
from backends.portable import moe as portable
from ops.moe import result_dtype


def grouped_takes(
    platform: hal.Platform, a: Tensor, b: Tensor, *_: Any, out_dtype: torch.dtype | None, **__: Any
) -> str | None:
    (groups, columns, K), size, result = b.shape, b.element_size(), result_dtype(a, out_dtype)
    return require(
        (result != torch.float32, "a bf16 or fp16 result"),
        (a.dtype == b.dtype and a.dtype in (result, torch.float8_e4m3fn), "operands of e4m3fn or the result's dtype"),
        (b.numel() and columns % 8 == 0 and K * size % 16 == 0, "rows of whole 16 bytes in b and the result"),
        (has_aligned_rows(b) and all(b.stride()), "rows of b that are dense and 16-byte aligned"),
        (groups <= 2047, "at most 2047 groups"),
    )


def _grouped_priority(platform: hal.Platform, a: Tensor, b: Tensor, *_: Tensor, **__: Any) -> int:
    """With a row or so to an expert, the portable kernel's narrower tiles fill the GPU better."""
    return CUDA_PRIORITY if len(a) > len(b) else 48


def _fused_fp8_takes(
    platform: hal.Platform, x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, **given: Any
) -> str | None:
    is_fp8 = w13.dtype == torch.float8_e4m3fn and given["w13_scale"].dtype == torch.float32
    return (
        require(
            (is_fp8 and given["fp8_activations"], "e4m3fn weights with f32 scales, and fp8_activations=True"),
            (w13.shape[2] % 128 == w2.shape[2] % 128 == 0, "H and I to be multiples of 128"),
            (0 < ids.numel() < 2**30, "M * k from 1 to 2^30"),
        )
        or grouped_takes(platform, w13, w13, out_dtype=x.dtype)
        or grouped_takes(platform, w2, w2, out_dtype=x.dtype)
    )


def _fused_fp8_priority(platform: hal.Platform, x: Tensor, w13: Tensor, *tensors: Tensor, **_: Any) -> int:
    """With few experts in use, the portable kernel's narrower tiles fill the GPU better."""
    return CUDA_PRIORITY if 2 * ceil_pow2(len(x)) * tensors[-1].shape[1] > len(w13) else 48


declare_cuda(
    "grouped_gemm",
    f"{__name__}.grouped_gemm:launcher",
    accepts=grouped_takes,
    priority=_grouped_priority,
    strided={"b"},
)
declare_in_house(
    backend,
    "fused_moe",
    "cuda_fp8",
    f"{__name__}.fused_fp8:launcher",
    needs={"driver": "cuda.bindings.driver", "triton": "triton", **PDL_HOOKS},
    accepts=_fused_fp8_takes,
    priority=_fused_fp8_priority,
    strided={"w13", "w2"},
    archs=HOPPER,
    simulable=False,
)
declare_with_pdl(portable.SPLITS)
declare_with_pdl(portable.ROUTE)
declare_with_pdl(portable.FUSED)
