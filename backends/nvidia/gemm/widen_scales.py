"""The launch for widen_scales.cu."""

from collections.abc import Callable

import torch
from torch import Tensor

from backends.common.launch import Target, allocator, cdiv
from backends.nvidia.runtime import nvrtc

_THREADS = 256


def widener(target: Target, like: Tensor) -> Callable[[Tensor], Tensor]:
    """Gives contiguous scales like these in f32."""
    if like.dtype == torch.float32:
        return lambda scales: scales
    module, count = nvrtc.load(target, __file__, like.device), like.numel()
    launch = nvrtc.Launch(module, "hal_gemm_fp8_block_widen_scales_sm90", cdiv(count, _THREADS), _THREADS, "q", count)
    new_wide = allocator(like.device, torch.float32, *like.shape)

    def widened(scales: Tensor) -> Tensor:
        launch(scales, wide := new_wide())
        return wide

    return widened
