"""What the vendors' GEMM adapters share."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import has_dense_rows, require, within_int32

# Tensor cores truncate as they accumulate. Past this K, one unsplit sum misses the op's 2e-5.
_LONGEST_EXACT_K = 8192


def has_too_long_k(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> bool:
    return a.shape[1] > _LONGEST_EXACT_K


def blas_takes(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> str | None:
    return require(
        (b.numel(), "N and K of at least 1"),
        (has_dense_rows(b) or has_dense_rows(b.T), "b with dense rows or columns, or torch would copy it"),
    )


def blas_gemm(lib: SimpleNamespace, a: Tensor, b: Tensor, *, out: Tensor, **_: Any) -> None:
    torch.mm(a, b.T, out_dtype=torch.float32, out=out)


def block_gemm_takes(
    column_multiple: int,
    platform: hal.Platform,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    *,
    out_dtype: torch.dtype,
    **_: Any,
) -> str | None:
    reason = require((a.dtype == b.dtype == platform.fp8_dtype, f"both operands in {platform.fp8_dtype}"))
    return reason or block_sizes_take(column_multiple, len(a), b, out_dtype)


def block_sizes_take(
    column_multiple: int, rows: int, b: Tensor | hal.PackedWeight, out_dtype: torch.dtype
) -> str | None:
    columns, K = b.shape
    return require(
        (out_dtype.itemsize == 2, "a result in bf16 or fp16"),
        (columns and columns % column_multiple == 0, f"N to be a positive multiple of {column_multiple}"),
        (K and K % 128 == 0, "K to be a positive multiple of 128"),
        (max(rows * K, b.nbytes, 2 * rows * columns) < 2**31, "matrices under 2 GiB"),
    )


def quantising_linear_takes(
    column_multiple: int, weight_dtype: torch.dtype, x: Tensor, weight: Tensor | hal.PackedWeight, fp8_activations: bool
) -> str | None:
    """For a `linear_fp8` made of a library's quantiser and its block GEMM."""
    return require(
        (fp8_activations, "fp8_activations=True"),
        (weight.dtype == weight_dtype, f"a weight in {weight_dtype}"),
        within_int32(x),
    ) or block_sizes_take(column_multiple, len(x), weight, x.dtype)
