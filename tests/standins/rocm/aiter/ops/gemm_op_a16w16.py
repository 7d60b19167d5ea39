"""The assembly GEMM. Unlike most of AITER, its failed checks raise."""

import torch
from standin_kit.library import abort_unless, require
from standin_kit.memory import strided_rows, vectors_at

from .._library import COMPUTE_UNITS, library


@library.function
def gemm_a16w16_asm(A, B, out, bias=None, splitK=None, kernelName=None, bpreshuffle=False):
    require(not bpreshuffle and kernelName is None, "the stand-in has one kernel", NotImplementedError)
    require({A.dtype, B.dtype} <= {torch.bfloat16, torch.float16}, "[AITER] A and B must be bf16 or fp16")
    require(out.dtype in (torch.float32, torch.bfloat16), "[AITER] out must be fp32 or bf16")
    (rows, depth), columns = A.shape, len(B)
    require(depth % 64 == 0, "[AITER] K must be divisible by 64")
    require(columns % 64 == 0, "[AITER] no kernel for this N")
    abort_unless(rows * columns > 0, "floating point exception: division by a tile count of 0")

    # splitK is honoured only beside kernelName; otherwise the count follows from the shape.
    tiles = -(-rows // 32) * (columns // 64)
    splits = max(1, min(COMPUTE_UNITS // tiles, 16, depth // 64))
    # fp16 passes the check, but the kernels are never told: they read bf16.
    a_parts = strided_rows(A, torch.bfloat16).float().tensor_split(splits, dim=1)
    b_parts = strided_rows(B, torch.bfloat16, (columns, depth)).float().tensor_split(splits, dim=1)
    product = sum(a @ b.T for a, b in zip(a_parts, b_parts, strict=True))
    vectors_at(out, (rows, columns)).copy_(product if bias is None else product + bias)
    return out


library.hide_missing(globals())
