"""Finds the rows of a tensor [..., width] where they lie."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run
from hal.base.layout import contiguous_copy


def unit_of(tensor: Tensor) -> int:
    """Elements that a row's start is a multiple of. It depends on no stride, so neither does a sum's order."""
    return math.gcd(tensor.shape[-1], 16 // tensor.element_size())


class Rows(NamedTuple):
    """Row r starts at unit `r * stride + r // run * jump`."""

    stride: int
    run: int | None = None
    jump: int = 0
    needs_copy: bool = False

    @classmethod
    def of(cls, tensor: Tensor, unit: int) -> "Rows":
        dims: list[tuple[int, int]] = []
        for size, stride in zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True):
            if dims and dims[-1][1] == size * stride:
                dims[-1] = dims[-1][0] * size, stride
            elif size > 1:
                dims.append((size, stride))
        is_aligned = tensor.data_ptr() % 16 == 0 and all(stride % unit == 0 for _, stride in dims)
        if len(dims) > 2 or not is_aligned or (tensor.stride(-1) != 1 and tensor.shape[-1] > 1):
            return cls(tensor.shape[-1] // unit, needs_copy=True)
        run, stride = dims[-1] if dims else (1, 0)
        return cls(stride // unit, run, (dims[0][1] - run * stride) // unit) if dims[1:] else cls(stride // unit)

    def arguments(self, name: str) -> dict[str, int | None]:
        return {f"{name}_stride": self.stride, f"{name}_run": self.run, f"{name}_jump": self.jump}

    def readable(self, tensor: Any) -> Any:
        return contiguous_copy(tensor) if self.needs_copy else tensor


def reading(launch: Run, *rows: Rows) -> Run:
    """The launch, with copies of those of its first tensors that it cannot read where they lie."""
    if not any(each.needs_copy for each in rows):
        return launch
    return lambda *tensors: launch(*map(Rows.readable, rows, tensors), *tensors[len(rows) :])


def unspecialised(*names: str) -> list[str]:
    return ["M", *(argument for name in names for argument in Rows(0).arguments(name))]


@triton.jit
def row_starts(rows, stride, run, jump, UNIT: tl.constexpr):
    starts = rows.to(tl.int64) * stride
    if run is not None:
        starts += (rows // run).to(tl.int64) * jump
    return starts * UNIT
