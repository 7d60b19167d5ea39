"""The engines' kernels at their best, for engines.py: each gets its tables, plans and weights as it wants them.

A peer takes a call, and returns a function of the op's tensors. They are timed here, not checked.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.launch import cdiv
from hal.backend.binding import as_run
from hal.backend.results import Run
from hal.dispatch.define import functions
from hal.op.call import Call
from hal.op.reference import allocate

Peer = Callable[[Call], Run]


def _sglang(module: str) -> Any:
    return importlib.import_module(f"sglang.kernels.ops.{module}")


def _vllm(module: str) -> Any:
    return importlib.import_module(f"vllm.{module}")


def through_ops(call: Call, **policy: Any) -> Run:
    run = as_run(call, functions[call.op.name])

    def under_policy(*tensors: Any) -> Any:
        with hal.policy(**policy):
            return run(*tensors)

    return under_policy


def adapter(kernel: str) -> Peer:
    """Forced, on weights packed for it."""

    def peer(call: Call) -> Run:
        with hal.policy(force={call.op.name: kernel}):
            packed = hal.pack(call.op.name, call.row_count, **call.values)
        run, names = through_ops(call, force={call.op.name: kernel}), call.op.tensors
        return lambda *tensors: run(*(packed.get(name, tensor) for name, tensor in zip(names, tensors, strict=True)))

    return peer


def flash_mla(call: Call) -> Run:
    return importlib.import_module("bare_peers").PEERS[call.op.name](call)["FlashMLA"]


def sglang_topk(call: Call) -> Run:
    topk = _sglang("attention.dsv4.topk")
    plan, slots = topk.plan_topk_v2(call.values["seq_lens"]), allocate(call)[0]  # It plans once a step.
    return lambda scores, lens, table, *_: topk.topk_transform_paged_v2(scores, lens, table, slots, 64, plan)


def deep_select(call: Call) -> Run:
    topk, k = _sglang("attention.deep_select").topk_page_transform, call.values["k"]
    return lambda scores, lens, table, *_: topk(scores, k, page_table=table, page_size=64, end=lens)


def sglang_gemm(call: Call) -> Run:
    gemm = _sglang("gemm.tiny_gemm").tiny_gemm_bf16
    return lambda a, b: gemm(a, b, out_dtype=torch.float32)


def tilelang_mhc(module: str, function: str) -> Peer:
    def peer(call: Call) -> Run:
        importlib.import_module("tilelang")
        fused = getattr(importlib.import_module(module), function)
        return lambda x, residual, post, *rest: fused(
            x, residual, post[..., None], *rest[:4], 1e-6, 1e-6, 1e-6, 2.0, 20
        )

    return peer


def vllm_delayed_mhc(call: Call) -> Run:
    importlib.import_module("tilelang")
    fused = _vllm("model_executor.kernels.mhc.tilelang").mhc_fused_post_pre_delayed_tilelang
    return lambda x, residual, post, comb, pre, weight, scale, base, norm_weight: fused(
        x, residual, post[..., None], comb, weight, scale, base, 1e-6, 1e-6, 1e-6, 2.0, 20, pre, norm_weight
    )


def undelayed_mhc(call: Call) -> Run:
    """Our own op for V4, at the same sizes."""
    return lambda x, residual, post, comb, pre, weight, scale, base, norm_weight: functions["mhc_post_pre"](
        x, residual, post, comb, weight, scale, base, norm_weight=norm_weight
    )


def _complex_table(call: Call) -> Tensor:
    return torch.complex(*call.values["cos_sin"].chunk(2, 1))


def _padded_cache(call: Call) -> Tensor:
    pages, page_size, width = call.values["cache"].shape
    return call.values["cache"].new_zeros(pages, cdiv(page_size * width, 576) * 576)


def _slots(call: Call) -> Tensor:
    """All within the cache."""
    cache = call.values["cache"]
    return torch.randperm(cache.shape[0] * cache.shape[1], device=call.device)[: call.row_count]


def vllm_qkv(call: Call) -> Run:
    """It leaves kv's norm to an earlier launch."""
    _vllm("_C_stable_libtorch")
    fused, cache, slots = (
        torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert,
        _padded_cache(call),
        _slots(call),
    )
    return lambda q, kv, positions, cos_sin, *_: fused(q, kv, cache, slots, positions, cos_sin, q.shape[1], 1e-6, 64)


def sglang_qkv(call: Call) -> Run:
    kernels, table = _sglang("attention.dsv4.norm_rope"), _complex_table(call)
    cache, slots = _padded_cache(call), _slots(call).int()

    def run(q: Tensor, kv: Tensor, positions: Tensor, *rest: Tensor) -> None:
        kernels.fused_q_norm_rope(q, torch.empty_like(q), 1e-6, table, positions)
        kernels.fused_k_norm_rope_flashmla(kv, rest[-1], 1e-6, table, positions, slots, cache, 64)

    return run


