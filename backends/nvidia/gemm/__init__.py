"""The dense GEMMs: our kernels, and where they lead."""

from typing import Any

from torch import Tensor

import hal
from backends.common.checks import has_aligned_rows, require
from backends.common.launch import ceil_pow2
from backends.nvidia.gemm import libraries, linear  # noqa: F401
from backends.nvidia.moe import grouped_takes
from backends.nvidia.runtime import CUDA_PRIORITY, PDL_PRIORITY, declare_cuda, declare_with_pdl
from backends.portable import gemm as portable

# Rows up to which each leads the libraries, from `hal bench gemm_bf16_fp32` and `hal bench gemm_fp8_block`.
_BF16_LEADS_UP_TO, _WIDE_BF16_LEADS_UP_TO, _WIDE_N = 256, 16, 2048
_TRITON_FP8_LEADS_UP_TO, _CUDA_FP8_LEADS_UP_TO = 128, 2048
# Where the CUDA kernel leads Triton's, by graph replay on an H200 at K = 4096.
_THIN_ROWS, _THIN_ROWS_OF_SMALL_RESULT, _SMALL_RESULT = 4, 15, 4096
_THIN_MIN_K, _THIN_MAX_K = 2048, 8192  # A shorter K leaves threads idle, and a longer one takes many rounds.


def _bf16_priority(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> int:
    most_rows = _BF16_LEADS_UP_TO if len(b) <= _WIDE_N else _WIDE_BF16_LEADS_UP_TO
    return PDL_PRIORITY if b.stride(1) == 1 and len(a) <= most_rows else 70


def _thin_bf16_takes(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> str | None:
    return require(
        (b.numel() and b.shape[1] <= 2**30, "N and K of at least 1, and K of at most 2^30"),
        (len(a) * len(b) < 2**31, "fewer than 2^31 results"),
    )


def is_thin(a: Tensor, b: Tensor) -> bool:
    """Whether thin_bf16.cu leads."""
    rows, K = a.shape
    has_few_rows = rows <= (_THIN_ROWS_OF_SMALL_RESULT if rows * len(b) <= _SMALL_RESULT else _THIN_ROWS)
    return has_few_rows and _THIN_MIN_K <= K <= _THIN_MAX_K and K % 8 == 0 and has_aligned_rows(b, 1)


def _thin_bf16_priority(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> int:
    """It must not lead at 16 rows. There "batch" picks one kernel for all, and this one is slow in a prefill."""
    return CUDA_PRIORITY if is_thin(a, b) else 40


def _cluster_bf16_takes(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> str | None:
    return require(
        (b.numel() and len(b) % 4 == 0 and b.shape[1] % 8 == 0, "rows of whole 16 bytes in b and the result"),
        (has_aligned_rows(b, 1) and b.stride(0), "rows of b that are dense and 16-byte aligned"),
    )


def _cluster_bf16_priority(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> int:
    return CUDA_PRIORITY - 10 if len(a) <= _BF16_LEADS_UP_TO else 60


def _triton_fp8_priority(platform: hal.Platform, a: Tensor, *_: Tensor, **__: Any) -> int:
    return PDL_PRIORITY if len(a) <= _TRITON_FP8_LEADS_UP_TO else 45


def _fp8_takes(platform: hal.Platform, a: Tensor, a_scale: Tensor, b: Tensor, *_: Tensor, **options: Any) -> str | None:
    return grouped_takes(platform, a, b[None], **options)


def _fp8_priority(platform: hal.Platform, a: Tensor, a_scale: Tensor, b: Tensor, *_: Tensor, **__: Any) -> int:
    """DeepGEMM leads in a long prefill, and where one wave of 128 x 128 tiles goes through a long K."""
    rows, K = ceil_pow2(len(a)), a.shape[1]  # A warm-up at powers of two must meet the kernel that serves.
    is_one_long_wave = rows > 256 and K > 4096 and 0.5 < rows * len(b) / 128**2 / platform.num_sms <= 1
    return 95 if rows > _CUDA_FP8_LEADS_UP_TO or is_one_long_wave else CUDA_PRIORITY


declare_cuda(
    "gemm_bf16_fp32",
    f"{__name__}.thin_bf16:launcher",
    accepts=_thin_bf16_takes,
    priority=_thin_bf16_priority,
    strided={"b"},
)
declare_cuda(
    "gemm_bf16_fp32",
    f"{__name__}.cluster_gemm:bf16_launcher",
    name="cuda_cluster",
    accepts=_cluster_bf16_takes,
    priority=_cluster_bf16_priority,
    strided={"b"},
    adapts_to_batch=True,
)
declare_cuda(
    "gemm_fp8_block",
    f"{__name__}.cluster_gemm:fp8_launcher",
    accepts=_fp8_takes,
    priority=_fp8_priority,
    extras={"e8m0"},
    strided={"b"},
    adapts_to_batch=True,
    tactics={f"{h}x{w}": {"rows": h, "columns": w, "splits": 1} for h, w in ((64, 64), (128, 128), (128, 256))},
)
declare_with_pdl(portable.BF16, _bf16_priority)
declare_with_pdl(portable.FP8_BLOCK, _triton_fp8_priority)
