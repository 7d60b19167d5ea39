"""The hyper-connections."""

from typing import Any

from torch import Tensor

import hal
from backends.common.checks import (
    require,
)
from backends.portable.runtime import declare


def _combine_takes(platform: hal.Platform, residual: Tensor, *_: Tensor) -> str | None:
    return require((residual.shape[1] <= 8, "at most 8 streams"))


def _post_takes(platform: hal.Platform, x: Tensor, residual: Tensor, *_: Tensor) -> str | None:
    return _combine_takes(platform, residual)


def _pre_takes(
    platform: hal.Platform, residual: Tensor, *_: Tensor, norm_weight: Tensor | None = None, **__: Any
) -> str | None:
    streams, hidden = residual.shape[1:]
    return require(
        (streams in (4, 8), "4 or 8 streams"),
        (hidden <= 2**20, "H of at most 2^20"),
        (norm_weight is None or hidden <= 2**14, "H of at most 2^14 for a norm_weight"),
    )


def _post_pre_takes(platform: hal.Platform, x: Tensor, *tensors: Tensor, **options: Any) -> str | None:
    return _pre_takes(platform, *tensors, **options)


COMBINE = declare("hc_combine", f"{__name__}.combine:launcher", accepts=_combine_takes)
POST = declare("mhc_post", f"{__name__}.post:launcher", accepts=_post_takes, in_place=True)
_GATED: dict[str, Any] = {"extras": {"norm_weight"}, "adapts_to_batch": True}
for _form in ("pre", "pre_delayed"):
    declare(f"mhc_{_form}", f"{__name__}.pre:{_form}_launcher", accepts=_pre_takes, **_GATED)
    declare(
        f"mhc_post_{_form}", f"{__name__}.pre:post_{_form}_launcher", accepts=_post_pre_takes, in_place=True, **_GATED
    )
declare("hc_head", f"{__name__}.pre:head_launcher", accepts=_pre_takes, adapts_to_batch=True)
