"""MLA beside experts: DeepSeek-V3, and with an indexer and sparse attention DeepSeek-V3.2 and GLM-5."""

from ops.attention.cache import V32_D
from ops.models import _layers as layers
from ops.models._config import Family, ModelConfig, Shapes
from ops.models._layers import DECODE_ROWS, tokens


def _projections(config: ModelConfig, heads: int) -> Shapes:
    hidden, latent, rotary = config.hidden, config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
    plain, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    q_rank = config.size("q_lora_rank", 0, least=0)
    yield from layers.linear(config, q_rank + latent + rotary, hidden)
    prologue = {"norm_dtype": config.dtype} if q_rank else {}
    yield from layers.linear(config, heads * (plain + rotary), q_rank or hidden, **prologue)
    yield from (("rms_norm", tokens(config) | {"H": width}) for width in (q_rank, latent) if width)
    is_interleaved = config.optional("rope_interleave", bool, True)
    for count in (heads, 1):
        yield "rope", tokens(config) | {"heads": count, "D": rotary, "interleaved": is_interleaved}
    if not config.has("index_topk"):  # A dense prefill expands the latents.
        yield from layers.linear(config, heads * (plain + value), latent)
    yield from layers.linear(config, hidden, heads * value)


def _dense_attention(config: ModelConfig, heads: int, row: int) -> Shapes:
    yield "sparse_cache_write", tokens(config) | {"D": row, "packed": False}
    sizes = {"heads": heads, "D": row, "v_dim": config.size("kv_lora_rank"), "dtype": config.dtype}
    yield from (("mla_decode", {"B": 128, "tokens": length, **sizes}) for length in config.contexts(4096, 8192))


def _sparse_attention(config: ModelConfig, heads: int, row: int) -> Shapes:
    index_heads, index_dim = config.size("index_n_heads"), config.size("index_head_dim")
    yield from layers.linear(config, index_heads * index_dim, config.size("q_lora_rank"))
    yield from layers.linear(config, index_dim, config.hidden)
    is_interleaved = config.optional("indexer_rope_interleave", bool, False)
    turned = {"D": index_dim, "R": config.size("qk_rope_head_dim"), "interleaved": is_interleaved}
    yield from (("rope", tokens(config) | {"heads": count} | turned) for count in (index_heads, 1))
    yield "quant_fp8", tokens(config, layers.PREFILL_ROWS * index_heads) | {"K": index_dim, "group_size": index_dim}
    yield from layers.indexer(config)
    one_list = {"W": config.size("index_topk"), "compressed": False, "has_sinks": False}
    for packed in (True, False) if row == V32_D else (False,):
        cached = {"D": row, "packed": packed}
        yield "sparse_cache_write", tokens(config) | cached
        sizes = {"heads": heads, "v_dim": config.size("kv_lora_rank")}
        yield "sparse_mla_decode", tokens(config, DECODE_ROWS) | sizes | cached | one_list


def _shapes(config: ModelConfig) -> Shapes:
    heads, row = config.share("num_attention_heads"), config.size("kv_lora_rank") + config.size("qk_rope_head_dim")
    yield from layers.norms(config)
    yield from _projections(config, heads)
    yield from (_sparse_attention if config.has("index_topk") else _dense_attention)(config, heads, row)
    if config.size("first_k_dense_replace", 0, least=0):
        yield from layers.mlp(config, "intermediate_size")
    if shared := config.size("n_shared_experts", 0, least=0):
        yield from layers.mlp(config, "moe_intermediate_size", shared)
    yield from layers.fp32_projection(config, config.size("n_routed_experts"))
    groups = {"groups": config.size("n_group", 1), "top_groups": config.size("topk_group", 1)}
    routing = layers.deepseek_routing(config, "sigmoid") | groups
    yield from layers.router(config, "n_routed_experts", bias_dtype="float32", **routing)
    yield from layers.experts(config, "n_routed_experts", has_shared=shared > 0)


def _sparse_shapes(config: ModelConfig) -> Shapes:
    config.size("index_topk")  # Without it, the model would pass for a dense one.
    return _shapes(config)


FAMILIES = [
    Family("DeepseekV3ForCausalLM", "deepseek_v3", _shapes),
    Family("DeepseekV32ForCausalLM", "deepseek_v32", _sparse_shapes),
    Family("GlmMoeDsaForCausalLM", "glm_moe_dsa", _sparse_shapes),
]
