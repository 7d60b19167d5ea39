"""LightOp, sgl-kernel, BoltOPs, and Hygon's AITER and FlashMLA, on Hygon's HCUs.

Written from their source, without the hardware. So none declares a determinism level, which would be untested.
"""

import functools
from types import SimpleNamespace
from typing import Any

from torch import Tensor

import hal
from backends import _aiter
from backends import _shared_adapters as shared
from backends._common import NOT_RUN, STAND_IN, composed, four_bf16_streams, require
from hal.platforms import HYGON_ARCHS

_FROM_DTK = "install Hygon's build of {}, for this DTK and torch"

backend = hal.Backend(
    "hcu",
    {"hcu"},
    libraries={
        "aiter": _aiter.library("hcu", _FROM_DTK.format("AITER (HYGON-AI/aiter-das)")),
        "boltops": hal.Library(_FROM_DTK.format("BoltOPs (HYGON-AI/BoltOPs) and TileLang")),
        "flash_mla": hal.Library(_FROM_DTK.format("FlashMLA (HYGON-AI/FlashMLA-das)")),
        "lightop": hal.Library(_FROM_DTK.format("LightOp (HYGON-AI/lightop)") + "; it needs ROCM_HOME and rocminfo"),
        "sgl_kernel": hal.Library(_FROM_DTK.format("sgl-kernel (HYGON-AI/sglang-das)")),
    },
)
_declare = functools.partial(backend.kernel, archs=HYGON_ARCHS, verified=STAND_IN)
_declare_for_bw = functools.partial(_declare, archs={"gfx936", "gfx938"})


def _lightop_takes(
    platform: hal.Platform, scores: Tensor, seq_lens: Tensor, page_table: Tensor, *, k: int, page_size: int
) -> str | None:
    return require((k in (512, 1024), "k of 512 or 1024")) or shared.paged_topk_takes(scores, page_table, page_size)


_LIGHTOP_MODULES = "lightop", "lightop.attention", "lightop.fuse_topk_transform", "lightop.op"

_declare(
    "topk_transform",
    "lightop",
    needs={"topk": tuple(f"{module}:topk_transform_512" for module in _LIGHTOP_MODULES)},
    accepts=_lightop_takes,
    may_refuse=[{"k": 1024}],
    strided={"scores"},
    priority=110,
)(shared.sglang_style_topk)
shared.declare_sgl_kernel_topk(_declare)

_aiter.declare_common(_declare)
_declare("mhc_post_pre", "aiter", needs=_aiter.PRE | _aiter.POST, accepts=_aiter.post_takes)(
    composed(_aiter.post, _aiter.pre)
)

_BOLT_PRE = {"pre": "boltops.mhc:mhc_pre_big_fuse"}
_BOLT_POST = {"post": ("boltops.mhc:mhc_post_fwd", "aiter.ops.tilelang:mhc_post_fwd")}


def _bolt_takes(residual_at: int) -> Any:
    return lambda platform, *args, **_: four_bf16_streams(args[residual_at], hidden_multiple=256)


@_declare_for_bw("mhc_post", "boltops", needs=_BOLT_POST, accepts=_bolt_takes(1), priority=90)
def boltops_post(lib: SimpleNamespace, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return lib.post(x, residual, post, comb)


_declare_for_bw("mhc_pre", "boltops", needs=_BOLT_PRE, accepts=_bolt_takes(0), priority=90)(_aiter.pre)
_declare_for_bw("mhc_post_pre", "boltops", needs=_BOLT_PRE | _BOLT_POST, accepts=_bolt_takes(1), priority=90)(
    composed(boltops_post, _aiter.pre)
)

_declare(
    "gemm_bf16_fp32",
    "blas",
    accepts=shared.blas_takes,
    strided={"b"},
    # Hygon reports 0.66 ms for 6 x 1024 x 4096, 17 times what its rounding GEMM takes.
    priority=lambda platform, a, b, **_: 40 if len(a) <= 256 else 80,
    simulable=False,
    verified=NOT_RUN,
)(shared.blas_gemm)

_declare_for_bw("mla_decode", "flash_mla", needs=shared.FLASH_MLA_NEEDS, accepts=shared.flash_mla_takes)(
    shared.flash_mla_decode
)