def sglang_compressor(call: Call) -> Run:
    """Its state has a page for each window. The call's own, which is larger, lends its memory."""
    kernels, (ratio, width), d = _sglang("attention.dsv4.compress"), call.values["ape"].shape, call.case["d"]
    windows, requests = width // d, torch.arange(call.row_count, device=call.device)
    last, new = (requests + 1) * windows - 1, torch.cat([call.values["kv"], call.values["score"]], 1)
    # A row of the plan: the length, the token's place in the state, the earlier page and the last.
    rows = torch.stack([call.values["positions"] + 1, last * ratio + ratio - 1, requests * windows, last], 1)
    plan, ape = kernels.CompressorDecodePlan(ratio, rows.int().view(torch.uint8)), call.values["ape"].view(-1, d)
    store: dict[str, Any] = {"freq_cis": _complex_table(call), "out_loc": _slots(call), "kvcache": _padded_cache(call)}
    store |= {"norm_weight": call.values["norm_weight"].float(), "norm_eps": 1e-6, "page_size": call.case["page_size"]}

    def run(*tensors: Tensor) -> None:
        memory = tensors[call.op.tensors.index("state")].flatten(0, 1)[-len(new) * windows * ratio :]
        pooled = kernels.compress_forward(
            memory.view(-1, ratio, 2 * width), new, ape, plan, head_dim=d, compress_ratio=ratio
        )
        kernels.compress_norm_rope_store(pooled, plan, **store)

    return run


def sglang_indexer_query(call: Call) -> Run:
    fused, table = _sglang("attention.dsv4.norm_rope").fused_q_indexer_rope_hadamard_quant, _complex_table(call)
    return lambda q, weights, positions, _: fused(q, weights, q[0].numel() ** -0.5, table, positions)


def _then_einsum(call: Call, quantised: Callable[..., tuple[Tensor, Tensor]]) -> Run:
    einsum, scale = importlib.import_module("deep_gemm").fp8_einsum, call.values["scale"].float()

    def run(o: Tensor, positions: Tensor, cos_sin: Tensor, weight: Tensor, _: Tensor) -> None:
        out = o.new_empty(len(o), *weight.shape[:2])
        einsum("bhr,hdr->bhd", quantised(o, positions, cos_sin), (weight, scale), out, recipe=(1, 128, 128))

    return run


