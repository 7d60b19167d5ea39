"""The quantisers: our kernels with PDL, FlashInfer's and sgl-kernel's."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from backends.common.checks import (
    as_matrix,
)
from backends.common.quant import group_quant_takes
from backends.nvidia import HOPPER_AND_BLACKWELL, backend
from backends.nvidia.quant import engines  # noqa: F401
from backends.nvidia.runtime import declare_with_pdl
from backends.portable import quant as portable
from ops.quant import FLOOR

declare_with_pdl(portable.QUANT_FP8)
declare_with_pdl(portable.RMS_NORM_QUANT)
declare_with_pdl(portable.SWIGLU_QUANT)


@backend.kernel(
    "quant_fp8",
    "flashinfer",
    needs={
        "quant": "flashinfer.quantization.fp8_quantization:per_token_group_quant_8bit",
        "tile": "cuda.tile",  # It imports that only when called.
    },
    accepts=functools.partial(group_quant_takes, (32, 64, 128)),
    archs=HOPPER_AND_BLACKWELL,
    priority=45,
)
def flashinfer_quant(lib: SimpleNamespace, x: Tensor, *, group_size: int, **_: Any) -> tuple[Tensor, Tensor]:
    values, scales = lib.quant(as_matrix(x), group_size, FLOOR)
    return values.view(x.shape), scales.view(*x.shape[:-1], -1)


@backend.kernel(
    "quant_fp8",
    "sgl_kernel",
    needs={"quant": "sgl_kernel:sgl_per_token_group_quant_8bit"},
    accepts=functools.partial(group_quant_takes, (16, 32, 64, 128)),
    archs=HOPPER_AND_BLACKWELL,
    writes_out=True,
)
def sgl_kernel(lib: SimpleNamespace, x: Tensor, *, group_size: int, out: tuple[Tensor, Tensor], **_: Any) -> None:
    largest = torch.finfo(out[0].dtype).max
    lib.quant(as_matrix(x), *map(as_matrix, out), group_size, FLOOR, -largest, largest)
