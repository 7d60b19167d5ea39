from standin_kit import rows
from standin_kit.library import require

from aiter._library import library


@library.function
def fused_clamp_act_mul(
    inp, out=None, scale=None, swiglu_limit=0, activation="silu", weights=None, dtype_quant=None, transpose_scale=False
):
    is_imitated = out is scale is weights is None and activation == "silu" and dtype_quant
    require(is_imitated, "the stand-in allocates, and quantises SiLU", NotImplementedError)
    width = inp.shape[-1] // 2
    require(inp.dim() == 2 and width >= 128 and width & (width - 1) == 0, "N must be a power of two", AssertionError)
    gated = rows.silu_and_mul(inp, swiglu_limit if swiglu_limit > 0 else None).contiguous()
    values, scales = rows.group_quant(gated, 128, dtype_quant, 1e-10)
    return values, rows.scale_matrix(scales, len(inp), transpose_scale)


library.hide_missing(globals())
