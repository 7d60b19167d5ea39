"""The GEMMs: bf16 to fp32, fp8 with block scales, and the layer that quantises its input for that."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common import aiter
from backends.common.checks import (
    require,
)
from backends.common.gemm import blas_gemm, blas_takes, block_gemm_takes, quantising_linear_takes
from backends.hcu import BELOW_OURS, LIGHTOP_FIRST, backend, declare, in_lightop, norm, quant
from hal.base.layout import is_dense
from ops.gemm.scales import BLOCK, E8M0

declare("gemm_bf16_fp32", "aiter_tuned", needs=aiter.TUNED_GEMM, accepts=aiter.gemm_takes, lossy=True)(aiter.tuned_gemm)
declare(
    "gemm_bf16_fp32",
    "blas",
    accepts=blas_takes,
    strided={"b"},
    # Hygon reports 0.66 ms for 6 x 1024 x 4096, 17 times what its rounding GEMM takes, and nothing for more rows.
    priority=BELOW_OURS,
    writes_out=True,
    simulable=False,
)(blas_gemm)


_TRANSPOSED = backend.weight_format(
    "transposed",
    pack=lambda weight: weight.T.float() if weight.dtype == E8M0 else weight.T,  # It reads scales only as f32.
    unpack=lambda packed: packed.data.T.to(packed.dtype),
)
_GEMM = {
    "gemm": in_lightop("hipblaslt_w8a8_blockwise_gemm", ".gemm_ops"),
    "block_size": in_lightop("BlockSize.block_128x128", ".gemm_ops"),
}
# Elsewhere it multiplies in fp32, or returns memory that it never wrote.
_declare_for_gfx938 = functools.partial(declare, archs={"gfx938"}, priority=LIGHTOP_FIRST)
_declare_lightop = functools.partial(
    _declare_for_gfx938, "gemm_fp8_block", needs=_GEMM, may_refuse=[{"out_dtype": "float16"}]
)


def _product(
    lib: SimpleNamespace, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """b is [K, N], and its scales are transposed too."""
    sizes = len(a), b.shape[1], len(b)
    _always_true, out = lib.gemm(a, b, a_scale, b_scale, *sizes, "NN", dtype, lib.block_size)
    return out.view(sizes[:2])


@_declare_lightop(
    "lightop_packed",
    accepts=functools.partial(block_gemm_takes, 128),
    formats={"b": _TRANSPOSED, "b_scale": _TRANSPOSED},
    extras={"e8m0"},
)
def packed_block_gemm(
    lib: SimpleNamespace, a: Tensor, a_scale: Tensor, b: hal.PackedWeight, b_scale: hal.PackedWeight, **options: Any
) -> Tensor:
    return _product(lib, a, a_scale.float(), b.data, b_scale.data, options["out_dtype"])


def _block_takes(
    platform: hal.Platform, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, **options: Any
) -> str | None:
    return block_gemm_takes(128, platform, a, a_scale, b, b_scale, **options) or require(
        (is_dense(b.T), "b stored transposed, as b.T.contiguous().T gives it")
    )


@_declare_lightop("lightop", accepts=_block_takes, strided={"b", "b_scale"})
def block_gemm(lib: SimpleNamespace, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, **options: Any) -> Tensor:
    weight = b.T.contiguous()  # A copy in the trial alone, whose inputs are built dense.
    return _product(lib, a, a_scale, weight, b_scale.T.contiguous(), options["out_dtype"])


def _linear_takes(
    platform: hal.Platform, x: Tensor, weight: Any, scale: Any, *, norm_weight: Tensor | None, **options: Any
) -> str | None:
    return quantising_linear_takes(128, platform.fp8_dtype, x, weight, options["fp8_activations"]) or require(
        (not options["swiglu"], "swiglu=False"),
        (norm_weight is None or norm_weight.dtype == x.dtype, "a norm_weight of x's dtype"),
    )


@_declare_for_gfx938(
    "linear_fp8",
    "lightop_packed",
    needs=_GEMM | quant.NEEDS | norm.NEEDS,
    accepts=_linear_takes,
    formats={"weight": _TRANSPOSED, "scale": _TRANSPOSED},
    may_refuse=[{"dtype": "float16"}],
)
def linear(
    lib: SimpleNamespace, x: Tensor, weight: hal.PackedWeight, scale: hal.PackedWeight, **options: Any
) -> Tensor:
    rows = x
    if options["norm_weight"] is not None:
        rows = torch.empty_like(x)
        norm.rms_norm(lib, x, options["norm_weight"], eps=options["eps"], out=rows)
    return _product(lib, *quant.quant_fp8(lib, rows, group_size=BLOCK), weight.data, scale.data, x.dtype)
