import torch
from standin_kit import mxfp4, routing, rows
from standin_kit.library import abort_unless, architecture, is_newer, require, require_contiguous, require_dtype

from ._library import library

hash_topk = library.function(routing.hash_topk)


@library.function
def fused_topk_deepseek(
    scores, bias, n_group, topk_group, topk, routed_scaling_factor, topk_values, topk_indices, launch_with_pdl=True
):
    require_contiguous(ValueError, scores=scores, bias=bias, topk_values=topk_values, topk_indices=topk_indices)
    require_dtype(scores.dtype, topk_values=topk_values)
    require(topk <= min(8, topk_group * n_group) and topk_group <= n_group, "Invalid configuration", ValueError)
    abort_unless(n_group <= 8 and topk_group <= 4 and scores.shape[1] <= 32 * n_group, "illegal memory access")
    scores = scores.double().sigmoid().float() if is_newer("flashinfer") else (scores.float() / 2).tanh() / 2 + 0.5
    ids = routing.best(scores + bias, topk, n_group, topk_group)
    weights = scores.gather(1, ids)
    topk_values.copy_(weights / (weights.sum(1, keepdim=True) + 1e-20) * routed_scaling_factor)
    topk_indices.copy_(ids)


def _swizzled_places(count, blocks):
    """Of block scales, in tiles of 128 rows by 4."""
    n, block = mxfp4.places(count, blocks)
    return (n // 128 * (blocks // 4) + block // 4) * 512 + n % 32 * 16 + n % 128 // 32 * 4 + block % 4


@library.function
def mxfp8_quantize(input, is_sf_swizzled_layout=True):
    require(is_sf_swizzled_layout and input.shape[1] % 128 == 0, "whole tiles, swizzled", NotImplementedError)
    values, scales = rows.group_quant(input, 32, torch.float8_e4m3fn, 1e-30, power_of_two=True)
    exponents = torch.zeros(-(-len(input) // 128) * 4 * input.shape[1], dtype=torch.uint8)
    exponents[_swizzled_places(len(input), input.shape[1] // 32).flatten()] = (scales.log2() + 127).to(torch.uint8)
    return values, exponents


def _on_blackwell(weight, scales):
    codes = mxfp4.codes_in(weight)
    return mxfp4.scaled(codes, scales.view(torch.uint8).flatten()[_swizzled_places(len(codes), codes.shape[1] // 32)])


def _on_hopper(weight, scales):
    N, K = len(weight), 2 * weight.shape[1]
    n, k = mxfp4.places(N, K)
    word = weight.view(torch.int32)[n // 16 * 16 + k % 32 // 16 * 8 + n % 8, k // 32 * 4 + k % 8 // 2] >> 16 * (k % 2)
    # Each of a half-word's four values lies so that one shift makes a bf16 of it, but for the last.
    turned = [word >> 6 & 7 | word >> 12 & 8, word >> 3 & 7 | word >> 9 & 8, word & 7 | word >> 6 & 8]
    turned.append(word >> 13 & 1 | word >> 9 & 6 | word >> 11 & 8)
    codes = torch.stack(turned).gather(0, (k % 16 // 8 * 2 + n % 16 // 8)[None])[0]
    n, block = mxfp4.places(N, K // 32)
    places = (n // 64 * (K // 128) + block // 4) * 256 + n % 16 * 16 + n % 64 // 16 * 4 + block % 4
    return mxfp4.scaled(codes, scales.view(torch.uint8).flatten()[places])


@library.function
def cutlass_fused_moe(
    input,
    token_selected_experts,
    token_final_scales,
    fc1_expert_weights,
    fc2_expert_weights,
    output_dtype,
    quant_scales,
    *,
    input_sf=None,
    swiglu_limit=None,
    ep_size=1,
    output=None,
    use_w4_group_scaling=False,
    use_mxfp8_act_scaling=False,
    enable_pdl=None,
):
    """The gate's rows come last. An expert that a token names twice serves only the first of them."""
    ids, weights, is_hopper = token_selected_experts, token_final_scales, architecture("sm90") == "sm90"
    kind = use_w4_group_scaling, use_mxfp8_act_scaling
    require(kind == (is_hopper, not is_hopper), "the stand-in has sm90's W4A16 and sm100's W4A8", NotImplementedError)
    require_contiguous(
        ValueError, input=input, ids=ids, weights=weights, fc1=fc1_expert_weights, fc2=fc2_expert_weights
    )
    require_dtype(torch.int32, token_selected_experts=ids)
    require_dtype(torch.bfloat16 if is_hopper else torch.float8_e4m3fn, input=input)
    require_dtype(torch.uint8 if is_hopper else torch.int64, fc1=fc1_expert_weights, fc2=fc2_expert_weights)
    experts, x, widened = len(fc1_expert_weights), input.float(), _on_hopper if is_hopper else _on_blackwell
    abort_unless(((ids >= 0) & (ids < experts * ep_size)).all(), "illegal memory access: an id of no rank")
    if not is_hopper:
        x = x * torch.exp2(input_sf[_swizzled_places(len(x), x.shape[1] // 32)] - 127.0).repeat_interleave(32, 1)
        require_dtype(torch.int32, fc1_weight_block=quant_scales[0], fc2_weight_block=quant_scales[2])
        require(quant_scales[0].dim() == 3, "fc1 weight block size must be (num_experts_on_rank, inter_size * 2, ...)")
        require(all(torch.equal(s, torch.ones(experts)) for s in quant_scales[1::2]), "factors", NotImplementedError)
    fc1_scales, fc2_scales = quant_scales if is_hopper else quant_scales[::2]
    total = torch.zeros(output.shape)
    for expert in ids[ids < experts].unique().tolist():
        chosen, places = (ids == expert).max(1)
        up, gate = (x[chosen] @ widened(fc1_expert_weights[expert], fc1_scales[expert]).T).chunk(2, 1)
        limit = torch.inf if swiglu_limit is None else swiglu_limit[expert].item()
        hidden = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        results = hidden @ widened(fc2_expert_weights[expert], fc2_scales[expert]).T
        total[chosen] += results * weights.gather(1, places[:, None])[chosen]
    return [output.copy_(total.to(output_dtype))]


library.hide_missing(globals())
