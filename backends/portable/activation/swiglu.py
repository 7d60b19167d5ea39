"""`swiglu`, in one pass."""

import math

import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2
from backends.portable.runtime.device import LOG2_E, begin, rounded
from backends.portable.runtime.launch import Launch
from backends.portable.runtime.rows import Rows, row_starts, unit_of, unspecialised
from ops.activation import halves

_BLOCK = 1024


@triton.jit
def gated(gate, other, limit):
    """In fp32. `limit` may be None."""
    gate, other = gate.to(tl.float32), other.to(tl.float32)
    if limit is not None:
        gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
        other = tl.minimum(other, limit, propagate_nan=tl.PropagateNan.ALL)
        other = tl.maximum(other, -limit, propagate_nan=tl.PropagateNan.ALL)
    # tl.exp and a division both rescale for subnormals, at a cost that keeps a quantiser from the memory's speed.
    root_of_sigmoid = tl.rsqrt(1 + tl.exp2(gate * -LOG2_E))
    return gate * root_of_sigmoid * root_of_sigmoid * other


@triton.jit(do_not_specialize=unspecialised("x", "up"))
def hal_swiglu(
    x,
    up,  # None if it follows the gate in x.
    out,
    M,
    x_stride,
    x_run,
    x_jump,
    up_stride,
    up_run,
    up_jump,
    limit,
    D: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    rows = tl.program_id(0) // tl.cdiv(D, BLOCK_D) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) % tl.cdiv(D, BLOCK_D) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    mask = (rows < M) & (columns < D)
    gates = x + row_starts(rows, x_stride, x_run, x_jump, UNIT) + columns
    others = gates + D if up is None else up + row_starts(rows, up_stride, up_run, up_jump, UNIT) + columns
    begin(PROLOGUE)
    product = gated(tl.load(gates, mask), tl.load(others, mask), limit)
    tl.store(out + rows.to(tl.int64) * D + columns, rounded(product, out.dtype.element_ty), mask)


def launcher(target: Target, x: Tensor, up: Tensor | None, *, limit: float | None) -> Run:
    gate = halves(x, up)[0]
    count, width, unit = math.prod(gate.shape[:-1]), gate.shape[-1], unit_of(gate)
    x_rows, up_rows = Rows.of(x, unit), Rows(0) if up is None else Rows.of(up, unit)
    block_d = min(ceil_pow2(width), _BLOCK)
    block_m = _BLOCK // block_d
    launch = Launch(
        hal_swiglu,
        target,
        cdiv(count, block_m) * cdiv(width, block_d),
        M=count,
        **x_rows.arguments("x"),
        **up_rows.arguments("up"),
        limit=None if limit is None else float(limit),
        D=width,
        UNIT=unit,
        BLOCK_M=block_m,
        BLOCK_D=block_d,
    )
    if not x_rows.needs_copy and not up_rows.needs_copy:
        return launch
    return lambda x, up, out: launch(x_rows.readable(x), up_rows.readable(up), out)
