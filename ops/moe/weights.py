"""The experts' weights [E, N, K]: as they are, in fp8 with 128 x 128 scales, or in MXFP4.

MXFP4 is [E, N, K / 2] bytes of two e2m1 values, the even k in the low nibble, with a scale for each 32 values of a row.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from hal.op.arguments import Arguments, Dimension
from hal.op.inputs import Inputs, dtype_named
from ops._common import FP8
from ops.gemm import E8M0, SCALES, blocks, scaled_weight

MXFP4 = (torch.uint8, torch.int8)
MX_BLOCK = 32

_RMS_OF_CODES, _RMS_OF_THREE_OCTAVES = 2.93, 2.65  # Of e2m1's 16 values, and of 1, 2 and 4.


def depth_of(weight: Tensor) -> int:
    """K."""
    return weight.shape[-1] * (2 if weight.dtype in MXFP4 else 1)


def _scale_shape(weight: Tensor) -> tuple[int, int, int]:
    (experts, rows, _), depth = weight.shape, depth_of(weight)
    return (experts, rows, depth // MX_BLOCK) if weight.dtype in MXFP4 else (experts, blocks(rows), blocks(depth))


def _from_e2m1(packed: Tensor, dtype: torch.dtype) -> Tensor:
    byte = torch.arange(256, device=packed.device)
    codes = torch.stack([byte & 15, byte >> 4], 1)
    size = codes & 7
    halves = size + (size - 4).clamp(min=0) + 2 * (size == 7)  # 0, 1, 2, 3, 4, 6, 8 and 12.
    pairs = halves.to(dtype) * (0.5 - (codes >> 3).to(dtype))
    return pairs.index_select(0, packed.view(torch.uint8).flatten().int()).view(len(packed), depth_of(packed))


def _expert(tensor: Tensor, index: int | Tensor) -> Tensor:
    if isinstance(index, int):
        return tensor[index]
    if tensor.element_size() == 1:  # Not every device indexes every fp8.
        return tensor.view(torch.uint8).index_select(0, index)[0].view(tensor.dtype)
    return tensor.index_select(0, index)[0]


def expert_weight(weight: Tensor, scale: Tensor | None, index: int | Tensor, dtype: torch.dtype) -> Tensor:
    """One expert's [N, K] in `dtype`, scaled. A tensor as `index` has one element."""
    stored = _expert(weight, index)
    if scale is None:
        return scaled_weight(stored, None, dtype)
    scales = _expert(scale, index).to(dtype)
    if weight.dtype in MXFP4:
        return (_from_e2m1(stored, dtype).view(*scales.shape, MX_BLOCK) * scales[..., None]).flatten(1)
    return scaled_weight(stored, scales, dtype)


def check_experts(
    args: Arguments,
    name: str,
    weight: Any,
    shape: tuple[Dimension, Dimension, int],
    dtypes: torch.dtype | Collection[torch.dtype],
    depth_name: str,
    dtype_as: str | None = None,
) -> None:
    """`shape` counts values, not MXFP4's bytes."""
    *leading, depth = shape
    is_mxfp4 = isinstance(weight, Tensor) and weight.dtype in MXFP4
    if is_mxfp4 and (depth % MX_BLOCK or weight.shape[-1:] != (depth // 2,)):
        expected = f"MXFP4 with {depth_name} / 2 bytes to a row, and {depth_name}={depth} a multiple of {MX_BLOCK}"
        args.fail(name, expected, f"shape {list(weight.shape)}")
    args.tensor(name, weight, (*leading, depth // 2 if is_mxfp4 else depth), dtypes, dtype_as)


def check_expert_scales(args: Arguments, name: str, scale: Any, weight: Tensor) -> None:
    if (scale is None) == (weight.dtype in (*FP8, *MXFP4)):
        args.fail(name, "a tensor with fp8 or MXFP4 weights, and None with others", type(scale).__name__)
    if scale is not None:
        args.tensor(name, scale, _scale_shape(weight), SCALES)


def make_experts(
    make: Inputs, experts: int, rows: int, depth: int, dtype: str, scale_dtype: str | None, gain: float
) -> tuple[Tensor, Tensor | None]:
    """Weights and scales, under which values of size 1 give about `gain`. MXFP4's scales are e8m0 by default."""
    stored, std = dtype_named(dtype), gain / math.sqrt(max(depth, 1))
    if stored in MXFP4:
        weight = make.integers(experts, rows, depth // 2, high=255, dtype=torch.uint8).view(stored)
        std /= _RMS_OF_CODES
    elif stored in FP8:
        weight = make.normal(experts, rows, depth, dtype=stored)
    else:
        return make.normal(experts, rows, depth, dtype=stored, std=std), None
    shape, kind = _scale_shape(weight), dtype_named(scale_dtype or (E8M0 if stored in MXFP4 else torch.float32))
    if kind != E8M0:
        return weight, make.uniform(*shape, low=0.4 * std, high=1.5 * std).to(kind)
    least = 127 + round(math.log2(std / _RMS_OF_THREE_OCTAVES))
    return weight, make.integers(*shape, low=least, high=least + 2, dtype=torch.uint8).view(E8M0)


def spoil_expert(weight: Tensor, scale: Tensor | None, index: int) -> None:
    """Makes it NaN, if there is one of this number. MXFP4 has that only as a scale."""
    target = scale if scale is not None and weight.dtype in MXFP4 else weight
    if target.is_floating_point():
        target[index : index + 1] = torch.tensor(math.nan, device=target.device).to(target.dtype)
