"""The launch for quantise_input.cu, and what every kernel with activations.cuh is told."""

import torch
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv
from backends.common.linear import Linear
from backends.nvidia.gemm import cluster_gemm
from backends.nvidia.runtime import nvrtc
from ops.gemm import E8M0

_THREADS, _GROUPS_OF_A_BLOCK = 256, 64
SCALAR_TYPES = "qfii"


def macros(problem: Linear) -> dict[str, int]:
    gain, positions = problem.table if problem.is_normed else None, problem.positions
    return {
        "K": problem.weight.shape[2],
        "GROUPS": len(problem.weight),
        "IS_E8M0": problem.scale.dtype == E8M0,
        "IS_FP16": problem.x.dtype == torch.float16,
        "GAIN_BITS": 0 if gain is None else 8 * gain.itemsize,
        "IS_GAIN_FP16": gain is not None and gain.dtype == torch.float16,
        "IS_GATED": problem.is_gated,
        "ROTARY": problem.rotary,
        "HEAD_DIM": problem.head_dim,
        "POSITION_BITS": 0 if positions is None else 8 * positions.itemsize,
    }


def scalars(problem: Linear) -> tuple[float, ...]:
    return problem.x.stride(0), problem.number, problem.last_position, len(problem.x)


def then_multiply(target: Target, problem: Linear, parts: int) -> Run:
    """Two launches. If the target is invariant, a sum has so many `parts`."""
    x, scale, weight = problem.x, problem.scale, problem.weight.flatten(0, 1)
    like = problem.new_values(weight.dtype, "meta")
    rows, steps = len(like), like.shape[1] // 128
    block_rows, is_e8m0 = max(_GROUPS_OF_A_BLOCK // steps, 1), scale.dtype == E8M0
    module = nvrtc.load(target, __file__, x.device, **macros(problem), ROWS=block_rows)
    grid = cdiv(rows, block_rows), _THREADS
    launch = nvrtc.Launch(
        module, "hal_linear_fp8_quantise_sm90", *grid, SCALAR_TYPES + "i", *scalars(problem), scale.numel()
    )
    new_values = allocator(x.device, like.dtype, *like.shape)
    new_scales = allocator(x.device, torch.float32, rows, steps)
    new_wide_scale = allocator(x.device, torch.float32, *scale.shape)
    multiply = cluster_gemm.fp8_launcher(
        target, new_values(), new_scales(), weight, new_wide_scale(), out_dtype=x.dtype, parts=parts
    )

    def run(
        x: Tensor, table: Tensor | None, positions: Tensor | None, weight: Tensor, scale: Tensor, out: Tensor
    ) -> None:
        values, scales, wide_scale = new_values(), new_scales(), new_wide_scale() if is_e8m0 else scale
        launch(x, table, positions, scale, values, scales, wide_scale)
        multiply(values, scales, weight, wide_scale, out)

    return run
