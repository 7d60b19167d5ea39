"""Our kernels of `fused_moe` on MXFP4, and where they lead. They read the weights as a checkpoint has them."""

import functools
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import require
from backends.nvidia.runtime import CUDA_PRIORITY, declare_cuda
from ops.gemm import E8M0
from ops.moe.weights import MXFP4, depth_of


def _takes(
    rounds: bool, platform: hal.Platform, x: Tensor, w13: Tensor, w2: Tensor, _: Tensor, ids: Tensor, **options: Any
) -> str | None:
    return require(
        (w13.dtype in MXFP4 and options["w13_scale"].dtype == E8M0, "MXFP4 weights with e8m0 scales"),
        (options["fp8_activations"] or not rounds, "fp8_activations=True"),
        (x.dtype == torch.bfloat16, "bf16"),
        (x.shape[1] % 128 == depth_of(w2) % 128 == 0, "H and I that are multiples of 128"),
        (0 < len(w13) <= 1024 and 0 < ids.shape[1] <= 16, "1 to 1024 experts, and a k of 1 to 16"),
        (ids.numel() * max(w13.shape[1], x.shape[1]) < 2**36, "fewer than 2^36 values out of each GEMM"),
    )


def _fp8_priority(platform: hal.Platform, x: Tensor, *_: Tensor, **__: Any) -> int:
    """It must not lead at 16 rows. There "batch" picks one kernel for all, and this one is slow for a few tokens."""
    return CUDA_PRIORITY + (10 if len(x) > 16 else -10)


_declare = functools.partial(declare_cuda, "fused_moe")
_declare(f"{__package__}.mxfp4:w4a16", name="cuda_w4a16", accepts=functools.partial(_takes, False))
_declare(f"{__package__}.mxfp4:w4a8", name="cuda_w4a8", accepts=functools.partial(_takes, True), priority=_fp8_priority)
