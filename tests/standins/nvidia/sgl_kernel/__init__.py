"""sgl-kernel built for CUDA, which has the group quantiser but not the top-k of the HIP builds."""

import torch
from standin_kit import rows
from standin_kit.library import Library, require, require_contiguous, require_dtype
from standin_kit.memory import vectors_at, view_at

__version__ = "0.4.6.post1"
_library = Library("sgl_kernel", ImportError("[sgl_kernel] CRITICAL: Could not load any common_ops library!"))


@_library.function
def sgl_per_token_group_quant_8bit(
    input,
    output_q,
    output_s,
    group_size,
    eps,
    fp8_min,
    fp8_max,
    scale_ue8m0=False,
    fuse_silu_and_mul=False,
    masked_m=None,
    enable_v2=None,
):
    is_plain = not (scale_ue8m0 or fuse_silu_and_mul) and masked_m is None and enable_v2 is not False
    require(is_plain and group_size in (16, 32, 64, 128), "the stand-in has the plain v2 kernel", NotImplementedError)
    require(input.dtype in rows.HALF_DTYPES, f"failed to dispatch data type {input.dtype}")
    require_contiguous(input=input, output_q=output_q)
    require(input.numel() > 0 and input.numel() % group_size == 0, "input must be one or more whole groups")
    require(eps == 1e-10, "eps must be 1e-10")
    require_dtype(torch.float8_e4m3fn, output_q=output_q)
    require((fp8_min, fp8_max) == (-448, 448), "the limits must be the dtype's own")
    require(output_s.dim() == 2, "output_s must be 2-D")
    values, scales = rows.group_quant(input, group_size, output_q.dtype, eps)
    vectors_at(output_q, values.shape).copy_(values)
    if output_s.stride(0) < output_s.stride(1):
        output_s.copy_(scales.view(output_s.shape))
    else:
        view_at(output_s, scales.shape, torch.float32).copy_(scales)


_library.hide_missing(globals())
