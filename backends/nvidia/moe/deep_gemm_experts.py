"""`fused_moe` on DeepGEMM's grouped GEMM, with the tokens gathered so that each expert starts a tile."""

import functools
from typing import Any

import torch
from torch import Tensor

from backends.common.launch import Run, Target, allocator
from backends.nvidia.moe import stages
from backends.nvidia.moe.deep_gemm_padding import TILE, check_alignment
from backends.nvidia.runtime.deep_gemm import scales_for_gemm, start_runtime
from backends.portable.moe.combine import combining
from backends.portable.moe.sort import Sort
from ops.moe.weights import MX_BLOCK, MXFP4, depth_of


def _mxfp4_operand(weight: Tensor, scale: Any) -> tuple[Tensor, Tensor]:
    experts, rows, blocks = scale.shape
    return weight.view(torch.int8), scale.data.view(torch.int32).view(experts, blocks // 4, rows).mT


def _fp8_operand(weight: Tensor, scale: Any) -> tuple[Tensor, Tensor]:
    return weight, scales_for_gemm(scale)


def launcher(target: Target, x: Tensor, w13: Tensor, w2: Tensor, _: Tensor, ids: Tensor, **options: Any) -> Run:
    pairs, experts, lib, device = ids.numel(), len(w13), target.lib, x.device
    gemm, operand = lib.gemm, _mxfp4_operand if w13.dtype in MXFP4 else _fp8_operand
    if w13.dtype in MXFP4:
        gemm = functools.partial(gemm, recipe_a=(1, stages.GROUP.value), recipe_b=(1, MX_BLOCK))
    sort, combine = Sort(target, ids, experts, offsets=True), combining(target, ids, experts, x.shape[1])
    pad, tiles = stages.padding(target, ids, experts, TILE.value)
    height, power_of_two = tiles * TILE.value, target.platform.arch != "sm90"
    gemm_input = functools.partial(
        stages.gemm_input, target, x, key_count=pairs, scale_order="columns", power_of_two=power_of_two
    )
    gather = gemm_input((height, x.shape[1]), pairs_a_row=ids.shape[1])
    activate = gemm_input((height, depth_of(w2)), swiglu=True, limit=options["limit"])
    new_rows, new_places = (allocator(device, torch.int32, size) for size in (height, pairs))
    new_gate_up, new_results = (allocator(device, torch.bfloat16, height, like.shape[1]) for like in (w13, w2))
    start_runtime(lib, device)

    def run(*tensors: Any) -> None:
        x, w13, w2, weights, ids, w13_scale, w2_scale, addend, out = tensors
        check_alignment(lib)
        order, _, offsets, _ = sort(ids)
        padded, row_experts, places, gate_up, results = (
            new_rows(),
            new_rows(),
            new_places(),
            new_gate_up(),
            new_results(),
        )
        pad(order, offsets, padded, row_experts, places, None, None)
        gemm(gather(x, padded), operand(w13, w13_scale), gate_up, row_experts)
        gemm(activate(gate_up, padded), operand(w2, w2_scale), results, row_experts)
        combine(results, places, weights, ids, addend, out)

    return run
