import torch
from standin_kit import block_gemm
from standin_kit.library import require, require_dtype
from standin_kit.memory import vectors_at, view_at
from standin_kit.rows import HALF_DTYPES
from standin_kit.tiles import untiled

from .._library import library
from ..utility import dtypes


def _operands(XQ, WQ, w_scale, x_scale, dtype, column_multiple):
    require(dtype in HALF_DTYPES, f"Output {dtype=} is currently not supported", AssertionError)
    require_dtype(XQ.dtype, WQ=WQ)
    require_dtype(torch.float32, x_scale=x_scale, w_scale=w_scale)
    (tokens, depth), columns = XQ.shape, len(WQ)
    require(
        tokens * columns * depth and depth % 128 == 0 and columns % column_multiple == 0, "This GEMM is not supported!"
    )
    # The bytes are read as the platform's fp8, whichever kind they are.
    a, b = vectors_at(XQ, (tokens, depth), dtypes.fp8), vectors_at(WQ, (columns, depth), dtypes.fp8)
    return a, b, view_at(w_scale, (block_gemm.blocks(columns), depth // 128))


@library.function
def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16, isBpreshuffled=False):
    require(not isBpreshuffled, "the stand-in has shuffled weights under their own name", NotImplementedError)
    a, b, b_scale = _operands(XQ, WQ, w_scale, x_scale, dtype, 16)
    return block_gemm.product(a, view_at(x_scale, (len(a), b_scale.shape[1])), b, b_scale).to(dtype)


@library.function
def gemm_a8w8_blockscale_bpreshuffle(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16):
    a, b, b_scale = _operands(XQ, WQ, w_scale, x_scale, dtype, 64)
    require(x_scale.is_contiguous(), "builds differ on a strided x_scale", NotImplementedError)
    return block_gemm.product(a, view_at(x_scale, (b_scale.shape[1], len(a))).T, untiled(b), b_scale).to(dtype)


library.hide_missing(globals())
