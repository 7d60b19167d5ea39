"""Here only as the mark by which the fork can be told from AMD's package."""

from .._library import library


@library.function
def moe_c_moe_gemm_marlin_w8a8(*args, **kwargs):
    raise NotImplementedError("the stand-in has no MoE kernels")


library.hide_missing(globals())
