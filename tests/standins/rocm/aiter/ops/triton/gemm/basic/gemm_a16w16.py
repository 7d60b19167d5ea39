"""The Triton GEMM: any strides, and a true fp32 result when asked for one."""

import torch
from standin_kit.library import require

from aiter._library import library


@library.function
def gemm_a16w16(x, w, bias=None, dtype=torch.bfloat16, y=None, config=None):
    require(x.dim() == w.dim() == 2 and x.shape[1] == w.shape[1], "incompatible shapes", AssertionError)
    require(x.dtype == w.dtype, "both operands of tl.dot must have the same dtype")
    product = torch.nn.functional.linear(x.float(), w.float(), None if bias is None else bias.float())
    return product.to(dtype) if y is None else y.copy_(product)


library.hide_missing(globals())
