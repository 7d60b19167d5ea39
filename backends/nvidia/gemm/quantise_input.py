"""The launch for quantise_input.cu, and what every kernel with activations.cuh is told."""

from collections.abc import Callable

import torch
from torch import Tensor

from backends.common.launch import Target, allocator, cdiv, ceil_pow2
from backends.common.linear import Linear
from backends.nvidia.runtime import nvrtc

_THREADS, _TEAMS = 256, 32
SCALAR_TYPES = "qfii"


def macros(problem: Linear) -> dict[str, int]:
    gain, positions = problem.table if problem.is_normed else None, problem.positions
    return {
        "K": problem.weight.shape[2],
        "GROUPS": len(problem.weight),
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


def quantiser(
    target: Target, problem: Linear, *, widens: bool, releases_at_once: bool
) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """From x, the table, positions and the weight's scales to the values, their scales and the weight's scales."""
    x, scale, (groups, _, K) = problem.x, problem.scale, problem.weight.shape
    rows, steps = len(x), groups * K // 128
    items = _TEAMS if ceil_pow2(rows) * steps <= 2 * _TEAMS * target.platform.num_sms else 2 * _TEAMS
    items = max(items // steps, 1) * steps if problem.is_normed else items
    options = {"ITEMS": items, "WIDENS": widens, "RELEASES_AT_ONCE": releases_at_once}
    module = nvrtc.load(target, __file__, x.device, **macros(problem), **options)
    grid = cdiv(rows * steps, items), _THREADS
    launch = nvrtc.Launch(
        module, "hal_linear_fp8_quantise_sm90", *grid, SCALAR_TYPES + "i", *scalars(problem), scale.numel()
    )
    new_values = allocator(x.device, problem.weight.dtype, rows, groups * K)
    new_scales = allocator(x.device, torch.float32, rows, steps)
    new_wide_scale = allocator(x.device, torch.float32, *scale.shape)

    def run(x: Tensor, table: Tensor | None, positions: Tensor | None, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        results = new_values(), new_scales(), new_wide_scale() if widens else scale
        launch(x, table, positions, scale, *results)
        return results

    return run
