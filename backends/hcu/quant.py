"""The quantiser."""

import functools
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from backends.common.checks import (
    as_matrix,
)
from backends.common.quant import group_quant_takes
from backends.hcu import LIGHTOP_FIRST, declare_for_bw, in_lightop
from ops.quant import FLOOR

NEEDS = {"quant": in_lightop("per_token_group_quant_fp8", ".quant")}


@declare_for_bw(
    "quant_fp8",
    "lightop",
    needs=NEEDS,
    accepts=functools.partial(group_quant_takes, (128,)),  # Some builds take every size for 128.
    priority=LIGHTOP_FIRST,
)
def quant_fp8(lib: SimpleNamespace, x: Tensor, *, group_size: int, **_: Any) -> tuple[Tensor, Tensor]:
    values, scales = lib.quant(as_matrix(x), group_size, eps=FLOOR, dtype=lib.platform.fp8_dtype)
    return values.view(x.shape), scales.view(*x.shape[:-1], -1)