def vllm_output(call: Call) -> Run:
    fused, groups = _vllm("models.deepseek_v4.common.ops.fused_inv_rope_fp8_quant"), len(call.values["weight"])
    return _then_einsum(
        call, lambda o, *rotary: fused.fused_inv_rope_fp8_quant(o, *rotary, groups, o.shape[1] // groups)
    )


def sglang_output(call: Call) -> Run:
    rope, table = _sglang("attention.dsv4.norm_rope").fused_rope_inplace, _complex_table(call)
    quantise, (groups, _, K) = _sglang("quantization.per_token_group_quant"), call.values["weight"].shape

    def quantised(o: Tensor, positions: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        rope(o[..., -64:], None, table, positions, inverse=True)
        values = o.new_empty(len(o), groups, K, dtype=torch.float8_e4m3fn)
        scales = o.new_empty(len(o), groups, K // 128, dtype=torch.float32)
        quantise.per_token_group_quant(o.view(-1, K), values.flatten(0, 1), scales.flatten(0, 1), 128)
        return values, scales

    return _then_einsum(call, quantised)


def vllm_router(call: Call) -> Run:
    _vllm("_moe_C_stable_libtorch")
    route, (weights, ids), scale = torch.ops._moe_C.topk_softplus_sqrt, allocate(call), call.values["scale"]
    scratch, tokens = torch.empty_like(ids), call.values["tokens"]
    tokens = None if tokens is None else tokens.to(call.values["table"].dtype)
    return lambda logits, bias, _, table: route(weights, ids, scratch, logits, True, scale, bias, tokens, table, None)


def vllm_triton_router(call: Call) -> Run:
    route = _vllm("model_executor.layers.fused_moe.router.dsv4_topk").dsv4_topk
    return lambda logits, bias, *_: route(logits, bias, torch.int32, call.values["scale"])


def sglang_router(call: Call) -> Run:
    route = _sglang("moe.moe_fused_gate").moe_fused_gate
    scaling = {"routed_scaling_factor": call.values["scale"], "apply_routed_scaling_factor_on_output": True}
    return lambda logits, bias, *_: route(logits, bias, call.values["k"], "sqrtsoftplus", **scaling)


def sglang_table_router(call: Call) -> Run:
    route = _sglang("moe.dsv4").hash_topk
    return lambda logits, _, tokens, table: route(logits, tokens, table)


def sglang_swiglu(call: Call) -> Run:
    fused, limit = _sglang("activation.silu_and_mul_clamp").silu_and_mul_contig_post_quant, call.values["limit"]
    results = allocate(call)
    return lambda x, _: fused(x, *map(torch.empty_like, results), 128, swiglu_limit=limit)


def sglang_marlin(call: Call) -> Run:
    """The weights are random, so they serve in its layout as they are."""
    experts = importlib.import_module("sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe").fused_marlin_moe
    options = {"num_bits": 4, "clamp_limit": call.values["limit"]}
    locks = call.values["ids"].new_zeros(4 * torch.cuda.get_device_properties(call.device).multi_processor_count)

    def run(x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, *scales: Tensor) -> Tensor:
        words = (w.view(torch.int32).view(len(w), -1, 2 * w.shape[1]) for w in (w13, w2))
        by_blocks = (scale.view(scale.mT.shape) for scale in scales[:2])
        return experts(x, *words, *by_blocks, weights, weights, ids, workspace=locks, **options)

    return run


def _activated(gate_up: Tensor, limit: float) -> Tensor:
    hidden = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _sglang("activation.silu_and_mul_clamp").silu_and_mul_clamp(gate_up, hidden, limit)
    return hidden


def triton_kernels(call: Call) -> Run:
    """Its own sort cannot take six experts a token, so each routing is sorted once, untimed."""
    modules = "tensor", "tensor_details.layout", "matmul_ogs", "matmul_ogs_details.opt_flags", "routing"
    tensor, layout, ogs, flags, routing = (importlib.import_module(f"triton_kernels.{name}") for name in modules)
    flags.update_opt_flags_constraints({"split_k": 1})
    experts, k = call.case["E"], call.case["k"]
    routes: dict[int, tuple[Any, ...]] = {}

    def swizzled(plain: Tensor, make_layout: Callable[..., Any], dtype: Any = None, **options: Any) -> Any:
        kind, settings = make_layout(mx_axis=1, **options)
        return tensor.convert_layout(
            tensor.wrap_torch_tensor(plain.view(torch.uint8).mT, dtype=dtype), kind, **settings
        )

    def gemm(name: str) -> Callable[..., Tensor]:
        weight = swizzled(call.values[name], layout.make_default_matmul_mxfp4_w_layout, tensor.FP4)
        scale = swizzled(call.values[f"{name}_scale"], layout.make_default_matmul_mxfp4_w_scale_layout, num_warps=8)
        precision = ogs.PrecisionConfig(weight_scale=scale)
        return lambda rows, route, **how: ogs.matmul_ogs(rows, weight, None, route, precision_config=precision, **how)

    def route_of(weights: Tensor, ids: Tensor) -> tuple[Any, ...]:
        order, sizes = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=experts).int()
        tiles, there, back = (
            routing.compute_expt_data_torch(sizes, experts, ids.numel()),
            order.int(),
            order.argsort().int(),
        )
        data = routing.RoutingData(weights.flatten()[order].bfloat16(), sizes, experts, k, tiles)
        return data, routing.GatherIndx(there, back), routing.ScatterIndx(back, there)

    up, down = gemm("w13"), gemm("w2")

    def run(x: Tensor, _: Tensor, __: Tensor, weights: Tensor, ids: Tensor, *___: Tensor) -> Tensor:
        route, gather, scatter = routes[id(ids)] = routes.get(id(ids)) or route_of(weights, ids)
        hidden = _activated(up(x, route, gather_indx=gather), call.values["limit"])
        return down(hidden, route, scatter_indx=scatter, gammas=route.gate_scal)

    return run


def sglang_fp8_experts(call: Call) -> Run:
    """With vLLM's default tiles, since neither engine has tuned these widths."""
    kernels, rows = _sglang("moe.fused_moe_triton_kernels"), call.row_count
    sort = importlib.import_module("sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size")
    tile, bf16 = 16 if rows <= 256 else 64, importlib.import_module("triton.language").bfloat16
    tiles = {"BLOCK_SIZE_M": tile, "BLOCK_SIZE_N": 64 if rows <= 8 else 128, "BLOCK_SIZE_K": 128, "num_warps": 4}
    tiles |= {"GROUP_SIZE_M": 1 if rows <= 16 else 32, "num_stages": 4 if rows <= 4 else 3}
    block_fp8 = tiles, bf16, True, False, False, False, False, [128, 128]
    gemm = functools.partial(kernels.invoke_fused_moe_kernel, filter_expert=False)

    def run(x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, *scales: Tensor) -> Tensor:
        route = sort.moe_align_block_size(ids, tile, len(w13), return_inactive_prefix_count=True)
        gate_up, results = x.new_empty(ids.numel(), w13.shape[1]), x.new_empty(*ids.shape, x.shape[1])
        routed, out = (weights, ids, *route), torch.empty_like(x)
        gemm(x, w13, None, gate_up, None, scales[0], None, *routed, False, ids.shape[1], *block_fp8)
        hidden = _activated(gate_up, call.values["limit"])
        gemm(hidden, w2, None, results, None, scales[1], None, *routed, True, 1, *block_fp8)
        kernels.moe_sum_reduce_triton(results, out, 1.0)
        return out

    return run
