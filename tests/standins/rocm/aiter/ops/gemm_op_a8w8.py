import torch
from standin_kit import block_gemm
from standin_kit.library import require, require_dtype
from standin_kit.memory import vectors_at, view_at
from standin_kit.rows import HALF_DTYPES

from .._library import library
from ..utility import dtypes


@library.function
def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16, isBpreshuffled=False):
    require(not isBpreshuffled, "the stand-in has no shuffled weights", NotImplementedError)
    require(dtype in HALF_DTYPES, f"Output {dtype=} is currently not supported", AssertionError)
    require_dtype(XQ.dtype, WQ=WQ)
    require_dtype(torch.float32, x_scale=x_scale, w_scale=w_scale)
    (tokens, depth), columns = XQ.shape, len(WQ)
    require(tokens * columns * depth and depth % 128 == 0 and columns % 16 == 0, "This GEMM is not supported!")
    # The bytes are read as the platform's fp8, whichever kind they are.
    a, b = vectors_at(XQ, (tokens, depth), dtypes.fp8), vectors_at(WQ, (columns, depth), dtypes.fp8)
    a_scale = view_at(x_scale, (tokens, depth // 128))
    b_scale = view_at(w_scale, (block_gemm.blocks(columns), depth // 128))
    return block_gemm.product(a, a_scale, b, b_scale).to(dtype)


library.hide_missing(globals())
