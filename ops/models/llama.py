"""Grouped-query attention beside a SwiGLU or experts: Llama, Qwen2, Qwen3, and Qwen's MoE forms."""

from ops.models import _layers as layers
from ops.models._config import Family, ModelConfig, Shapes
from ops.models._layers import DECODE_ROWS, PREFILL_ROWS, tokens


def _kv_heads(config: ModelConfig) -> int:
    """With more ranks than KV heads, several ranks hold the same one."""
    key = config.spelling("num_key_value_heads", "num_attention_heads")
    if config.size("num_attention_heads") % config.size(key):
        config.fail(key, "a divisor of num_attention_heads")
    return 1 if config.ranks % config.size(key) == 0 else config.share(key)


def _attention(config: ModelConfig, norms_heads: bool) -> Shapes:
    heads, kv_heads = config.share("num_attention_heads"), _kv_heads(config)
    head_dim = config.size("head_dim", config.hidden // config.size("num_attention_heads"))
    yield from layers.linear(config, (heads + 2 * kv_heads) * head_dim, config.hidden)
    if norms_heads:
        yield "rms_norm", tokens(config, PREFILL_ROWS * heads) | {"H": head_dim}
    for count in (heads, kv_heads):
        yield "rope", tokens(config) | {"heads": count, "D": head_dim}
    cached = {"kv_heads": kv_heads, "D": head_dim, "dtype": config.dtype}
    yield "kv_cache_write", {"T": PREFILL_ROWS, "slot_dtype": "int64", **cached}  # As engines keep them.
    has_window = config.optional("use_sliding_window", bool, False) and config.has("sliding_window")
    workloads = [{"T": DECODE_ROWS, "tokens": length} for length in config.contexts(2048, 8192)]
    workloads += [{"T": length, "B": 1, "tokens": length} for length in config.contexts(PREFILL_ROWS)]
    for window in [{}, {"window": config.size("sliding_window")}] if has_window else [{}]:
        yield from (("paged_attention", workload | {"heads": heads} | cached | window) for workload in workloads)
    yield from layers.linear(config, config.hidden, heads * head_dim)


def _dense(config: ModelConfig, norms_heads: bool = False) -> Shapes:
    yield from layers.norms(config)
    yield from _attention(config, norms_heads)
    yield from layers.mlp(config, "intermediate_size")


def _with_experts(config: ModelConfig, norms_heads: bool = False) -> Shapes:
    yield from layers.norms(config)
    yield from _attention(config, norms_heads)
    if config.optional("mlp_only_layers", list, []) or config.size("decoder_sparse_step", 1) > 1:
        yield from layers.mlp(config, "intermediate_size")
    has_shared = config.size("shared_expert_intermediate_size", 0, least=0) > 0
    if has_shared:
        yield from layers.mlp(config, "shared_expert_intermediate_size")
    count_key, normalize = (
        config.spelling("num_experts", "num_local_experts"),
        config.optional("norm_topk_prob", bool, False),
    )
    yield from layers.router(config, count_key, dtype=config.dtype, normalize=normalize)
    yield from layers.experts(config, count_key, has_shared)


FAMILIES = [
    Family("LlamaForCausalLM", "llama", _dense),
    Family("Qwen2ForCausalLM", "qwen2", _dense),
    Family("Qwen3ForCausalLM", "qwen3", lambda config: _dense(config, norms_heads=True)),
    Family("Qwen2MoeForCausalLM", "qwen2_moe", _with_experts),
    Family("Qwen3MoeForCausalLM", "qwen3_moe", lambda config: _with_experts(config, norms_heads=True)),
]
