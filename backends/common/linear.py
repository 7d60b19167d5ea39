"""`linear_fp8` and `output_projection` as one problem, so that a kernel serves both."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backends.common.checks import has_aligned_rows
from backends.common.launch import Run, Target
from hal.base.layout import contiguous_copy


class Linear(NamedTuple):
    """Each group multiplies its own stretch of a row. A `Run` for it takes the first five fields, then the result."""

    x: Tensor
    """[M, groups * K], or with `is_gated` [M, 2 * K]."""
    table: Tensor | None
    """The norm's weight; or with `positions`, cos_sin."""
    positions: Tensor | None
    weight: Tensor
    """[groups, N, K]."""
    scale: Tensor
    fp8_activations: bool
    constant_weight: bool
    is_gated: bool = False
    number: float = 0.0
    """The norm's eps, or SwiGLU's limit."""
    head_dim: int = 1

    @property
    def is_normed(self) -> bool:
        return self.table is not None and self.positions is None

    @property
    def has_prologue(self) -> bool:
        return self.is_gated or self.table is not None

    @property
    def rotary(self) -> int:
        """The channels that turn, at the end of each head."""
        return 0 if self.table is None or self.is_normed else self.table.shape[1]

    @property
    def last_position(self) -> int:
        return len(self.table) - 1 if self.table is not None and self.rotary else 0

    def new_values(self, dtype: torch.dtype, device: torch.device | str | None = None) -> Tensor:
        """For the rows as the product reads them."""
        groups, _, K = self.weight.shape
        return torch.empty(len(self.x), groups * K, dtype=dtype, device=device or self.x.device)


def of_linear(x: Tensor, weight: Tensor, scale: Tensor, *, norm_weight: Tensor | None, **options: Any) -> Linear:
    number = (options["limit"] or math.inf) if options["swiglu"] else options["eps"]
    permissions = options["fp8_activations"], options["constant_weight"]
    return Linear(x, norm_weight, None, weight[None], scale, *permissions, options["swiglu"], number)


def of_projection(
    o: Tensor, positions: Tensor, cos_sin: Tensor, weight: Tensor, scale: Tensor, **permissions: bool
) -> Linear:
    rows = o.flatten(1) if o.is_contiguous() else o.new_empty(len(o), math.prod(o.shape[1:]), device="meta")
    return Linear(rows, cos_sin, positions, weight, scale, **permissions, head_dim=o.shape[2])


PROBLEMS: dict[str, Callable[..., Linear]] = {"linear_fp8": of_linear, "output_projection": of_projection}
STRIDED = {"linear_fp8": {"x", "weight"}, "output_projection": {"weight"}}


def on_problem(op: str, function: Callable[[Any, Linear], Any]) -> Callable[..., Any]:
    """An `accepts` or a `priority` for the op, from a function of the platform and the problem."""
    return lambda platform, *args, **kwargs: function(platform, PROBLEMS[op](*args, **kwargs))


def launchers(plan: Callable[[Target, Linear], Run]) -> tuple[Callable[..., Run], Callable[..., Run]]:
    """Those of the two ops. `plan` gets rows that are 16-byte aligned, or else contiguous."""

    def linear_fp8(target: Target, x: Tensor, *weights: Tensor, **options: Any) -> Run:
        is_readable = has_aligned_rows(x, 1) or (x.stride() == (x.shape[1], 1) and x.data_ptr() % 16 == 0)
        readable = (lambda x: x) if is_readable else contiguous_copy
        run = plan(target, of_linear(readable(x), *weights, **options))
        return lambda x, weight, scale, norm_weight, out: run(readable(x), norm_weight, None, weight, scale, out)

    def output_projection(target: Target, *tensors: Tensor, **options: Any) -> Run:
        run = plan(target, of_projection(*tensors, **options))
        return lambda o, positions, cos_sin, weight, scale, out: run(o, cos_sin, positions, weight, scale, out)

    return linear_fp8, output_projection
