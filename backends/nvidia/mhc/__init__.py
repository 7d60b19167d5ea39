"""The hyper-connections: our kernels, and where they lead."""

from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import (
    require,
)
from backends.common.mhc import four_bf16_streams
from backends.nvidia.mhc import libraries  # noqa: F401
from backends.nvidia.runtime import declare_cuda, declare_with_pdl
from backends.portable import mhc as portable


def _pre_takes(
    platform: hal.Platform, residual: Tensor, *_: Tensor, norm_weight: Tensor | None = None, **__: Any
) -> str | None:
    hidden = residual.shape[2]
    # Its offsets have 64 bits, so any number of tokens will do.
    return four_bf16_streams(residual[:1]) or require(
        (hidden <= 2**20, "H of at most 2^20"),
        (norm_weight is None or hidden <= 2**14, "H of at most 2^14 for a norm_weight"),
        (norm_weight is None or norm_weight.dtype != torch.float16, "a bf16 or fp32 norm_weight"),
    )


def _post_pre_takes(platform: hal.Platform, x: Tensor, *tensors: Tensor, **options: Any) -> str | None:
    return _pre_takes(platform, *tensors, **options)


_GATED: dict[str, Any] = {"extras": {"norm_weight"}, "adapts_to_batch": True}
for _form in ("pre", "pre_delayed"):
    declare_cuda(f"mhc_{_form}", f"{__name__}.pre:{_form}_launcher", accepts=_pre_takes, **_GATED)
    declare_cuda(
        f"mhc_post_{_form}",
        f"{__name__}.pre:post_{_form}_launcher",
        accepts=_post_pre_takes,
        in_place=True,
        tactics={f"warps{warps}": {"warps": warps} for warps in (4, 8)},
        **_GATED,
    )
declare_cuda("hc_head", f"{__name__}.pre:head_launcher", accepts=_pre_takes, adapts_to_batch=True)
declare_with_pdl(portable.COMBINE)
declare_with_pdl(portable.POST)
