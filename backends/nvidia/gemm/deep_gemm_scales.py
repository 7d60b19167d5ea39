"""`gemm_fp8_block` on DeepGEMM, after one launch that transposes the activations' scales and widens e8m0 ones."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv
from backends.nvidia.runtime.deep_gemm import start_runtime
from backends.portable.gemm.linear_input import widen_scales
from backends.portable.runtime.device import begin
from backends.portable.runtime.fp8 import block_scale
from backends.portable.runtime.launch import Launch

_ROWS, _BLOCKS = tl.constexpr(32), tl.constexpr(16)


@triton.jit(do_not_specialize=["M", "height"])
def hal_gemm_fp8_block_transpose_scales(
    scales,
    transposed,
    b_scale,
    wide_b_scale,
    M,
    height,
    K_BLOCKS: tl.constexpr,
    B_BLOCKS: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(K_BLOCKS, _BLOCKS)
    rows = tile // across * _ROWS + tl.arange(0, _ROWS)[:, None]
    blocks = tile % across * _BLOCKS + tl.arange(0, _BLOCKS)[None, :]
    mask = (rows < M) & (blocks < K_BLOCKS)
    begin(PROLOGUE)
    tl.store(transposed + blocks * height + rows, block_scale(tl.load(scales + rows * K_BLOCKS + blocks, mask)), mask)
    if wide_b_scale is not None:
        widen_scales(b_scale, wide_b_scale, B_BLOCKS)


def launcher(target: Target, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, **_: Any) -> Run:
    (rows, k_blocks), gemm = a_scale.shape, target.lib.gemm
    height, programs = cdiv(rows, 4) * 4, cdiv(rows, _ROWS.value) * cdiv(k_blocks, _BLOCKS.value)
    widens = b_scale.dtype != torch.float32
    sizes = {"M": rows, "height": height, "K_BLOCKS": k_blocks, "B_BLOCKS": b_scale.numel() * widens}
    launch = Launch(hal_gemm_fp8_block_transpose_scales, target, programs, **sizes)
    new_b_scale = allocator(a.device, torch.float32, *b_scale.shape)
    new_transposed = allocator(a.device, torch.float32, k_blocks, height)
    start_runtime(target.lib, a.device)

    def run(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out: Tensor) -> None:
        transposed, wide = new_transposed(), new_b_scale() if widens else None
        launch(a_scale, transposed, b_scale, wide)
        gemm((a, transposed.T[:rows]), (b, b_scale if wide is None else wide), out)

    return run
