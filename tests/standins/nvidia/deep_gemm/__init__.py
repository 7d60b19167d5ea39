"""DeepGEMM on sm90. Its host checks raise RuntimeError."""

import torch
from standin_kit import mhc
from standin_kit.library import (
    Library,
    abort_unless,
    require,
    require_contiguous,
    require_dtype,
    require_shape,
)
from standin_kit.memory import is_vector_aligned

__version__ = "0.1.4"
_library = Library("deep_gemm", AssertionError("no CUDA installation found"))


def _require_tensor_maps(*tensors):
    require(all(map(is_vector_aligned, tensors)), "CUDA driver error: CUDA_ERROR_INVALID_VALUE (tensor map)")


@_library.function
def tf32_hc_prenorm_gemm(a, b, d, sqr_sum, num_splits=None):
    require_dtype(torch.bfloat16, a=a)
    require_dtype(torch.float32, b=b, d=d, sqr_sum=sqr_sum)
    require(a.stride(-1) == b.stride(-1) == d.stride(-1) == 1, "a, b and d must be row-major")
    require_contiguous(sqr_sum=sqr_sum)
    (tokens, width), columns = a.shape, len(b)
    require_shape("b", b, (columns, width))
    require(num_splits is None or num_splits >= 1, "num_splits must be positive")
    split_axis = () if num_splits is None else (num_splits,)
    require_shape("d", d, (*split_axis, tokens, columns))
    require_shape("sqr_sum", sqr_sum, (*split_axis, tokens))
    if tokens == 0:
        return
    require(0 < columns <= 32 and columns % 8 == 0, "N must be a multiple of 8, at most 32")
    require(width > 0 and width % 64 == 0, "K must be a multiple of 64")
    _require_tensor_maps(a, b, d)
    abort_unless((num_splits or 1) <= width // 64, "a split has no K block")
    products, squares = mhc.split_projection(a, mhc.to_tf32(b, rounded=False), num_splits or 1)
    d.copy_(products.view(d.shape))
    sqr_sum.copy_(squares.view(sqr_sum.shape))


@_library.function
def bf16_gemm_nt(a, b, d, c=None, compiled_dims=""):
    require_dtype(torch.bfloat16, a=a, b=b)
    require(d.dtype in (torch.bfloat16, torch.float32), f"d cannot be {d.dtype}")
    require(a.dim() == 2 and 1 in a.stride() and 1 in b.stride(), "a and b must be row- or column-major")
    require(d.stride(-1) == 1, "d must be row-major")
    require_shape("b", b, (len(b), a.shape[1]))
    require_shape("d", d, (len(a), len(b)))
    if c is not None:
        require_dtype(d.dtype, c=c)
    if a.numel() and b.numel():
        _require_tensor_maps(a, b, d)
    product = a.float() @ b.float().T
    d.copy_(product if c is None else product + c)


_library.hide_missing(globals())
