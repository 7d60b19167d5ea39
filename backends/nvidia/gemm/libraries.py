"""The dense GEMMs on cuBLAS, DeepGEMM and FlashInfer."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import hal
from backends.common.checks import (
    require,
)
from backends.common.gemm import blas_gemm, blas_takes, block_gemm_takes, has_too_long_k
from backends.common.in_house import declare_launcher
from backends.nvidia import AMPERE_ON, HOPPER, HOPPER_AND_BLACKWELL, HOPPER_ON, backend
from backends.nvidia.runtime import PDL_HOOKS
from backends.nvidia.runtime.deep_gemm import (
    PACKED_SCALES_BONUS,
    RUNTIME,
    UE8M0,
    operands_take,
    scales_for_gemm,
    scales_take,
    start_runtime,
)
from backends.nvidia.runtime.graph_pools import make_workspace
from hal.base.layout import contiguous_copy

backend.kernel(
    "gemm_bf16_fp32",
    "cublas",
    accepts=blas_takes,
    lossy=has_too_long_k,
    strided={"b"},
    determinism="run",
    archs=AMPERE_ON,
    writes_out=True,
    simulable=False,
)(blas_gemm)


def _deep_gemm_bf16_takes(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> str | None:
    return require((b.numel() and len(b) % 8 == 0 and b.shape[1] % 8 == 0, "N and K to be multiples of 8"))


@backend.kernel(
    "gemm_bf16_fp32",
    "deep_gemm",
    needs={"gemm": "deep_gemm:bf16_gemm_nt"},
    accepts=_deep_gemm_bf16_takes,
    lossy=has_too_long_k,
    determinism="run",
    archs=HOPPER_AND_BLACKWELL,
    priority=90,
    writes_out=True,
)
def deep_gemm_bf16(lib: SimpleNamespace, a: Tensor, b: Tensor, *, out: Tensor, **_: Any) -> None:
    make_workspace(a.device, lib.gemm, a, b, out)  # Newer builds call cuBLASLt.
    lib.gemm(a, b, out)


def _deep_gemm_takes(
    platform: hal.Platform, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Any, *, out_dtype: Any, power_of_two: bool
) -> str | None:
    n_multiple = 8 if isinstance(b_scale, Tensor) else 128
    return operands_take(a, b, out_dtype, torch.float8_e4m3fn, n_multiple, 16) or scales_take(platform, power_of_two)


def _is_by_columns(scales: Tensor) -> bool:
    """As both libraries' kernels read them. An engine that keeps its scales so spares a launch."""
    return scales.stride() == (1, -(-len(scales) // 4) * 4) and scales.data_ptr() % 16 == 0


_DEEP_GEMM_NEEDS = {"gemm": "deep_gemm:fp8_gemm_nt", **RUNTIME}
_declare_deep_gemm = functools.partial(
    backend.kernel,
    "gemm_fp8_block",
    needs=_DEEP_GEMM_NEEDS,
    accepts=_deep_gemm_takes,
    strided={"a_scale"},
    determinism="run",
    writes_out=True,
)


@_declare_deep_gemm("deep_gemm_packed", archs=HOPPER_ON - HOPPER, formats=UE8M0, priority=100 + PACKED_SCALES_BONUS)
@_declare_deep_gemm("deep_gemm", archs=HOPPER_ON)
def deep_gemm(
    lib: SimpleNamespace, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Any, *, out: Tensor, **_: Any
) -> None:
    start_runtime(lib, a.device)
    if not _is_by_columns(a_scale) and (a_scale.stride() != (a_scale.shape[1], 1) or a_scale.data_ptr() % 16):
        a_scale = contiguous_copy(a_scale)
    lib.gemm((a, a_scale), (b, scales_for_gemm(b_scale)), out)


def _turned_priority(platform: hal.Platform, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, **_: Any) -> int:
    """On Blackwell, DeepGEMM packs the scales in a launch of its own anyway."""
    is_needed = torch.float32 != a_scale.dtype or torch.float32 != b_scale.dtype
    return 105 if is_needed or (platform.arch == "sm90" and not _is_by_columns(a_scale)) else 85


declare_launcher(
    backend,
    "gemm_fp8_block",
    "deep_gemm_turned",
    f"{__package__}.deep_gemm_scales:launcher",
    needs={**_DEEP_GEMM_NEEDS, "triton": "triton", **PDL_HOOKS},
    accepts=_deep_gemm_takes,
    determinism="run",
    archs=HOPPER_ON,
    extras={"e8m0"},
    priority=_turned_priority,
    writes_out=True,
)


@backend.kernel(
    "gemm_fp8_block",
    "flashinfer",
    needs={"gemm": "flashinfer.gemm:fp8_blockscale_gemm_sm90"},
    accepts=lambda _, a, a_scale, b, b_scale, out_dtype, **__: operands_take(
        a, b, out_dtype, torch.float8_e4m3fn, 64, 128
    ),
    strided={"a_scale"},
    determinism="run",
    archs=HOPPER,
    writes_out=True,
    priority=90,
)
def flashinfer(
    lib: SimpleNamespace, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *, out: Tensor, **_: Any
) -> None:
    if len(a) % 4 or not _is_by_columns(a_scale):  # It reads whole fours, whatever the shape and strides say.
        a_scale = a_scale.new_empty(a_scale.shape[1], -(-len(a) // 4) * 4).T[: len(a)].copy_(a_scale)
    lib.gemm(a, b, a_scale, b_scale, out=out)


# On Blackwell it takes any scales, where DeepGEMM takes only powers of two.
@backend.kernel(
    "gemm_fp8_block",
    "flashinfer_groupwise",
    needs={"gemm": "flashinfer.gemm:gemm_fp8_nt_groupwise"},
    accepts=functools.partial(block_gemm_takes, 128),
    archs=HOPPER_ON - HOPPER,
    priority=90,
)
def flashinfer_groupwise(
    lib: SimpleNamespace, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *, out_dtype: torch.dtype, **_: Any
) -> Tensor:
    rows = len(a)
    if missing := -rows % 4:  # It wants whole fours of rows.
        a, a_scale = pad(a.view(torch.uint8), (0, 0, 0, missing)).view(a.dtype), pad(a_scale, (0, 0, 0, missing))
    options = {"scale_major_mode": "K", "out_dtype": out_dtype}
    make_workspace(a.device, lib.gemm, a, b, a_scale, b_scale, **options)  # Its kernels leave it unused.
    return lib.gemm(a, b, a_scale, b_scale, **options)[:rows]
