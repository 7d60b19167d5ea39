"""The norms, the activation and the quantiser."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends import _shared_rows as shared
from backends._common import require
from backends._shared_rows import as_matrix
from backends.rocm.registry import declare


@declare("rms_norm", "aiter", needs={"norm": "aiter:rms_norm"}, accepts=shared.norm_takes)
def rms_norm(lib: SimpleNamespace, x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    return lib.norm(as_matrix(x), weight, eps).view(x.shape)


@declare("add_rms_norm", "aiter", needs={"add_norm": "aiter:rmsnorm2d_fwd_with_add"}, accepts=shared.norm_takes)
def add_rms_norm(
    lib: SimpleNamespace, x: Tensor, residual: Tensor, weight: Tensor, *, eps: float
) -> tuple[Tensor, Tensor]:
    normed, total = torch.empty_like(x), torch.empty_like(x)
    lib.add_norm(*map(as_matrix, (normed, x, residual, total)), weight, eps)
    return normed, total


def _clamped_takes(platform: hal.Platform, x: Tensor, up: Tensor | None, *, limit: float | None) -> str | None:
    return require((limit is not None, "a limit")) or shared.gate_and_up_take(x, up)


_SWIGLU = {"silu_and_mul": "aiter:silu_and_mul"}


# A kernel of its own, so that a release without `limit` keeps the plain one.
@declare("swiglu", "aiter_clamped", needs=_SWIGLU, accepts=_clamped_takes)
def clamped_swiglu(lib: SimpleNamespace, x: Tensor, up: None, *, limit: float) -> Tensor:
    out = shared.half_as_wide(x)
    lib.silu_and_mul(out, x, limit=float(limit))
    return out


declare("swiglu", "aiter", needs=_SWIGLU, accepts=shared.plain_swiglu_takes)(shared.swiglu_out_first)
shared.declare_sgl_kernel_swiglu(functools.partial(declare, priority=90))


@declare(
    "quant_fp8",
    "aiter",
    needs={"quant": "aiter:per_group_quant_hip"},
    accepts=functools.partial(shared.group_quant_takes, (32, 64, 128)),
    may_refuse=[{"group_size": 32}, {"group_size": 64}],
)
def quant_fp8(lib: SimpleNamespace, x: Tensor, *, group_size: int, **_: Any) -> tuple[Tensor, Tensor]:
    return lib.quant(x, quant_dtype=lib.platform.fp8_dtype, group_size=group_size)  # The default is int8.
