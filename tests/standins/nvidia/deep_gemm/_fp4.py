import torch
from standin_kit import mxfp4
from standin_kit.library import abort_unless, require, require_contiguous, require_dtype, require_shape

from ._gemm import _fill_by_tile
from ._library import MAJOR, library, require_tensor_maps


@library.function
def m_grouped_fp8_fp4_gemm_nt_contiguous(a, b, d, grouped_layout, recipe=None, recipe_a=None, recipe_b=None):
    (a, a_scale), (b, words) = a, b
    require(MAJOR > 9, "Unsupported architecture or scaling factor types")
    require((recipe, recipe_a, recipe_b) == (None, (1, 128), (1, 32)), "the stand-in has MXFP4", NotImplementedError)
    require_dtype(torch.float8_e4m3fn, a=a)
    require_dtype(torch.int8, b=b)
    require_dtype(torch.int32, sfb=words)
    require_contiguous(a=a, b=b, d=d, sfb=words.mT)
    (groups, N, _), K = b.shape, a.shape[1]
    require_shape("b", b, (groups, d.shape[1], K // 2))
    require_shape("sfa", a_scale, (len(d), K // 128))
    require_shape("sfb", words, (groups, N, K // 128))
    require_tensor_maps(a, b, d)
    abort_unless(not (a_scale.view(torch.int32) & ~0x7F800000).any(), "device assert: a scale is no power of two")

    def product(rows, group):
        weight = mxfp4.scaled(mxfp4.codes_in(b[group]), words[group].flatten().view(torch.uint8).view(N, -1))
        return a[rows].float() * a_scale[rows].repeat_interleave(128, 1) @ weight.T

    _fill_by_tile(d, grouped_layout, b, False, product)


library.hide_missing(globals())
