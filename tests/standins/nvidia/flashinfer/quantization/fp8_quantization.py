import importlib

import torch
from standin_kit import rows
from standin_kit.library import require, require_contiguous

from .._library import library


@library.function
def per_token_group_quant_8bit(
    x,
    group_size,
    eps=1e-10,
    dst_dtype=None,
    column_major_scales=False,
    scale_tma_aligned=False,
    scale_ue8m0=False,
    backend="cutile",
):
    require(backend == "cutile", f"Unsupported backend {backend!r}", ValueError)
    importlib.import_module("cuda.tile")
    dtype = dst_dtype or torch.float8_e4m3fn
    require(dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8), f"dst_dtype cannot be {dtype}", ValueError)
    require(x.shape[-1] % group_size == 0, "group_size must divide the last dimension", AssertionError)
    require_contiguous(AssertionError, x=x)
    require(column_major_scales or not (scale_tma_aligned or scale_ue8m0), "needs column_major_scales", AssertionError)
    values, scales = rows.group_quant(x, group_size, dtype, eps, scale_ue8m0)
    scales = scales.view(*x.shape[:-1], -1)
    if not column_major_scales:
        return values, scales
    require(x.dim() == 2, "column_major_scales is only supported for 2D inputs", ValueError)
    column_stride = -(-len(x) // 4) * 4 if scale_tma_aligned else len(x)
    return values, torch.empty_strided(scales.shape, (1, column_stride)).copy_(scales)


library.hide_missing(globals())
