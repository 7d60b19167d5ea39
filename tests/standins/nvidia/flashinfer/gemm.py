import torch
from standin_kit import block_gemm
from standin_kit.library import architecture, require, require_dtype, require_shape
from standin_kit.memory import vectors_at, view_at
from standin_kit.rows import HALF_DTYPES

from ._library import library


@library.function
def fp8_blockscale_gemm_sm90(input, weight, input_scale=None, weight_scale=None, out=None, out_dtype=None):
    require(input.dtype != torch.bfloat16, "the stand-in does not quantise its operands", NotImplementedError)
    require_dtype(torch.float8_e4m3fn, ValueError, input=input, weight=weight)
    require(input_scale is not None and weight_scale is not None, "fp8 operands need their scales", ValueError)
    require_dtype(torch.float32, ValueError, input_scale=input_scale, weight_scale=weight_scale)
    (tokens, depth), columns = input.shape, len(weight)
    require_shape("weight", weight, (columns, depth), ValueError)
    require(depth % 128 == 0 and columns % 64 == 0, "128 must divide K, and 64 must divide N", ValueError)
    require_shape("weight_scale", weight_scale, (block_gemm.blocks(columns), depth // 128), ValueError)
    out = torch.empty(tokens, columns, dtype=out_dtype or torch.bfloat16) if out is None else out
    require_shape("out", out, (tokens, columns), ValueError)
    require(out.dtype in HALF_DTYPES and out_dtype in (None, out.dtype), "out must be bf16 or fp16", ValueError)

    # Neither the shape of input_scale nor the dtype of out reaches the kernel.
    scales = vectors_at(input_scale, (depth // 128, -(-tokens // 4) * 4)).T[:tokens]
    a, b = vectors_at(input, input.shape), vectors_at(weight, weight.shape)
    product = block_gemm.product(a, scales, b, view_at(weight_scale, weight_scale.shape))
    vectors_at(out, out.shape, torch.bfloat16).copy_(product)
    return out


@library.function
def gemm_fp8_nt_groupwise(
    a,
    b,
    a_scale,
    b_scale,
    scale_major_mode=None,
    mma_sm=1,
    scale_granularity_mnk=(1, 128, 128),
    out=None,
    out_dtype=None,
    backend="cutlass",
):
    is_imitated = (backend, scale_granularity_mnk, out) == ("cutlass", (1, 128, 128), None)
    require(is_imitated, "the stand-in has only the default kernel", NotImplementedError)
    require(architecture("sm90") in ("sm100", "sm103", "sm120", "sm121"), "it runs on Blackwell alone", ValueError)
    require(scale_major_mode in ("K", "MN"), "the layout of the scales has no default", ValueError)
    require(a.ndim == b.ndim == 2 and a.shape[1] == b.shape[1], "a and b must be matrices of one depth", ValueError)
    require(out_dtype in (None, *HALF_DTYPES), "the result must be bf16 or fp16", ValueError)
    require_dtype(torch.float8_e4m3fn, a=a, b=b)
    require(len(a) % 4 == len(b) % 8 == a.shape[1] % 16 == 0, "no kernel is aligned for these sizes")

    def read(scales, rows):  # Their shapes and strides are not looked at.
        shape = rows, block_gemm.blocks(a.shape[1])
        return view_at(scales, shape) if scale_major_mode == "K" else view_at(scales, shape[::-1]).T

    left, right = vectors_at(a, a.shape), vectors_at(b, b.shape)
    product = block_gemm.product(left, read(a_scale, len(a)), right, read(b_scale, block_gemm.blocks(len(b))))
    return product.to(out_dtype or torch.bfloat16)


library.hide_missing(globals())
