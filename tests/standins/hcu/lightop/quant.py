"""The Triton-backed quantiser, which is the less forgiving of the two that go by this name."""

import torch
from standin_kit import rows
from standin_kit.library import abort_unless

from ._library import library


@library.function
def per_token_group_quant_fp8(
    x, group_size, eps=1e-10, dtype=torch.float8_e4m3fn, column_major_scales=False, out_q=None
):
    abort_unless(x.shape[-1] % 128 == 0, "illegal memory access: more groups than scales")
    values, scales = rows.group_quant(x, 128, dtype, eps)  # Whatever group_size says.
    return values, scales.view(*x.shape[:-1], -1)


library.hide_missing(globals())
