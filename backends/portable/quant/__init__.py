"""The quantisers."""

from typing import Any

from torch import Tensor

import hal
from backends.common.checks import (
    require,
)
from backends.portable.runtime import declare


def _small_groups(platform: hal.Platform, x: Tensor, *_: Any, group_size: int, **__: Any) -> str | None:
    return require((min(group_size, x.shape[-1]) <= 2**14, "groups of at most 2^14 values"))


QUANT_FP8 = declare("quant_fp8", f"{__name__}.quant_fp8:launcher", accepts=_small_groups, strided={"x"})
RMS_NORM_QUANT = declare("rms_norm_quant", f"{__name__}.fused:norm_launcher", accepts=_small_groups, strided={"x"})
SWIGLU_QUANT = declare("swiglu_quant", f"{__name__}.fused:swiglu_launcher", accepts=_small_groups, strided={"x", "up"})
