"""What the vendors' mHC adapters share, and what our two-launch kernels do."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from backends.common.checks import require, within_int32
from backends.common.launch import Run, Target, allocator


def mhc_scalars(rms_eps: float, hc_eps: float, sinkhorn_iters: int) -> tuple[float, float, float, float, int]:
    """In the order that every vendor takes them. The 2.0 is the factor on `post`, which several default to 1.0."""
    return rms_eps, hc_eps, hc_eps, 2.0, sinkhorn_iters


def composed(post: Callable[..., Tensor], pre: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    """A kernel for `mhc_post_pre`, from those for its halves."""

    def post_pre(lib: SimpleNamespace, *tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
        new_residual = post(lib, *tensors[:4])
        return new_residual, *pre(lib, new_residual, *tensors[4:], **options)

    return post_pre


def four_bf16_streams(residual: Tensor, hidden_multiple: int = 8, least_hidden: int = 1) -> str | None:
    """What every vendor's mHC kernels are written for."""
    _, streams, hidden = residual.shape
    return require(
        (streams == 4, "4 streams"),
        (residual.dtype == torch.bfloat16, "bf16 activations"),
        (hidden % hidden_multiple == 0, f"H to be a multiple of {hidden_multiple}"),
        (hidden >= least_hidden, f"H of at least {least_hidden}"),
        within_int32(residual),
    )


def combines_early(target: Target, residual: Tensor, is_delayed: bool, has_pre: bool, late_up_to: int) -> bool:
    """Whether `project` combines the streams while it has them, as it can where `pre` is known from the start.

    That spares reading them again. For few tokens it is quicker in `finish`, where it hides behind Sinkhorn.
    """
    return is_delayed and (target.invariant or not has_pre or len(residual) > late_up_to)


def two_launches(residual: Tensor, partial_floats: int, project: Run, finish: Run, is_early: bool) -> Run:
    """`mhc_post_pre_delayed`, with `partial_floats` a token between its launches. What an op lacks comes as None."""
    new_partials = allocator(residual.device, torch.float32, len(residual) * partial_floats)

    def run(
        x: Tensor | None,
        residual: Tensor,
        post: Tensor | None,
        comb: Tensor | None,
        pre: Tensor | None,
        weight: Tensor,
        scale: Tensor,
        base: Tensor,
        norm_weight: Tensor | None,
        new_residual: Tensor | None,
        layer_input: Tensor,
        new_post: Tensor | None,
        new_comb: Tensor | None,
        new_pre: Tensor | None = None,
    ) -> None:
        partials, streams = new_partials(), residual if x is None else new_residual
        early_pre, combined, late_pre = (pre, layer_input, None) if is_early else (None, None, pre)
        project(x, residual, post, comb, early_pre, weight, new_residual, combined, partials)
        finish(partials, streams, late_pre, scale, base, norm_weight, layer_input, new_post, new_comb, new_pre)

    return run


def mhc_launchers(launcher: Callable[..., Run]) -> tuple[Callable[..., Run], ...]:
    """Those of `mhc_post_pre`, `mhc_pre`, `hc_head` and the two delayed ops, from one that returns `two_launches`."""

    def post_pre(target: Target, x: Tensor, residual: Tensor, *rest: Tensor, **options: Any) -> Run:
        run = launcher(target, residual, rest[2], has_post=True, **options)
        return lambda x, residual, post, comb, *rest: run(x, residual, post, comb, None, *rest)

    def pre(target: Target, residual: Tensor, weight: Tensor, *_: Tensor, **options: Any) -> Run:
        run = launcher(target, residual, weight, has_post=False, **options)
        return lambda residual, weight, scale, base, norm_weight, layer_input, post, comb: run(
            None, residual, None, None, None, weight, scale, base, norm_weight, None, layer_input, post, comb
        )

    def head(target: Target, *tensors: Tensor, **options: Any) -> Run:
        run = pre(target, *tensors, **options)
        return lambda residual, weight, scale, base, out: run(residual, weight, scale, base, None, out, None, None)

    def post_pre_delayed(target: Target, x: Tensor, residual: Tensor, *rest: Tensor, **options: Any) -> Run:
        return launcher(target, residual, rest[3], has_post=True, is_delayed=True, has_pre=True, **options)

    def pre_delayed(target: Target, residual: Tensor, pre: Tensor | None, *rest: Tensor, **options: Any) -> Run:
        run = launcher(target, residual, rest[0], has_post=False, is_delayed=True, has_pre=pre is not None, **options)
        return lambda residual, pre, weight, scale, base, norm_weight, *results: run(
            None, residual, None, None, pre, weight, scale, base, norm_weight, None, *results
        )

    return post_pre, pre, head, post_pre_delayed, pre_delayed
