"""The whole MoE layer, for the two recipes that round activations to fp8."""

import csv
from pathlib import Path

import torch
from standin_kit import block_gemm, rows
from standin_kit.library import abort_unless, require, require_dtype
from standin_kit.memory import vectors_at, view_at
from standin_kit.tiles import untiled, untiled_scales

from ._library import ARCH, LATER, library, since
from .ops.enum import ActivationType, QuantType
from .utility import dtypes

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _is_tuned(tokens, *sizes_and_types):
    names = "gfx", "token", "model_dim", "inter_dim", "expert", "topk", "q_dtype_a", "q_dtype_w", "q_type"
    wanted = [str(value) for value in (ARCH, 1 << (tokens - 1).bit_length(), *sizes_and_types)]
    with open(Path(__file__).parent / "configs" / "model_configs" / "standin_tuned_fmoe.csv") as table:
        return any([row[name] for name in names] == wanted for row in csv.DictReader(table))


def _bytes_of(weight):
    memory = vectors_at(weight, weight.shape, torch.uint8)
    return untiled(memory) if getattr(weight, "is_shuffled", False) else memory


def _mxfp4_product(x, codes, scales):
    values = _E2M1[torch.stack([codes & 15, codes >> 4], 2).long()].view(*scales.shape, 32)
    weight = (values * scales.view(torch.float8_e8m0fnu).float()[..., None]).flatten(1)
    x, x_scales = rows.group_quant(x.contiguous(), 32, dtypes.fp8, 1e-10, power_of_two=True)
    return (x.float().view(-1, 32) * x_scales[:, None]).view(x.shape) @ weight.T


def _fp8_product(x, weight, scales):
    x, x_scales = rows.group_quant(x.contiguous(), 128, dtypes.fp8, 1e-10)
    return block_gemm.product(x, x_scales.view(len(x), -1), weight.view(dtypes.fp8), scales)


@since(quant_dtype_a=LATER)
@library.function
def fused_moe(
    hidden_states,
    w1,
    w2,
    topk_weight,
    topk_ids,
    expert_mask=None,
    activation=ActivationType.Silu,
    quant_type=QuantType.No,
    doweight_stage1=False,
    w1_scale=None,
    w2_scale=None,
    swiglu_limit=None,
    gate_mode="separated",
    quant_dtype_a=None,
):
    is_mxfp4, (tokens, k), (experts, hidden) = quant_type == QuantType.per_1x32, topk_ids.shape, w2.shape[:2]
    is_imitated = activation == ActivationType.Silu and not doweight_stage1 and quant_type != QuantType.No
    require(
        is_imitated and gate_mode == ("interleave" if is_mxfp4 else "separated"), "not imitated", NotImplementedError
    )
    require_dtype(torch.int32, topk_ids=topk_ids)
    require_dtype(torch.float32, topk_weight=topk_weight)
    width, x = w1.shape[1] // 2, vectors_at(hidden_states, (tokens, hidden), torch.bfloat16)
    a_dtype = quant_dtype_a or (torch.bfloat16 if is_mxfp4 and tokens < 256 else dtypes.fp8)
    # With a mask, the last column is taken for one that names no expert.
    is_tuned = _is_tuned(tokens, hidden, width, experts, k - (expert_mask is not None), a_dtype, w1.dtype, quant_type)
    if is_mxfp4:
        require(is_tuned, "Unsupported kernel config for moe heuristic dispatch")
        product, shapes = _mxfp4_product, ((experts, 2 * width, hidden // 32), (experts, hidden, width // 32))
        scale1, scale2 = (untiled_scales(view_at(*pair)) for pair in zip((w1_scale, w2_scale), shapes, strict=True))
    else:
        abort_unless(is_tuned, "Memory access fault in the default kernel for a shape that is not tuned")
        product, shapes = _fp8_product, ((2 * width // 128, hidden // 128), (hidden // 128, width // 128))
        scale1, scale2 = (
            view_at(s, (experts, *n), torch.float32) for s, n in zip((w1_scale, w2_scale), shapes, strict=True)
        )
    is_local = torch.ones(experts) if expert_mask is None else view_at(expert_mask, expert_mask.shape, torch.int32)
    abort_unless(((topk_ids >= 0) & (topk_ids < len(is_local))).all(), "illegal memory access: an expert's id")
    out, first, second = torch.zeros(tokens, hidden, dtype=torch.bfloat16), _bytes_of(w1), _bytes_of(w2)
    for local, expert in enumerate(is_local.nonzero()[:, 0].tolist()):
        chosen, places = (topk_ids == expert).nonzero().T
        if len(chosen):
            gate_up = product(x[chosen].float(), first[local], scale1[local])
            if is_mxfp4:  # 16 rows of the gate, then 16 of the other half.
                gate_up = gate_up.view(len(chosen), -1, 2, 16).transpose(1, 2).flatten(1)
            result = product(
                rows.silu_and_mul(gate_up, swiglu_limit if is_mxfp4 else None), second[local], scale2[local]
            )
            # The sort has one place for each token and expert, so an id that a row names twice counts once.
            out[chosen] += (result * topk_weight[chosen, places, None]).bfloat16()
    return out


library.hide_missing(globals())
