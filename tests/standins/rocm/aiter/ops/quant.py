import torch
from standin_kit import rows
from standin_kit.library import abort_unless, require

from .._library import library
from ..utility import dtypes


@library.function
def per_group_quant_hip(
    x, scale=None, quant_dtype=torch.int8, group_size=128, transpose_scale=False, num_rows=None, num_rows_factor=1
):
    require(scale is None, "unsupported: static per token quant", ValueError)
    require(group_size in (32, 64, 128), f"unsupported group size {group_size}", AssertionError)
    require(num_rows is None, "the stand-in quantises every row", NotImplementedError)
    abort_unless(x.dtype in rows.HALF_DTYPES and x.is_contiguous(), "[AITER] x must be contiguous bf16 or fp16")
    abort_unless(x.shape[-1] % group_size == 0, "illegal memory access: more groups than scales")
    # The native side knows one fp8, whichever is asked for.
    values, scales = rows.group_quant(x, group_size, torch.int8 if quant_dtype == torch.int8 else dtypes.fp8, 1e-10)
    return values.view(quant_dtype), rows.scale_matrix(scales, x[..., 0].numel(), transpose_scale).view(
        *x.shape[:-1], -1
    )


library.hide_missing(globals())
