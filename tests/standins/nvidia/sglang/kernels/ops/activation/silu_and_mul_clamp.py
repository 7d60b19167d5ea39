import torch
from standin_kit import rows
from standin_kit.library import require, require_contiguous, require_dtype, require_shape

from sglang import library


@library.function
def silu_and_mul_contig_post_quant(
    input, output, output_scale, quant_group_size, scale_ue8m0=False, transposed=False, swiglu_limit=None
):
    require(quant_group_size == 128 and not (scale_ue8m0 or transposed), "plain groups of 128", NotImplementedError)
    require_dtype(torch.bfloat16, input=input)
    require_dtype(torch.float8_e4m3fn, output=output)
    require_contiguous(input=input, output=output, output_scale=output_scale)
    count, width = output.shape
    require_shape("input", input, (count, 2 * width))
    require_shape("output_scale", output_scale, (count, width // 128))
    require(width % 256 == 0 and width <= 8192, "a row must fill whole warps of one block")
    gate, up = input.chunk(2, 1)
    if swiglu_limit is not None:  # In bf16, which rounds the limit.
        gate, up = gate.clamp(max=swiglu_limit), up.clamp(-swiglu_limit, swiglu_limit)
    values, scales = rows.group_quant(torch.nn.functional.silu(gate.float()) * up, 128, output.dtype, 1e-10)
    output.copy_(values)
    output_scale.copy_(scales.view(count, -1))


library.hide_missing(globals())
