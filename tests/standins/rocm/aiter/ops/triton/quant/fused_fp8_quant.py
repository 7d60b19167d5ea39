from standin_kit import rows
from standin_kit.library import require
from standin_kit.memory import view_at

from aiter._library import library
from aiter.utility import dtypes


@library.function
def fused_rms_fp8_group_quant(
    inp1,
    inp1_weight,
    inp1_epsilon,
    inp2=None,
    inp2_weight=None,
    inp2_epsilon=None,
    group_size=128,
    dtype_quant=dtypes.fp8,
    res1=None,
    output_unquantized_inp1=False,
    transpose_scale=False,
):
    require(inp2 is res1 is None and not output_unquantized_inp1, "the stand-in has one input", NotImplementedError)
    tokens, width = inp1.shape
    require(group_size & (group_size - 1) == 0, "reshape() cannot change total number of elements in tensor")
    require(width % group_size == 0, "the stand-in has whole groups", NotImplementedError)
    normed = rows.rms_norm(inp1, view_at(inp1_weight, (width,)), inp1_epsilon).contiguous()
    values, scales = rows.group_quant(normed, group_size, dtype_quant, 1e-10)
    return (values, rows.scale_matrix(scales, tokens, transpose_scale)), None, None, None


library.hide_missing(globals())
