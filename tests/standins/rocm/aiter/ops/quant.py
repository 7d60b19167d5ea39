import functools

import torch
from standin_kit import rotary, rows
from standin_kit.library import abort_unless, require
from standin_kit.memory import vectors_at, view_at

from .._library import library
from ..utility import dtypes


@library.function
def per_group_quant_hip(
    x, scale=None, quant_dtype=torch.int8, group_size=128, transpose_scale=False, num_rows=None, num_rows_factor=1
):
    require(scale is None, "unsupported: static per token quant", ValueError)
    require(group_size in (32, 64, 128), f"unsupported group size {group_size}", AssertionError)
    require(num_rows is None, "the stand-in quantises every row", NotImplementedError)
    abort_unless(x.dtype in rows.HALF_DTYPES and x.is_contiguous(), "[AITER] x must be contiguous bf16 or fp16")
    abort_unless(x.shape[-1] % group_size == 0, "illegal memory access: more groups than scales")
    # The native side knows one fp8, whichever is asked for.
    values, scales = rows.group_quant(x, group_size, torch.int8 if quant_dtype == torch.int8 else dtypes.fp8, 1e-10)
    return values.view(quant_dtype), rows.scale_matrix(scales, x[..., 0].numel(), transpose_scale).view(
        *x.shape[:-1], -1
    )


@library.function
def rope_rotate_activation(out, input, cos, sin, positions, rope_dim, out_scale=None, group_size=None):
    require(out_scale is not None and out.element_size() == 1, "the stand-in quantises to fp8", NotImplementedError)
    heads, depth = input.shape[-2:]
    abort_unless(out.dtype == dtypes.fp8 and out_scale.dtype == torch.float32, "[AITER] out must be fp8")
    abort_unless(cos.dtype == sin.dtype == input.dtype in rows.HALF_DTYPES, "[AITER] cos/sin dtype must match input")
    abort_unless(positions.dtype == torch.int64 and heads & (heads - 1) == 0, "[AITER] head_num must be a power of 2")
    abort_unless(depth in (128, 256, 512, 1024) and rope_dim % 16 == 0, "[AITER] unsupported dim or rope_dim")
    abort_unless(group_size in (32, 64, 128), "[AITER] group_size must be 32, 64, 128")
    angles = (rotary.table_rows(table, positions, rope_dim // 2) for table in (cos, sin))
    hadamard = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * (depth.bit_length() - 1))
    mixed = rotary.turned(vectors_at(input, input.shape), *angles) @ hadamard * depth**-0.5
    values, scales = rows.group_quant(mixed, group_size, dtypes.fp8, 1e-10)
    vectors_at(out, values.shape).copy_(values)
    view_at(out_scale, scales.shape).copy_(scales)


library.hide_missing(globals())
