"""The settings that leave a part of V4 stock."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.model_executor.utils import is_weights_pre_processed

from ops.deepseek_v4.config import BLOCK, SCORINGS

Findings = Iterator[tuple[object, str]]
_EXPERT_METHODS = "Mxfp4MoEMethod", "MarlinMxfp4MoEMethod", "Fp8MoEMethod"
"""Those that load the checkpoint's layout. vLLM takes the second on Hopper, whichever backend then runs."""


def _is_block_fp8(linear: Any) -> bool:
    is_by_blocks = list(getattr(linear, "weight_block_size", None) or ()) == [BLOCK, BLOCK]
    return is_by_blocks and hasattr(linear, "weight_scale_inv") and linear.weight.element_size() == 1


def _of_packed_weights(config: Any) -> Findings:
    offload = config.offload_config
    yield config.lora_config, "LoRA"
    yield config.weight_transfer_config, "weights that are updated while serving"
    yield offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size, "offloaded weights"
    yield is_weights_pre_processed(), "weights that vLLM has already repacked"
    yield getattr(config.model_config.hf_config, "vision_n_layers", 0), "the vision model"
    yield config.parallel_config.prefill_context_parallel_size > 1, "context parallelism"


def _of_attention(config: Any, layer: Any) -> Findings:
    stock = layer.attn
    yield from _of_packed_weights(config)
    yield config.parallel_config.decode_context_parallel_size > 1, "context parallelism"
    yield stock.kv_cache_torch_dtype not in (torch.uint8, torch.bfloat16), "an fp8 cache with one scale"
    yield stock.swa_cache_layer.bounded_replay, "a window that is rebuilt by replay"
    yield stock.indexer and stock.indexer.use_fp4_kv, "an MXFP4 indexer cache"
    linears = stock.fused_wqa_wkv, stock.wq_b, stock.wo_a, stock.wo_b, *([stock.indexer.wq_b] if stock.indexer else ())
    yield not all(map(_is_block_fp8, linears)), "weights that are not block fp8"


def _of_experts(config: Any, layer: Any) -> Findings:
    stock, parallel = layer.ffn, config.parallel_config
    yield from _of_packed_weights(config)
    yield parallel.enable_expert_parallel or parallel.enable_eplb, "expert parallelism"
    yield parallel.data_parallel_size > 1, "data parallelism"
    yield config.aux_output_config.enabled, "routed experts are recorded"
    yield stock.scoring_func not in SCORINGS, f"the scoring function {stock.scoring_func}"
    shared, routed = stock.shared_experts, stock.experts.routed_experts
    yield shared is None or getattr(stock, "fuse_heterogeneous_shared_expert", False), "a fused shared expert"
    yield not all(map(_is_block_fp8, (shared.gate_up_proj, shared.down_proj))), "weights that are not block fp8"
    method = type(routed.quant_method).__name__
    yield method not in _EXPERT_METHODS, f"experts under {method}"
    yield method == "Fp8MoEMethod" and not hasattr(routed, "w2_weight_scale_inv"), "experts that are not block fp8"
    yield routed.w2_weight.shape[1] != stock.hidden_size, "experts that vLLM's backend pads"


def _of_head(model: Any) -> Findings:
    weight = getattr(getattr(model, "lm_head", None), "weight", None)
    yield not hasattr(model, "logits_processor"), "the vision model"
    yield weight is not None and weight.dtype != torch.bfloat16, "a head that is not bf16"


def _findings(part: str, config: Any, model: Any, layers: Sequence[Any]) -> Findings:
    yield config.kernel_config.monokernel, "--monokernel"
    yield config.model_config.dtype != torch.bfloat16, "activations that are not bf16"
    if part == "head":
        yield config.lora_config, "LoRA"
        yield from _of_head(model)
    for layer in layers:
        if part == "attention":
            yield from _of_attention(config, layer)
        elif part == "experts":
            yield from _of_experts(config, layer)


def of(part: str, config: Any, model: Any, layers: Sequence[Any]) -> str | None:
    """The first that applies. Later checks rely on the earlier ones."""
    return next((why for applies, why in _findings(part, config, model, layers) if applies), None)
