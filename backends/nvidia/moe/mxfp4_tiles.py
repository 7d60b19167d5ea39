"""Launches for mxfp4_tiles.cu, and those of mxfp4_rows.cu around them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, ceil_pow2, clamp
from backends.nvidia.moe.mxfp4_rows import Rows
from backends.nvidia.moe.mxfp4_weights import Weights
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.nvrtc import WHOLE_SM

_THREADS, _HALF_ROWS = 640, 128


class Tiling(NamedTuple):
    tokens: int
    chunks: int
    """Of 128 values of K, in a stage."""
    stages: int = 4


def _tiling(pairs_an_expert: float, is_fp8: bool) -> Tiling:
    """Two chunks are the faster wherever three stages of them fit."""
    if pairs_an_expert <= 8:
        return Tiling(32, 2)
    if is_fp8:
        return Tiling(128, 2)
    return Tiling(64, 2) if pairs_an_expert <= 32 else Tiling(128, 1)


def _gemm(
    target: Target, tiling: Tiling, weights: Weights, groups: int, is_fp8: bool, limit: float
) -> Callable[..., None]:
    K = weights.K
    chunks = 1 if K % 256 else tiling.chunks
    scale_steps = 1 if K % 512 else 4 // chunks

    def shared_bytes(stages: int) -> int:
        operands = stages * chunks * ((128 if is_fp8 else 256) * tiling.tokens + 2 * _HALF_ROWS * 64)
        scales = (stages + 2 * scale_steps - 2) // scale_steps * (2 * _HALF_ROWS + 32) * scale_steps * chunks * 4
        input_scales = (stages * chunks * 128 // K + 1) * tiling.tokens * 4
        return (cdiv(operands + scales + input_scales, 1024) + 1) * 1024

    stages = max(count for count in range(1, tiling.stages + 1) if shared_bytes(count) <= WHOLE_SM)
    shared = shared_bytes(stages)
    module = nvrtc.load(
        target,
        __file__,
        weights.device,
        **weights.defines,
        TOKENS=tiling.tokens,
        CHUNKS=chunks,
        STAGES=stages,
        SHARED_BYTES=shared,
        IS_SCALED=is_fp8,
    )
    name = "hal_fused_moe_down_sm90" if weights.is_down else "hal_fused_moe_up_sm90"
    blocks = clamp(groups * cdiv(weights.rows, 2 * _HALF_ROWS), 1, target.platform.num_sms)
    launch = nvrtc.Launch(module, name, blocks, _THREADS, "fi", limit, weights.is_tiled, shared=shared)
    return weights.passed_to(launch, module, _HALF_ROWS, plain_bytes=64 if chunks == 1 else 0)


def plan(target: Target, x: Tensor, gemms: tuple[Weights, Weights], ids: Tensor, limit: float, is_fp8: bool) -> Run:
    pairs, experts, (M, H), width = ids.numel(), gemms[0].experts, x.shape, gemms[1].K
    tiling = target.tiling(_tiling(ceil_pow2(M) * ids.shape[1] / experts, is_fp8))
    groups, rows = pairs // tiling.tokens + min(experts, pairs), Rows(target, x, ids, is_fp8)
    sort, add = rows.sort(experts, tiling.tokens), rows.sum()
    quantise = rows.quantise(groups, width) if is_fp8 else None
    up, down = (_gemm(target, tiling, weights, groups, is_fp8, limit) for weights in gemms)
    new_schedule, new_indices = (allocator(x.device, torch.int32, size) for size in (4 + 4 * groups, pairs))
    new_hidden, new_results = (allocator(x.device, x.dtype, pairs, size) for size in (width, H))
    new_inputs = allocator(x.device, torch.float8_e4m3fn if is_fp8 else x.dtype, M, H)
    new_rounded = allocator(x.device, torch.float8_e4m3fn, pairs, width)
    new_scales, new_rounded_scales = (allocator(x.device, torch.float32, size) for size in (M, pairs))

    def run(*tensors: Tensor) -> None:
        x, w13, w2, weights, ids, w13_scale, w2_scale, addend, out = tensors
        # The launches overlap, so none may write to memory that an earlier one has had.
        schedule, tokens, places = new_schedule(), new_indices(), new_indices()
        inputs, scales, hidden, results = new_inputs(), new_scales() if is_fp8 else None, new_hidden(), new_results()
        down_inputs = (new_rounded(), new_rounded_scales()) if is_fp8 else (hidden, None)
        sort(x, ids, inputs, scales, schedule, tokens, places)
        up(w13, inputs, scales, tokens, w13_scale, schedule, hidden)
        if quantise:
            quantise(hidden, schedule, *down_inputs)
        down(w2, *down_inputs, None, w2_scale, schedule, results)
        add(results, places, weights, addend, out)

    return run
