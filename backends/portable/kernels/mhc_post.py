"""`mhc_post`: each stream is read once and written once."""

import triton
import triton.language as tl
from torch import Tensor

from backends._planning import Run, Target, allocator, cdiv, ceil_pow2
from backends.portable.kernels.common import begin, rounded
from backends.portable.kernels.launch import Launch
from backends.portable.kernels.streams import load_each, mixed


@triton.jit
def mhc_post(
    x, residual, post, comb, out, N: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr, PROLOGUE: tl.constexpr
):
    token = (tl.program_id(0) // tl.cdiv(H, BLOCK)).to(tl.int64)
    h = tl.program_id(0) % tl.cdiv(H, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    begin(PROLOGUE)
    layer_output = tl.load(x + token * H + h, h < H).to(tl.float32)
    streams = load_each(residual + token * N * H + h, h < H, N, H)
    posts, combs = load_each(post + token * N, True, N, 1), load_each(comb + token * N * N, True, N * N, 1)
    for j in tl.static_range(N):
        stream = mixed(layer_output, streams, posts, combs, j, N)
        tl.store(out + (token * N + j) * H + h, rounded(stream, out.dtype.element_ty), h < H)


def plan(target: Target, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Run:
    tokens, n, hidden = residual.shape
    block = min(1024, ceil_pow2(hidden))
    launch = Launch(mhc_post, target, tokens * cdiv(hidden, block), N=n, H=hidden, BLOCK=block)
    new_out = allocator(residual.device, residual.dtype, *residual.shape)

    def run(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        out = new_out()
        launch(x, residual, post, comb, out)
        return out

    return run
