"""The maths of the kernels that work row by row, in fp32."""

import torch

from .memory import vectors_at

HALF_DTYPES = (torch.bfloat16, torch.float16)


def stored(values, dtype, truncates):
    """fp32 values in `dtype`. A kernel that truncates makes a bf16 by dropping the low 16 bits."""
    if truncates and dtype == torch.bfloat16:
        values = (values.contiguous().view(torch.int32) >> 16 << 16).view(torch.float32)
    return values.to(dtype)


def rms_norm(rows, weight, eps):
    rows = rows.float()
    return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps) * weight.float()


def add_rms_norm(rows, residual, weight, eps):
    """(the norm, the sum). The norm is of the sum before its rounding."""
    total = rows.float() + residual.float()
    return rms_norm(total, weight, eps), total


def add_rms_norm_in_place(rows, residual, weight, eps):
    for target, values in zip((rows, residual), add_rms_norm(rows, residual, weight, eps), strict=True):
        target.copy_(values)


def dense_rows(tensor, dtype=None):
    """For a kernel that counts the rows and assumes that they lie back to back."""
    return vectors_at(tensor, (tensor.numel() // tensor.shape[-1], tensor.shape[-1]), dtype)


def silu_and_mul(rows, limit=None):
    gate, up = rows.float().chunk(2, dim=1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * gate.sigmoid() * up


def silu_and_mul_into(out, source, limit=None, truncates=False):
    """Every size comes from `source`, so swapping the two overwrites a part of the real input."""
    gated = silu_and_mul(dense_rows(source), limit)
    vectors_at(out, gated.shape, source.dtype).copy_(stored(gated, source.dtype, truncates))


def group_quant(source, group_size, dtype, floor, power_of_two=False):
    """(values like `source`, flat scales). Groups are cut from the flat memory, so one may straddle two rows."""
    groups = vectors_at(source, (source.numel() // group_size, group_size)).float()
    largest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    scales = groups.abs().amax(1, keepdim=True).clamp(min=floor) / largest
    if power_of_two:  # The second floor is on the scale itself.
        scales = scales.clamp(min=1e-10).log2().ceil().exp2()
    values = (groups * scales.reciprocal()).clamp(-largest, largest)
    return values.to(dtype).view(source.shape), scales.flatten()


def scale_matrix(scales, rows, transposed):
    """Flat scales as [rows, groups]. Transposed, they keep that shape but hold the bytes of [groups, rows]."""
    return scales.view(rows, -1).T.contiguous().view(rows, -1) if transposed else scales.view(rows, -1)
