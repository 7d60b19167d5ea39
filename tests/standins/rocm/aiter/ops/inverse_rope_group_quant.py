import torch
from standin_kit import rotary, rows
from standin_kit.library import abort_unless, require
from standin_kit.memory import vectors_at

from .._library import library, since
from ..utility import dtypes


@since(20)
@library.function
def inverse_rope_group_quant(o, positions, cos_cache, sin_cache, num_groups, quant_group_size=128, scale_layout="row"):
    require(scale_layout == "row", "the stand-in has one layout", NotImplementedError)
    require(o[0].numel() % (num_groups * quant_group_size) == 0, "groups must be whole", AssertionError)
    abort_unless(o.dtype in rows.HALF_DTYPES and positions.dtype == torch.int64, "[AITER] unsupported dtype")
    abort_unless(cos_cache.dtype == sin_cache.dtype == o.dtype, "[AITER] cos and sin must have o's dtype")
    abort_unless((o.shape[2], cos_cache.shape[1]) == (512, 32), "only DeepSeek-V4's sizes are known to work")
    cos, sin = (rotary.table_rows(table, positions, 32) for table in (cos_cache, sin_cache))
    plain = rotary.turned(vectors_at(o, o.shape), cos, -sin).view(len(o), num_groups, -1)
    values, scales = rows.group_quant(plain, quant_group_size, dtypes.fp8, 1e-10, power_of_two=True)
    return values, scales.view(len(o), num_groups, -1).to(torch.float8_e8m0fnu)


library.hide_missing(globals())
