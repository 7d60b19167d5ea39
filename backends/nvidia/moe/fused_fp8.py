"""`fused_moe` with fp8 weights and activations, on the CUDA kernel of `grouped_gemm`, whose rows must be sorted."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv
from backends.nvidia.moe import grouped_gemm
from backends.portable.moe.combine import combining
from backends.portable.moe.sort import Sort
from backends.portable.quant.fused import swiglu_launcher
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin
from backends.portable.runtime.launch import Launch
from ops.gemm import BLOCK

_GROUP, _GROUPS_A_PROGRAM = tl.constexpr(BLOCK), tl.constexpr(16)
_COUNTER_STRIDE = tl.constexpr(4)  # Keeps the second aligned.


@triton.jit(do_not_specialize=["E"])
def hal_fused_moe_scatter_fp8(
    x,
    ids,
    places,
    values,
    scales,
    counters,
    E,
    H: tl.constexpr,
    K: tl.constexpr,
    ENCODING: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    """Quantises a row once, and stores it at the place of each of its pairs. It also clears the GEMMs' counters."""
    PROGRAMS_A_ROW: tl.constexpr = (H // _GROUP + _GROUPS_A_PROGRAM - 1) // _GROUPS_A_PROGRAM
    row = (tl.program_id(0) // PROGRAMS_A_ROW).to(tl.int64)
    groups = tl.program_id(0) % PROGRAMS_A_ROW * _GROUPS_A_PROGRAM + tl.arange(0, _GROUPS_A_PROGRAM)
    columns, is_group = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :], groups < H // _GROUP
    begin(PROLOGUE)
    if tl.program_id(0) == 0:
        tl.store(counters + tl.arange(0, 2 * _COUNTER_STRIDE), 0)
    wide = tl.load(x + row * H + columns, is_group[:, None], other=0.0).to(tl.float32)
    stored, scale = fp8.quantised(wide, ENCODING, False)
    for index in tl.static_range(K):
        expert, place = tl.load(ids + row * K + index), tl.load(places + row * K + index).to(tl.int64)
        is_kept = tl.where((expert >= 0) & (expert < E), is_group, False)
        tl.store(values + place * H + columns, stored, is_kept[:, None])
        tl.store(scales + place * (H // _GROUP) + groups, scale, is_kept)


def launcher(
    target: Target, x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, *, limit: Any, **_: Any
) -> Run:
    (rows, hidden), (experts, _hidden, width), pairs, device = x.shape, w2.shape, ids.numel(), x.device
    sort, combine = Sort(target, ids, experts, places=True, offsets=True), combining(target, ids, experts, hidden)
    sizes = {"E": experts, "H": hidden, "K": ids.shape[1], "ENCODING": fp8.encoding(w13.dtype, target.platform)}
    scatter = Launch(hal_fused_moe_scatter_fp8, target, rows * cdiv(hidden // BLOCK, _GROUPS_A_PROGRAM.value), **sizes)
    new_rows, new_inner = (allocator(device, w13.dtype, pairs, size) for size in (hidden, width))
    new_scales, new_inner_scales = (allocator(device, torch.float32, pairs, size // BLOCK) for size in (hidden, width))
    new_gate_up, new_results = (allocator(device, x.dtype, pairs, size) for size in (2 * width, hidden))
    new_counters, bounds = allocator(device, torch.int32, 2, _COUNTER_STRIDE.value), ids.new_empty(0, dtype=torch.int32)
    first_gemm = grouped_gemm.launcher(target, new_rows(), w13, bounds, out_dtype=x.dtype)
    second_gemm = grouped_gemm.launcher(target, new_inner(), w2, bounds, out_dtype=x.dtype)
    options = {"limit": limit, "group_size": BLOCK, "power_of_two": False, "fp8_dtype": w13.dtype}
    activate = swiglu_launcher(target, new_gate_up(), None, **options)

    def run(x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> None:
        w13_scale, w2_scale, addend, out = rest
        _, places, offsets, _ = sort(ids)
        scatter(x, ids, places, values := new_rows(), scales := new_scales(), counters := new_counters())
        first_gemm(values, w13, offsets, scales, w13_scale, gate_up := new_gate_up(), counters[0])
        activate(gate_up, None, values := new_inner(), scales := new_inner_scales())
        second_gemm(values, w2, offsets, scales, w2_scale, results := new_results(), counters[1])
        combine(results, places, weights, ids, addend, out)

    return run
