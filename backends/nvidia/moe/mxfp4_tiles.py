"""`fused_moe` on MXFP4: on mxfp4_token.cu for a few tokens, else sorted and on mxfp4_tiles.cu, with the same bits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, ceil_pow2, clamp
from backends.nvidia.moe.mxfp4_rows import Rows
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.tma import tensor_maps

_SHARED_BYTES = 227 * 1024
_THREADS, _HALF_ROWS = 640, 128
_THIN_PAIRS_AN_EXPERT = 8


class Tiling(NamedTuple):
    tokens: int
    chunks: int
    stages: int = 12
    mma: int = 0
    evicts: int = 1
    ablate: int = 0
    alu: int = 0
    early: int = 1
    ahead: int = 2
    narrow: int = 0
    mul_hi: int = 0


def _gemm(
    target: Target, tiling: Tiling, like: Tensor, groups: int, is_down: bool, is_fp8: bool, limit: float
) -> Callable[..., None]:
    columns, K = like.shape[1] // (1 if is_down else 2), 2 * like.shape[2]
    chunks = 1 if K % 256 else tiling.chunks
    scale_steps = 1 if K % 512 or tiling.narrow else 4 // chunks

    def shared_bytes(stages: int) -> int:
        operands = stages * chunks * ((128 if is_fp8 else 256) * tiling.tokens + 2 * _HALF_ROWS * 64)
        scales = (stages + 2 * scale_steps - 2) // scale_steps * (2 * _HALF_ROWS + 8) * scale_steps * chunks * 4
        input_scales = (stages * chunks * 128 // K + 1) * tiling.tokens * 4
        return (cdiv(operands + scales + input_scales, 1024) + 1) * 1024

    stages = max(count for count in range(1, tiling.stages + 1) if shared_bytes(count) <= _SHARED_BYTES)
    shared = shared_bytes(stages)
    module = nvrtc.load(
        target,
        __file__,
        like.device,
        IS_DOWN=is_down,
        N=columns,
        K=K,
        TOKENS=tiling.tokens,
        CHUNKS=chunks,
        STAGES=stages,
        SHARED_BYTES=shared,
        IS_SCALED=is_fp8,
        AHEAD=tiling.ahead,
        EARLY=tiling.early,
        NARROW=tiling.narrow,
        MUL_HI=tiling.mul_hi,
        MMA_COLUMNS=tiling.mma,
        ABLATE=tiling.ablate,
        ALU_SHIFTS=tiling.alu,
        EVICTS=tiling.evicts,
    )
    name = "hal_fused_moe_down_sm90" if is_down else "hal_fused_moe_up_sm90"
    blocks = clamp(groups * cdiv(like.shape[1], 2 * _HALF_ROWS), 1, target.platform.num_sms)
    launch = nvrtc.Launch(module, name, blocks, _THREADS, "f", limit, shared=shared)
    map_of = tensor_maps(like, _HALF_ROWS, module, plain_bytes=64 * chunks)
    return lambda weights, *tensors: launch(*tensors, maps=(map_of(weights.data_ptr()),))


def plan(target: Target, x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, limit: float, is_fp8: bool) -> Run:
    pairs, experts, (M, H), width = ids.numel(), len(w13), x.shape, w13.shape[1] // 2
    is_thin = ceil_pow2(M) * ids.shape[1] <= _THIN_PAIRS_AN_EXPERT * experts
    tiling = target.tiling(Tiling(32, 2, mma=16) if is_thin else Tiling(128, 2 if is_fp8 else 1))
    groups, rows = pairs // tiling.tokens + min(experts, pairs), Rows(target, x, ids, is_fp8)
    sort, add = rows.sort(experts, tiling.tokens), rows.sum()
    quantise = rows.quantise(width) if is_fp8 else None
    up, down = (_gemm(target, tiling, like, groups, like is w2, is_fp8, limit) for like in (w13, w2))
    new_schedule, new_indices = (allocator(x.device, torch.int32, size) for size in (4 + 4 * groups, pairs))
    new_hidden, new_results = (allocator(x.device, x.dtype, pairs, size) for size in (width, H))
    # In fp8 these serve both GEMMs in turn.
    new_inputs = allocator(x.device, torch.uint8, max(M * H, pairs * width) if is_fp8 else 2 * M * H)
    new_scales = allocator(x.device, torch.float32, pairs)

    def run(*tensors: Tensor) -> None:
        x, w13, w2, weights, ids, w13_scale, w2_scale, addend, out = tensors
        schedule, tokens, places = new_schedule(), new_indices(), new_indices()
        inputs, scales, hidden, results = new_inputs(), new_scales() if is_fp8 else None, new_hidden(), new_results()
        sort(x, ids, inputs, scales, schedule, tokens, places)
        up(w13, inputs, scales, tokens, w13_scale, schedule, hidden)
        if quantise:
            quantise(hidden, schedule, inputs, scales)
        down(w2, inputs if is_fp8 else hidden, scales, None, w2_scale, schedule, results)
        add(results, places, weights, addend, out)

    return run
