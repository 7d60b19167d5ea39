"""Rotary position embedding."""

from typing import Any

from torch import Tensor

import hal
from backends.common.checks import require
from backends.portable.runtime import declare

WIDEST_HEAD = 4096


def narrow_heads(head_dim: int) -> tuple[bool, str]:
    """Our kernels hold a whole head in registers."""
    return head_dim <= WIDEST_HEAD, f"heads of at most {WIDEST_HEAD} values"


def takes_heads(platform: hal.Platform, x: Tensor, *_: Tensor, **__: Any) -> str | None:
    return require(narrow_heads(x.shape[2]))


ROPE = declare("rope", f"{__name__}.rope:launcher", accepts=takes_heads, strided={"x"}, in_place=True)
