"""Adapters for the norms, the activation and the quantiser, in the forms that more than one vendor offers."""

from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends._common import require, within_int32
from ops.quant import FLOOR


def as_matrix(rows: Tensor) -> Tensor:
    return rows.view(-1, rows.shape[-1])


def half_rows(x: Tensor, width_multiple: int) -> str | None:
    return require(
        (x.element_size() == 2, "bf16 or fp16"),
        (x.shape[-1] % width_multiple == 0, f"the last dimension to be a multiple of {width_multiple}"),
        within_int32(x),
    )


def norm_takes(platform: hal.Platform, x: Tensor, *others: Tensor | None, **_: Any) -> str | None:
    """For both norms, whose last argument is the weight."""
    weight = others[-1]
    return require((weight is not None and weight.dtype == x.dtype, "a weight of x's dtype")) or half_rows(x, 8)


def add_rms_norm_on_copies(
    lib: SimpleNamespace, x: Tensor, residual: Tensor, weight: Tensor, *, eps: float
) -> tuple[Tensor, Tensor]:
    """For a `lib.add_norm` that overwrites both inputs. The copies double the traffic and triple the launches."""
    normed, total = x.clone(), residual.clone()
    lib.add_norm(as_matrix(normed), as_matrix(total), weight, eps)
    return normed, total


def gate_and_up_take(x: Tensor, up: Tensor | None) -> str | None:
    """Each half of a row is moved in 16-byte vectors."""
    return require((up is None, "the gate and the other half in one tensor")) or half_rows(x, 16)


def plain_swiglu_takes(platform: hal.Platform, x: Tensor, up: Tensor | None, *, limit: float | None) -> str | None:
    return require((limit is None, "limit=None")) or gate_and_up_take(x, up)


def half_as_wide(x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2)


def swiglu_out_first(lib: SimpleNamespace, x: Tensor, up: None, *, limit: None) -> Tensor:
    out = half_as_wide(x)
    lib.silu_and_mul(out, x)
    return out


def declare_sgl_kernel_swiglu(declare: Callable[..., Any]) -> None:
    needs = {"silu_and_mul": "sgl_kernel:torch.ops.sgl_kernel.silu_and_mul"}
    declare("swiglu", "sgl_kernel", needs=needs, accepts=plain_swiglu_takes)(swiglu_out_first)


def group_quant_takes(
    group_sizes: Collection[int],
    platform: hal.Platform,
    x: Tensor,
    *,
    group_size: int,
    power_of_two: bool,
    fp8_dtype: torch.dtype | None,
) -> str | None:
    """The libraries' own powers of two have another floor, and come from a logarithm that may round across one."""
    return require(
        (group_size in group_sizes, f"a group_size among {list(group_sizes)}"),
        (not power_of_two, "power_of_two=False"),
        (fp8_dtype in (None, platform.fp8_dtype), f"the platform's {platform.fp8_dtype}"),
    ) or half_rows(x, group_size)


def sgl_kernel_quant_takes(platform: hal.Platform, x: Tensor, **options: Any) -> str | None:
    return group_quant_takes((16, 32, 64, 128), platform, x, **options)


def sgl_kernel_quant(lib: SimpleNamespace, x: Tensor, *, group_size: int, **_: Any) -> tuple[Tensor, Tensor]:
    values = torch.empty_like(x, dtype=lib.platform.fp8_dtype)
    scales = x.new_empty(*x.shape[:-1], x.shape[-1] // group_size, dtype=torch.float32)
    largest = torch.finfo(values.dtype).max
    lib.quant(as_matrix(x), as_matrix(values), as_matrix(scales), group_size, FLOOR, -largest, largest)
    return values, scales


SGL_KERNEL_QUANT_NEEDS = {"quant": "sgl_kernel:sgl_per_token_group_quant_8bit"}
