"""LightOp, sgl-kernel, BoltOPs, and Hygon's AITER, FlashMLA and FlashAttention. A module for each family declares them.

Written from their source, without the hardware. So none declares a determinism level, which would be untested.
"""

import functools

import hal
from backends.common import aiter_identity
from backends.common.cuda_runtime import HYGON_ARCHS, HipRuntime

LIGHTOP_FIRST = 110
"""LightOp's priority: above sgl-kernel's."""
BELOW_OURS = 40
"""Such a kernel serves where a plan or `force` picks it."""

_FROM_DTK = "install Hygon's build of {}, for this DTK and torch"


class Hygon(HipRuntime):
    name = "hcu"
    is_hygon = True
    toolkits = ("/opt/dtk",)
    driver_file = "/sys/module/hycu/version"


backend = hal.Backend(
    "hcu",
    {"hcu"},
    platform=Hygon(),
    package=__name__,
    libraries={
        "aiter": aiter_identity.library("hcu", _FROM_DTK.format("AITER (HYGON-AI/aiter-das)")),
        "boltops": hal.Library(_FROM_DTK.format("BoltOPs (HYGON-AI/BoltOPs) and TileLang")),
        "flash_attn": hal.Library(_FROM_DTK.format("FlashAttention (HYGON-AI/flash-attention-das)")),
        "flash_mla": hal.Library(_FROM_DTK.format("FlashMLA (HYGON-AI/FlashMLA-das)")),
        "lightop": hal.Library(_FROM_DTK.format("LightOp (HYGON-AI/lightop)") + "; it needs ROCM_HOME and rocminfo"),
        "sgl_kernel": hal.Library(_FROM_DTK.format("sgl-kernel (HYGON-AI/sglang-das)")),
    },
)
declare = functools.partial(backend.kernel, archs=HYGON_ARCHS)
declare_for_bw = functools.partial(declare, archs={"gfx936", "gfx938"})


def in_lightop(function: str, *modules: str) -> tuple[str, ...]:
    """Its paths, which differ between LightOp's layouts. "" is the package itself."""
    return tuple(f"lightop{module}:{function}" for module in modules)
