"""Device functions that several kernels use, with what Triton's interpreter needs done differently."""

import math
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def begin(PROLOGUE: tl.constexpr):
    """Every kernel calls this before it reads or writes memory."""
    if PROLOGUE is not None:
        PROLOGUE()


@triton.jit
def rounded(value, dtype: tl.constexpr):
    """fp32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own cast truncates.
        bits = value.to(tl.uint32, bitcast=True)
        nearest = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def dot(a, b, accumulator, PRECISION: tl.constexpr = None):
    if INTERPRETED:  # It multiplies the bit patterns of bf16, and in fp32 a row's sum depends on its place.
        wide_a, wide_b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        return accumulator + tl.dot(wide_a, wide_b, out_dtype=tl.float64).to(tl.float32)
    else:
        return tl.dot(a, b, accumulator, input_precision=PRECISION)


@triton.jit
def _first(a, b):
    return a


@triton.jit
def pinned(tile):
    """The same tile, computed once. Triton would compute a dot's operand again in every warp that needs it."""
    return tile if INTERPRETED else tl.reduce(tile[:, :, None], 2, _first)


@triton.jit
def ordered(value):
    """An int32 that sorts as the fp32 does, with -0.0 equal to 0.0."""
    bits = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _interpreted_bound(value: Any) -> int:
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else value


@triton.jit
def _compiled_bound(value):
    return value


# Wraps a loop bound known only at run time: Triton 3.6's interpreter cannot convert one under NumPy 2.4.
bound = _interpreted_bound if INTERPRETED else _compiled_bound
