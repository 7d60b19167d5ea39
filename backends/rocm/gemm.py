"""The GEMMs: bf16 to fp32, fp8 with block scales, and the layers that quantise their input for that."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common import aiter
from backends.common.checks import require, within_int32
from backends.common.gemm import blas_gemm, blas_takes, block_gemm_takes, block_sizes_take, quantising_linear_takes
from backends.rocm import ABOVE_OURS, BELOW_OURS, _tables, declare, quant
from backends.rocm._formats import declare_shuffled
from backends.rocm._rotary import angles_by_row
from hal.base.layout import contiguous_copy, is_dense
from ops.gemm.scales import BLOCK, E8M0

_ASSEMBLY = {"assembly": "aiter.ops.gemm_op_a16w16:_gemm_a16w16_asm"}
_SPLIT_K_COUNTERS = 16, 64


def _assembly(
    lib: SimpleNamespace, a: Tensor, b: Tensor, out: Tensor, splits: int | None = None, kernel: str | None = None
) -> Tensor:
    """Split-K spins for ever unless its counters start at zero. The public function zeroes them only once, which no
    graph records, so this one goes beneath it with counters of its own."""
    counters = a.new_zeros(_SPLIT_K_COUNTERS, dtype=torch.int32).view(torch.uint32)
    lib.assembly(a, b, out, counters, None, splits, kernel, False)
    return out


@declare(
    "gemm_bf16_fp32",
    "aiter_tuned",
    needs={**aiter.TUNED_GEMM, "config": "aiter.tuned_gemm:get_GEMM_A16W16_config", **_ASSEMBLY},
    accepts=aiter.gemm_takes,
    lossy=True,
)
def tuned_gemm(lib: SimpleNamespace, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    config = lib.config(len(a), *b.shape, False, str(a.dtype), str(torch.float32))
    if config["libtype"] != "asm":
        return aiter.tuned_gemm(lib, a, b)
    out = a.new_empty(len(a), len(b), dtype=torch.float32)
    return _assembly(lib, a, b, out, config["splitK"], config["kernelName"])


def _assembly_takes(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> str | None:
    whole_tiles = len(b) % 64 == 0 and b.shape[1] % 64 == 0
    return aiter.gemm_takes(platform, a, b) or require((whole_tiles, "N and K to be multiples of 64"))


# No default: its hang cannot be recovered from, and the cure has not run on the hardware.
@declare("gemm_bf16_fp32", "aiter", needs=_ASSEMBLY, accepts=_assembly_takes, priority=BELOW_OURS, writes_out=True)
def assembly_gemm(lib: SimpleNamespace, a: Tensor, b: Tensor, *, out: Tensor, **_: Any) -> None:
    _assembly(lib, a, b, out)


@declare(
    "gemm_bf16_fp32",
    "aiter_triton",
    needs={"gemm": "aiter.ops.triton.gemm.basic.gemm_a16w16:gemm_a16w16"},
    accepts=aiter.gemm_takes,
    priority=90,
)
def triton_gemm(lib: SimpleNamespace, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    return lib.gemm(a, b, dtype=torch.float32)


declare("gemm_bf16_fp32", "blas", accepts=blas_takes, strided={"b"}, priority=80, writes_out=True, simulable=False)(
    blas_gemm
)


@declare(
    "gemm_fp8_block",
    "aiter",
    needs={"gemm": "aiter:gemm_a8w8_blockscale"},
    accepts=functools.partial(block_gemm_takes, 64),
    may_refuse=[{"out_dtype": "float16"}],
    # A shape that it has not tuned gets 16 x 128 tiles and no split-K, and V4's are tuned only for gfx950.
    priority=lambda platform, *_, **__: ABOVE_OURS if platform.arch == "gfx950" else BELOW_OURS,
)
def block_gemm(
    lib: SimpleNamespace, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *, out_dtype: torch.dtype, **_: Any
) -> Tensor:
    return lib.gemm(a, b, a_scale, b_scale, dtype=out_dtype)


_SHUFFLED_GEMM = {"gemm": "aiter:gemm_a8w8_blockscale_bpreshuffle"}
_SHUFFLED_BONUS = 10  # AITER tunes more kernels for shuffled weights, and the engines use those.


def _where_tuned(table: _tables.Table, weight_at: int, bonus: int = 0) -> Callable[..., int]:
    def priority(platform: hal.Platform, *args: Any, **_: Any) -> int:
        return ABOVE_OURS + bonus if table.row_counts(platform, *args[weight_at].shape) else BELOW_OURS

    return priority


def _shuffled_takes(
    b_dtype: torch.dtype,
    platform: hal.Platform,
    a: Tensor,
    a_scale: Tensor,
    b: hal.PackedWeight,
    *_: Any,
    **options: Any,
) -> str | None:
    reason = require(
        (a.dtype == platform.fp8_dtype, f"a in {platform.fp8_dtype}"), (b.dtype == b_dtype, f"b in {b_dtype}")
    )
    return reason or block_sizes_take(64, len(a), b, options["out_dtype"])


@declare_shuffled(
    "gemm_fp8_block",
    ["b"],
    ["b_scale"],
    _shuffled_takes,
    needs=_SHUFFLED_GEMM,
    extras={"e8m0"},
    strided={"a_scale"},
    may_refuse=[{"out_dtype": "float16"}],
    priority=_where_tuned(_tables.SHUFFLED_BLOCK_GEMM, 2, _SHUFFLED_BONUS),
)
def shuffled_gemm(
    lib: SimpleNamespace, a: Tensor, a_scale: Tensor, b: hal.PackedWeight, b_scale: hal.PackedWeight, **options: Any
) -> Tensor:
    # It wants the bytes of the transpose under the usual shape.
    by_columns = a_scale.new_empty(a_scale.T.shape, dtype=torch.float32).copy_(a_scale.T).view(a_scale.shape)
    return lib.gemm(a, b.data, by_columns, b_scale.data, dtype=options["out_dtype"])


_QUANTISERS = quant.QUANT | quant.NORM_QUANT | quant.SWIGLU_QUANT


def _quantised(lib: SimpleNamespace, x: Tensor, transpose_scale: bool, **options: Any) -> tuple[Tensor, Tensor]:
    fp8 = lib.platform.fp8_dtype
    if options["norm_weight"] is not None:
        norm = options["norm_weight"], options["eps"]
        return lib.norm_quant(x, *norm, group_size=BLOCK, dtype_quant=fp8, transpose_scale=transpose_scale)[0]
    x = x if is_dense(x) else contiguous_copy(x)
    if options["swiglu"]:
        limit = float(options["limit"] or 0)
        return lib.swiglu_quant(x, swiglu_limit=limit, dtype_quant=fp8, transpose_scale=transpose_scale)
    return lib.quant(x, quant_dtype=fp8, group_size=BLOCK, transpose_scale=transpose_scale)


def _linear_takes(
    weight_dtype: torch.dtype, platform: hal.Platform, x: Tensor, weight: Any, scale: Any, **options: Any
) -> str | None:
    widths = [quant.norm_width] * (options["norm_weight"] is not None) + [quant.swiglu_width] * options["swiglu"]
    reason = quantising_linear_takes(64, weight_dtype, x, weight, options["fp8_activations"])
    return reason or require(*(takes(weight.shape[1]) for takes in widths))


@declare(
    "linear_fp8",
    "aiter",
    needs={"gemm": "aiter:gemm_a8w8_blockscale", **_QUANTISERS},
    accepts=lambda platform, *args, **options: _linear_takes(platform.fp8_dtype, platform, *args, **options),
    strided={"x"},
    may_refuse=[{"dtype": "float16"}],
    priority=_where_tuned(_tables.BLOCK_GEMM, 1),
)
def linear(lib: SimpleNamespace, x: Tensor, weight: Tensor, scale: Tensor, **options: Any) -> Tensor:
    values, scales = _quantised(lib, x, False, **options)
    return lib.gemm(values, weight, scales, scale.float(), dtype=x.dtype)


@declare_shuffled(
    "linear_fp8",
    ["weight"],
    ["scale"],
    _linear_takes,
    needs=_SHUFFLED_GEMM | _QUANTISERS,
    strided={"x"},
    may_refuse=[{"dtype": "float16"}],
    priority=_where_tuned(_tables.SHUFFLED_BLOCK_GEMM, 1, _SHUFFLED_BONUS),
)
def shuffled_linear(
    lib: SimpleNamespace, x: Tensor, weight: hal.PackedWeight, scale: hal.PackedWeight, **options: Any
) -> Tensor:
    values, scales = _quantised(lib, x, True, **options)
    return lib.gemm(values, weight.data, scales, scale.data, dtype=x.dtype)


def _projection_takes(
    platform: hal.Platform,
    o: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    weight: Tensor,
    scale: Tensor,
    *,
    fp8_activations: bool,
    **_: Any,
) -> str | None:
    return require(
        (fp8_activations, "fp8_activations=True"),
        (o.dtype == torch.bfloat16, "a bf16 o"),
        (
            weight.dtype == platform.fp8_dtype and scale.dtype == E8M0,
            f"a weight in {platform.fp8_dtype}, scaled in e8m0",
        ),
        (o.shape[2] == 512 and cos_sin.shape[1] == 64, "D = 512 and R = 64"),
        (weight.shape[1] % BLOCK == 0, f"N to be a multiple of {BLOCK}"),
        (max(o.nbytes, 2 * len(o) * weight.shape[:2].numel()) < 2**31, "tensors under 2 GiB"),
        within_int32(weight),
    )


@declare(
    "output_projection",
    "aiter",
    needs={
        "quant": "aiter.ops.inverse_rope_group_quant:inverse_rope_group_quant",
        "gemm": "aiter.ops.batched_gemm_op_a8w8:batched_gemm_a8w8_mxscale",
    },
    accepts=_projection_takes,
    archs={"gfx950"},
    priority=BELOW_OURS,  # Five launches, and row counts that are neither tuned nor whole tiles get a slow kernel.
)
def output_projection(
    lib: SimpleNamespace, o: Tensor, positions: Tensor, cos_sin: Tensor, weight: Tensor, scale: Tensor, **_: Any
) -> Tensor:
    cos, sin, rows = angles_by_row(positions, cos_sin, o.dtype)
    values, scales = lib.quant(o, rows, cos, sin, num_groups=len(weight), quant_group_size=BLOCK)
    return lib.gemm(values, weight, scales, scale.view(torch.uint8), dtype=o.dtype)
