"""Our kernels of `fused_moe` on MXFP4. They read the weights as a checkpoint has them, or packed in tiles."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import require
from backends.nvidia.moe import layouts
from backends.nvidia.runtime import CUDA_PRIORITY, declare_cuda
from ops.gemm import E8M0
from ops.moe.weights import MXFP4, depth_of


def _takes(
    rounds: bool,
    step: int,
    platform: hal.Platform,
    x: Tensor,
    w13: Any,
    w2: Any,
    _: Tensor,
    ids: Tensor,
    **options: Any,
) -> str | None:
    return require(
        (w13.dtype in MXFP4 and options["w13_scale"].dtype == E8M0, "MXFP4 weights with e8m0 scales"),
        (options["fp8_activations"] or not rounds, "fp8_activations=True"),
        (x.dtype == torch.bfloat16, "bf16"),
        (x.shape[1] % step == depth_of(w2) % step == 0, f"H and I that are multiples of {step}"),
        (0 < len(w13) <= 1024 and 0 < ids.shape[1] <= 16, "1 to 1024 experts, and a k of 1 to 16"),
        (ids.numel() * max(w13.shape[1], x.shape[1]) < 2**36, "fewer than 2^36 values out of each GEMM"),
    )


def _declare(kind: str, is_tiled: bool) -> None:
    rounds = kind == "w4a8"
    declare_cuda(
        "fused_moe",
        f"{__package__}.mxfp4:{kind}",
        name=f"cuda_{kind}" + "_tiled" * is_tiled,
        accepts=functools.partial(_takes, rounds, 256 if is_tiled else 128),
        priority=CUDA_PRIORITY + 10 * rounds + 5 * is_tiled,
        adapts_to_batch=rounds,
        formats=layouts.IN_TILES if is_tiled else None,
    )


for _kind, _is_tiled in itertools.product(("w4a16", "w4a8"), (False, True)):
    _declare(_kind, _is_tiled)
