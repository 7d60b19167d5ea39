"""The launch for thin_bf16.cu."""

from typing import Any

from torch import Tensor

from backends.common.checks import has_aligned_rows
from backends.common.launch import Run, Target, cdiv, ceil_pow2
from backends.nvidia.runtime import nvrtc

_THREADS, _MAX_TILE_ROWS = 256, 4
_MAX_PREFETCH_BYTES = 4 * 2**20
"""About what HBM delivers between two launches. More measured slower by graph replay on an H200."""


def launcher(target: Target, a: Tensor, b: Tensor, *, parts: int = 0, **_: Any) -> Run:
    """With `parts`, the bits are those of cluster_gemm.cu with so many splits."""
    (M, K), N, num_sms = a.shape, len(b), target.platform.num_sms
    columns = min(N, 2 if num_sms >= N else 4)
    column_tiles = cdiv(N, columns)
    # The bytes that one SM loads set the time, so SMs that would be idle take a share of the rows.
    max_rows = min(cdiv(ceil_pow2(M), max(num_sms // column_tiles, 1)), _MAX_TILE_ROWS)
    row_tiles = cdiv(M, max_rows)
    is_aligned = K % 8 == 0 and has_aligned_rows(b, 1)
    module = nvrtc.load(
        target,
        __file__,
        a.device,
        K=K,
        IS_ALIGNED=is_aligned,
        ROWS=max_rows,
        COLUMNS=columns,
        PARTS=parts,
        PREFETCH_BYTES=min(2 * K, _MAX_PREFETCH_BYTES // N // 512 * 512) if is_aligned else 0,
    )
    scalars = *b.stride(), M, N, row_tiles, cdiv(M, row_tiles)
    return nvrtc.Launch(module, "hal_gemm_bf16_fp32_thin_sm90", row_tiles * column_tiles, _THREADS, "qqiiii", *scalars)
