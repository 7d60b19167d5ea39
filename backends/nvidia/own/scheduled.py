"""FlashMLA on schedules of our own, which cost less to make than its own."""

from typing import Any

from torch import Tensor

import hal
from backends._common import require
from backends._own import planner
from backends._shared_adapters import FLASH_MLA_NEEDS, flash_mla_takes
from backends._shared_sparse import CACHES, packed_takes
from backends.nvidia.attention import FLASH_MLA_HEADS
from backends.nvidia.registry import ONLY_HOPPER, backend

_NEEDS = {**FLASH_MLA_NEEDS, "triton": "triton"}
_TRAITS: dict[str, Any] = {"determinism": "run", "priority": 110, "planned": True, "simulable": False, **ONLY_HOPPER}

backend.kernel(
    "mla_decode",
    "flash_mla_scheduled",
    needs={
        **_NEEDS,
        "hooks": "backends.nvidia.kernels.dependent_launch:BEFORE_FLASH_MLA",
        "plan": "backends.nvidia.kernels.flash_mla_schedule:plan",
    },
    accepts=flash_mla_takes,
    **_TRAITS,
)(planner(invariant=False))


def _sparse_takes(platform: hal.Platform, q: Tensor, *lists: Tensor | None, **options: Any) -> str | None:
    # Our schedule takes more rows than FlashMLA's own.
    refusal = packed_takes(FLASH_MLA_HEADS, platform, q[:1], *lists, **options)
    return refusal or require((len(q) <= 16384, "at most 16384 rows"))


backend.kernel(
    "sparse_mla_decode",
    "flash_mla_scheduled",
    needs={**_NEEDS, "plan": "backends.nvidia.kernels.flash_mla_sparse:plan"},
    accepts=_sparse_takes,
    strided=CACHES,
    **_TRAITS,
)(planner(invariant=False))
