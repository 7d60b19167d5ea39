"""The hyper-connection ops. Unlike Hygon's fork, AMD's AITER can fuse the norm that follows them."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common import aiter
from backends.common.checks import (
    require,
)
from backends.common.mhc import composed, four_bf16_streams, mhc_scalars
from backends.rocm import declare

_NORMED_HIDDEN = (1280, 2560, 4096, 7168)
_declare_with_norm = functools.partial(
    declare, extras={"norm_weight"}, lossy=aiter.truncates, may_refuse=[{"norm_dtype": "bfloat16"}]
)


def _norm_takes(norm_weight: Tensor | None) -> str | None:
    if norm_weight is None:
        return None
    return require(
        (norm_weight.dtype == torch.bfloat16, "a bf16 norm_weight"),
        (len(norm_weight) in _NORMED_HIDDEN, f"H among {list(_NORMED_HIDDEN)} with a norm_weight"),
    )


def _pre_takes(platform: hal.Platform, *tensors: Tensor, norm_weight: Tensor | None = None, **_: Any) -> str | None:
    return aiter.pre_takes(platform, *tensors) or _norm_takes(norm_weight)


def _both_take(platform: hal.Platform, *tensors: Tensor, norm_weight: Tensor | None = None, **_: Any) -> str | None:
    return aiter.post_takes(platform, *tensors) or _norm_takes(norm_weight)


def _call(function: Any, *tensors: Tensor, norm_weight: Tensor | None = None, **options: Any) -> Any:
    # Earlier releases lack both keywords.
    norm = {} if norm_weight is None else {"norm_weight": norm_weight, "norm_eps": options["rms_eps"]}
    return function(*tensors, *mhc_scalars(**options), **norm)


@_declare_with_norm("mhc_pre", "aiter", needs=aiter.PRE, accepts=_pre_takes)
def pre(lib: SimpleNamespace, *tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
    post, comb, layer_input = _call(lib.pre, *tensors, **options)
    return layer_input, post.squeeze(2), comb


@_declare_with_norm("mhc_post_pre", "aiter", needs={"fused": "aiter.ops.mhc:mhc_fused_post_pre"}, accepts=_both_take)
def fused_post_pre(lib: SimpleNamespace, *tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
    post, comb, layer_input, new_residual = _call(lib.fused, *tensors, **options)
    return new_residual, layer_input, post.squeeze(2), comb


_declare_with_norm("mhc_post_pre", "aiter_composed", needs=aiter.PRE | aiter.POST, accepts=_both_take, priority=90)(
    composed(aiter.post, pre)
)
aiter.declare_post_and_head(declare)

_DELAYED = "mhc_fused_post_pre_delayed_rmsnorm"
_declare_delayed = functools.partial(
    declare,
    needs={"delayed": f"aiter.ops.triton.fusions.{_DELAYED}:{_DELAYED}"},
    extras={"norm_weight"},
    archs={"gfx950"},  # No other has its table of tilings.
)


def _delayed_takes(residual_at: int) -> Callable[..., str | None]:
    def accepts(platform: hal.Platform, *args: Tensor, norm_weight: Tensor | None = None, **_: Any) -> str | None:
        # Its tilings are for V4.1's H, and it has no mask for columns.
        return require((norm_weight is not None, "a norm_weight")) or four_bf16_streams(args[residual_at], 5120)

    return accepts


def _delayed(
    lib: SimpleNamespace, tensors: Sequence[Tensor], carried: Sequence[Tensor | None], **options: Any
) -> tuple[Tensor, ...]:
    """`carried` is the `pre`, and any `x`, `post` and `comb`."""
    norm = {"norm_weight": options.pop("norm_weight"), "norm_eps": options["rms_eps"]}
    streams, post, comb, layer_input, own_pre = lib.delayed(*tensors, *mhc_scalars(**options), *carried, **norm)
    return streams, layer_input, post.squeeze(2), comb, own_pre


@_declare_delayed("mhc_pre_delayed", "aiter", accepts=_delayed_takes(0))
def pre_delayed(
    lib: SimpleNamespace, residual: Tensor, pre: Tensor | None, *rest: Tensor, **options: Any
) -> tuple[Tensor, ...]:
    return _delayed(lib, (residual, *rest), (pre,), **options)[1:]


@_declare_delayed("mhc_post_pre_delayed", "aiter", accepts=_delayed_takes(1))
def post_pre_delayed(
    lib: SimpleNamespace,
    x: Tensor,
    residual: Tensor,
    post: Tensor,
    comb: Tensor,
    pre: Tensor,
    *rest: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    return _delayed(lib, (residual, *rest), (pre, x, post, comb), **options)
