"""SwiGLU with quantising on SGLang."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.activation import gate_and_up_take
from backends.common.checks import as_matrix, require
from backends.common.quant import group_quant_takes
from backends.nvidia.runtime.engines import declare_behind, in_sglang


def _takes(platform: hal.Platform, x: Tensor, up: Tensor | None, *, limit: float | None, **options: Any) -> str | None:
    width = x.shape[-1] // 2
    return (
        gate_and_up_take(x, up)
        or group_quant_takes((128,), platform, x, **options)
        or require(
            (x.dtype == torch.bfloat16, "bf16"),
            (width % 256 == 0 and width <= 8192, "D to be a multiple of 256, and at most 8192"),
            (
                limit is None or (math.frexp(limit)[0] * 2**8).is_integer(),
                "a limit that bf16 holds, in which it clamps",
            ),
        )
    )


@declare_behind(
    "swiglu_quant",
    "sglang",
    {"swiglu": in_sglang("activation.silu_and_mul_clamp:silu_and_mul_contig_post_quant")},
    accepts=_takes,
    writes_out=True,
)
def sglang(
    lib: SimpleNamespace, x: Tensor, up: None, *, limit: float | None, out: tuple[Tensor, ...], **_: Any
) -> None:
    lib.swiglu(as_matrix(x), *map(as_matrix, out), 128, swiglu_limit=limit)
