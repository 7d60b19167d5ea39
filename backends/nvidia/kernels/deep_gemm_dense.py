"""`gemm_fp8_block` on DeepGEMM, with the activations' scales turned by a launch that costs less than its own."""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends._planning import Run, Target, allocator, cdiv
from backends.nvidia.kernels.dependent_launch import HOOKS
from backends.portable.kernels.common import begin
from backends.portable.kernels.launch import Launch

_ROWS, _BLOCKS = tl.constexpr(32), tl.constexpr(16)


@triton.jit(do_not_specialize=["M", "height"])
def transpose(scales, turned, M, height, DEPTH: tl.constexpr, PROLOGUE: tl.constexpr):
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(DEPTH, _BLOCKS)
    rows = tile // across * _ROWS + tl.arange(0, _ROWS)[:, None]
    blocks = tile % across * _BLOCKS + tl.arange(0, _BLOCKS)[None, :]
    mask = (rows < M) & (blocks < DEPTH)
    begin(PROLOGUE)
    tl.store(turned + blocks * height + rows, tl.load(scales + rows * DEPTH + blocks, mask), mask)


def plan(lib: SimpleNamespace, a_scale: Tensor, columns: int) -> Run:
    (rows, depth), device = a_scale.shape, a_scale.device
    height, programs = cdiv(rows, 4) * 4, cdiv(rows, _ROWS.value) * cdiv(depth, _BLOCKS.value)
    launch = Launch(transpose, Target(lib.platform, hooks=HOOKS), programs, M=rows, height=height, DEPTH=depth)
    new_turned, new_out = (
        allocator(device, torch.float32, depth, height),
        allocator(device, torch.bfloat16, rows, columns),
    )

    def run(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
        turned, out = new_turned(), new_out()
        launch(a_scale, turned)
        lib.gemm((a, turned.T[:rows]), (b, b_scale), out)
        return out

    return run
