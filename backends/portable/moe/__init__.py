"""The router, the experts, and their GEMM and its offsets."""

from typing import Any

from torch import Tensor

import hal
from backends.common.checks import require
from backends.portable.runtime import declare


def _few_groups(platform: hal.Platform, a: Tensor, b: Tensor, *_: Tensor, **__: Any) -> str | None:
    return require((len(b) <= 8190, "at most 8190 groups"))


def _route_takes(platform: hal.Platform, logits: Tensor, *, k: int, groups: int, **_: Any) -> str | None:
    return require((logits.shape[1] <= 16384, "at most 16384 experts"), (groups <= 128, "at most 128 groups"))


def few_pairs(platform: hal.Platform, *tensors: Tensor, **_: Any) -> str | None:
    return require((tensors[-1].numel() < 2**30, "M * k below 2^30"))


declare(
    "grouped_gemm",
    f"{__name__}.grouped_gemm:launcher",
    accepts=_few_groups,
    strided={"b"},
    extras={"e8m0", "mxfp4"},
    adapts_to_batch=True,
)
SPLITS = declare("grouped_splits", f"{__name__}.splits:launcher", strided={"split_sizes"})
ROUTE = declare("moe_route", f"{__name__}.route:launcher", accepts=_route_takes, strided={"table"})
FUSED = declare(
    "fused_moe", f"{__name__}.fused:launcher", accepts=few_pairs, strided={"w13", "w2"}, adapts_to_batch=True
)
