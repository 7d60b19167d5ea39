"""What the launch plans of our own kernels share. Imports neither Triton nor CUDA."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from hal import Platform
from ops.grouped import result_dtype

T = TypeVar("T")
Run = Callable[..., Any]


@dataclass(frozen=True)
class Target:
    """What a plan is made for."""

    platform: Platform
    invariant: bool = False
    """Whether the batch must have no say in how a row is computed."""
    tactic: Mapping[str, Any] | None = None
    """Replaces fields of the tiling that the plan would choose."""
    hooks: Mapping[str, Any] = field(default_factory=dict)
    """A vendor's PROLOGUE and PREFETCH functions, and the launch options that go with them."""

    def tiling(self, default: T) -> T:
        return default._replace(**self.tactic) if self.tactic else default  # type: ignore[attr-defined]

    @property
    def is_roomy(self) -> bool:
        """Whether a block may use the shared memory of an H100."""
        return self.platform.shared_memory >= 227 * 1024


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def ceil_pow2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def floor_pow2(size: int) -> int:
    return 1 << size.bit_length() - 1


def clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))


def allocator(device: torch.device, dtype: torch.dtype, *shape: int) -> Callable[[], Tensor]:
    return functools.partial(torch.empty, shape, dtype=dtype, device=device)


def mhc_runner(residual: Tensor, partials: int, project: Run, finish: Run, has_gates: bool) -> Run:
    """`mhc_post_pre` from its two launches, with `partials` floats a token between them.

    It takes None for x, post and comb to leave out `mhc_post`. Without gates it is the head.
    """
    (tokens, n, hidden), device = residual.shape, residual.device
    new_streams = allocator(device, residual.dtype, tokens, n, hidden)
    new_input = allocator(device, residual.dtype, tokens, hidden)
    new_post, new_comb = (allocator(device, torch.float32, tokens, n), allocator(device, torch.float32, tokens, n, n))
    new_partials = allocator(device, torch.float32, tokens * partials)

    def run(
        x: Tensor | None,
        residual: Tensor,
        post: Any,
        comb: Any,
        weight: Tensor,
        scale: Tensor,
        base: Tensor,
        norm_weight: Tensor | None = None,
    ) -> tuple[Any, ...]:
        partials, streams = new_partials(), residual if x is None else new_streams()
        project(x, residual, post, comb, weight, None if x is None else streams, partials)
        layer_input, post, comb = (new_input(), new_post(), new_comb()) if has_gates else (new_input(), None, None)
        finish(partials, streams, scale, base, norm_weight, layer_input, post, comb)
        return streams, layer_input, post, comb

    return run


def mhc_plans(plan: Callable[..., Run]) -> tuple[Callable[..., Run], ...]:
    """The plan of `mhc_post_pre`, and that of `mhc_pre` and `hc_head`, from one that returns an `mhc_runner`."""

    def post_pre(target: Target, x: Tensor, residual: Tensor, *rest: Tensor, **options: Any) -> Run:
        return plan(target, residual, rest[2], has_post=True, **options)

    def pre(target: Target, residual: Tensor, weight: Tensor, *_: Tensor, **options: Any) -> Run:
        run = plan(target, residual, weight, has_post=False, **options)
        results = slice(1, None) if "sinkhorn_iters" in options else 1
        return lambda residual, *weights: run(None, residual, None, None, *weights)[results]

    return post_pre, pre


def block_gemm_plans(plan: Callable[..., Run]) -> tuple[Callable[..., Run], ...]:
    """The plans of `gemm_fp8_block` and `grouped_gemm`, from one of the latter that also takes None for offsets."""

    def dense(target: Target, a: Tensor, a_scale: Tensor, b: Tensor, *_: Tensor, out_dtype: Any, **__: Any) -> Run:
        run = plan(target, a, b[None], None, out_dtype)
        return lambda a, a_scale, b, b_scale: run(a, b, None, a_scale, b_scale)

    def grouped(target: Target, a: Tensor, b: Tensor, offsets: Tensor, *, out_dtype: Any, **_: Any) -> Run:
        return plan(target, a, b, offsets, result_dtype(a, out_dtype))

    return dense, grouped
