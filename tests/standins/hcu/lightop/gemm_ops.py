import enum

import torch
from standin_kit import block_gemm
from standin_kit.library import require, require_contiguous, require_dtype
from standin_kit.memory import unwritten, vectors_at, view_at
from standin_kit.rows import HALF_DTYPES

from ._library import ARCH, library


class BlockSize(enum.IntEnum):
    block_64x64 = 0
    block_128x128 = 1


@library.function
def hipblaslt_w8a8_blockwise_gemm(a, b, scale_a, scale_b, m, n, k, transpose_flag, out_dtype, block_size, bias=None):
    require(block_size == BlockSize.block_128x128 and bias is None, "the stand-in has one form", NotImplementedError)
    require(transpose_flag == "NN" and out_dtype in HALF_DTYPES, "needs NN, and bf16 or fp16", AssertionError)
    require(a.shape[-1] == b.shape[-2], "b must be [K, N]", AssertionError)
    require_contiguous(AssertionError, a=a, b=b)
    require_dtype(torch.float32, AssertionError, scale_a=scale_a, scale_b=scale_b)
    if ARCH != "gfx938" or n % 128 or k % 128:  # hipBLASLt finds no algorithm, and nobody is told.
        return True, unwritten((1, m, n), out_dtype)
    a, b = vectors_at(a, (m, k), torch.float8_e4m3fn), vectors_at(b, (k, n), torch.float8_e4m3fn)
    product = block_gemm.product(a, view_at(scale_a, (m, k // 128)), b.T, view_at(scale_b, (k // 128, n // 128)).T)
    return True, product.to(out_dtype)[None]


library.hide_missing(globals())
