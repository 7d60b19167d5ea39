"""The norms, the activation and the quantiser."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from backends import _shared_rows as shared
from backends.hcu.registry import LIGHTOP_FIRST, declare, declare_for_bw, in_lightop
from ops.quant import FLOOR

_NORM_MODULES = "", ".norm", ".rmsnorm"


@declare(
    "rms_norm",
    "lightop",
    needs={"norm": in_lightop("rms_norm", *_NORM_MODULES)},
    accepts=shared.norm_takes,
    priority=LIGHTOP_FIRST,
)
def rms_norm(lib: SimpleNamespace, x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    out = torch.empty_like(x)
    lib.norm(x, weight, eps, out=out)  # Without `out` it overwrites x.
    return out


declare(
    "add_rms_norm",
    "lightop",
    needs={"add_norm": in_lightop("fused_add_rms_norm", *_NORM_MODULES)},
    accepts=shared.norm_takes,
    priority=40,
)(shared.add_rms_norm_on_copies)


@declare(
    "swiglu",
    "lightop",
    needs={"silu_and_mul": in_lightop("fuse_silu_and_mul", "", ".fuse_silu_mul_quant")},
    accepts=shared.plain_swiglu_takes,
    priority=LIGHTOP_FIRST,
)
def swiglu(lib: SimpleNamespace, x: Tensor, up: None, *, limit: None) -> Tensor:
    out = shared.half_as_wide(x)
    lib.silu_and_mul(x, out)  # The reverse of every other library.
    return out


shared.declare_sgl_kernel_swiglu(declare)


@declare_for_bw(
    "quant_fp8",
    "lightop",
    needs={"quant": in_lightop("per_token_group_quant_fp8", ".quant")},
    accepts=functools.partial(shared.group_quant_takes, (128,)),  # Some builds take every size for 128.
    priority=LIGHTOP_FIRST,
)
def quant_fp8(lib: SimpleNamespace, x: Tensor, *, group_size: int, **_: Any) -> tuple[Tensor, Tensor]:
    values, scales = lib.quant(shared.as_matrix(x), group_size, eps=FLOOR, dtype=lib.platform.fp8_dtype)
    return values.view(x.shape), scales.view(*x.shape[:-1], -1)
