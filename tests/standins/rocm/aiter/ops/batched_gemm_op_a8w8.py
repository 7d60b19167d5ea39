import torch
from standin_kit import block_gemm
from standin_kit.library import abort_unless
from standin_kit.memory import vectors_at, view_at

from .._library import ARCH, library, since
from ..utility import dtypes


@since(20)
@library.function
def batched_gemm_a8w8_mxscale(x, wo_a, x_scale, w_scale, dtype=torch.bfloat16):
    (tokens, groups, depth), columns = x.shape, wo_a.shape[1]
    abort_unless(ARCH == "gfx950" and dtype in (torch.bfloat16, torch.float32), "[AITER] no such kernel")
    abort_unless(columns % 128 == depth % 128 == 0, "illegal memory access: a part of a block")
    abort_unless(x_scale.element_size() == w_scale.element_size() == 1, "[AITER] scales must be e8m0 bytes")
    a, b = vectors_at(x, x.shape, dtypes.fp8), vectors_at(wo_a, wo_a.shape, dtypes.fp8)
    a_scale = view_at(x_scale, (tokens, groups, depth // 128), torch.float8_e8m0fnu).float()
    b_scale = view_at(w_scale, (groups, columns // 128, depth // 128), torch.float8_e8m0fnu).float()
    return torch.stack([block_gemm.product(a[:, g], a_scale[:, g], b[g], b_scale[g]) for g in range(groups)], 1).to(
        dtype
    )


library.hide_missing(globals())
