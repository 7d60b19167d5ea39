"""`hc_combine`: sums in fp32 registers and writes once."""

import triton
import triton.language as tl
from torch import Tensor

from backends._planning import Run, Target, allocator, cdiv, ceil_pow2
from backends.portable.kernels.common import begin, rounded
from backends.portable.kernels.launch import Launch
from backends.portable.kernels.streams import load_each, weighted_sum


@triton.jit
def hc_combine(residual, pre, out, N: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr, PROLOGUE: tl.constexpr):
    token = (tl.program_id(0) // tl.cdiv(H, BLOCK)).to(tl.int64)
    h = tl.program_id(0) % tl.cdiv(H, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    begin(PROLOGUE)
    streams = load_each(residual + token * N * H + h, h < H, N, H)
    total = weighted_sum(streams, load_each(pre + token * N, True, N, 1), N)
    tl.store(out + token * H + h, rounded(total, out.dtype.element_ty), h < H)


def plan(target: Target, residual: Tensor, pre: Tensor) -> Run:
    tokens, n, hidden = residual.shape
    block = min(1024, ceil_pow2(hidden))
    launch = Launch(hc_combine, target, tokens * cdiv(hidden, block), N=n, H=hidden, BLOCK=block)
    new_out = allocator(residual.device, residual.dtype, tokens, hidden)
    is_fp8 = pre.element_size() == 1  # Which fp8 types Triton knows depends on the vendor.

    def run(residual: Tensor, pre: Tensor) -> Tensor:
        out = new_out()
        launch(residual, pre.float() if is_fp8 else pre, out)
        return out

    return run
