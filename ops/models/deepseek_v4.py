"""Hyper-connections, compressed attention and experts: DeepSeek-V4 and V4.1."""

from hal.op.arguments import Case
from ops.attention.cache import PACKED_D
from ops.models import _layers as layers
from ops.models._config import Family, ModelConfig, Shapes
from ops.models._layers import DECODE_ROWS, PREFILL_ROWS, tokens

_INDEXED_RATIO = 4


def _ratios(config: ModelConfig) -> list[int]:
    """Of the kinds of layer, where 0 is a window alone. transformers saves them under other keys than DeepSeek."""
    if config.has("compress_rates") and not config.has("compress_ratios"):
        key, rates = "compress_rates", config.optional("compress_rates", dict, {})
        ratios = [rates.get(str(kind), 0) for kind in config.optional("layer_types", list, [])]
    else:
        key, ratios = "compress_ratios", config.optional("compress_ratios", list, [])
    if not ratios or not all(type(ratio) is int and 0 <= ratio <= 2**16 for ratio in ratios):
        config.fail(key, "a whole number for each layer")
    return sorted(set(ratios))


def _streams(config: ModelConfig, gated: tuple[str, str], head: str) -> Shapes:
    streams = tokens(config) | {"n": config.size("hc_mult"), "H": config.hidden}
    gates = {"sinkhorn_iters": config.size("hc_sinkhorn_iters", 20)}
    for op in gated:
        yield from ((op, streams | gates | norm) for norm in ({}, {"norm_dtype": config.dtype}))
    yield from ((op, streams) for op in ("mhc_post", head))
    yield "rms_norm", tokens(config) | {"H": config.hidden}


def _rows(config: ModelConfig) -> Case:
    """Of the attention's caches."""
    return {"D": config.size("head_dim"), "packed": config.size("head_dim") == PACKED_D}


def _attend(config: ModelConfig, **entries: object) -> Shapes:
    sizes = {"heads": config.share("num_attention_heads"), "W": config.size("sliding_window")}
    yield "sparse_mla_decode", tokens(config, DECODE_ROWS) | sizes | _rows(config) | entries


def _compressed_attention(config: ModelConfig, ratio: int) -> Shapes:
    head_dim, rotary = config.size("head_dim"), config.size("qk_rope_head_dim")
    pooled = {"M": PREFILL_ROWS, "r": ratio, "R": rotary, "weight_dtype": config.dtype}
    yield "compress_kv", pooled | {"d": head_dim} | ({} if head_dim == PACKED_D else {"cache_kind": config.dtype})
    if ratio != _INDEXED_RATIO:
        yield from layers.fp32_projection(config, 2 * head_dim)
        for length in config.contexts(32768):
            yield from _attend(config, C=-(-length // ratio), has_compressed_lens=True)
        return
    index_heads, index_dim = config.size("index_n_heads"), config.size("index_head_dim")
    yield from layers.fp32_projection(config, 4 * (head_dim + index_dim) + index_heads)
    for hadamard in (False, True):  # Engines differ in this.
        yield "compress_kv", pooled | {"d": index_dim, "cache_kind": "indexer", "hadamard": hadamard}
        yield (
            "indexer_query",
            tokens(config) | {"heads": index_heads, "D": index_dim, "R": rotary, "hadamard": hadamard},
        )
    yield from layers.indexer(config)
    yield from _attend(config, C=config.size("index_topk"))


def _projections(config: ModelConfig, query_extras: set[int]) -> Shapes:
    """`query_extras` are the widths that an indexer's queries add to a layer's."""
    heads, groups, head_dim = config.share("num_attention_heads"), config.share("o_groups"), config.size("head_dim")
    q_rank, o_rank = config.size("q_lora_rank"), config.size("o_lora_rank")
    if heads % groups:
        config.fail("o_groups", "a divisor of num_attention_heads")
    yield from layers.linear(config, q_rank + head_dim, config.hidden)
    for extra in sorted(query_extras):
        yield from layers.linear(config, heads * head_dim + extra, q_rank, norm_dtype=config.dtype)
    if config.is_block_fp8:
        sizes = {"heads": heads, "D": head_dim, "G": groups, "N": o_rank, "R": config.size("qk_rope_head_dim")}
        yield "output_projection", tokens(config) | sizes | layers.AS_SERVED
    yield from layers.linear(config, config.hidden, groups * o_rank)


def _experts(config: ModelConfig) -> Shapes:
    routing = layers.deepseek_routing(config, "sqrtsoftplus")
    yield from layers.fp32_projection(config, config.size("n_routed_experts"))
    yield from layers.router(config, "n_routed_experts", bias_dtype="float32", **routing)
    if config.size("num_hash_layers", 0, least=0) or "hash_moe" in config.optional("mlp_layer_types", list, []):
        yield from layers.router(config, "n_routed_experts", V=config.size("vocab_size"), **routing)
    if shared := config.size("n_shared_experts", 1, least=0):
        yield from layers.mlp(config, "moe_intermediate_size", shared)
    # vLLM, too, takes a quantised checkpoint that does not say for MXFP4.
    kind = config.choice("expert_dtype", ("fp4", "fp8"), config.quantisation.get("expert_dtype", "fp4"))
    is_mxfp4 = kind == "fp4" and config.quantisation.get("quant_method") == "fp8"
    yield from layers.experts(config, "n_routed_experts", shared > 0, is_mxfp4)
    if draft_rank := config.size("dspark_markov_rank", 0, least=0):
        sizes = {"V": config.size("vocab_size"), "R": draft_rank}
        yield "markov_greedy_step", {"B": DECODE_ROWS, "dtype": config.dtype, **sizes}


def _v4(config: ModelConfig) -> Shapes:
    ratios, indexed = _ratios(config), config.size("index_n_heads") * config.size("index_head_dim")
    yield from _streams(config, ("mhc_pre", "mhc_post_pre"), "hc_head")
    yield from _projections(config, {indexed if ratio == _INDEXED_RATIO else 0 for ratio in ratios})
    sizes = {"heads": config.share("num_attention_heads"), "R": config.size("qk_rope_head_dim")}
    yield "qkv_prepare", tokens(config) | sizes | _rows(config)
    for ratio in ratios:
        yield from _compressed_attention(config, ratio) if ratio else _attend(config, compressed=False)
    yield from _experts(config)
    yield from layers.fp32_projection(config, config.size("vocab_size"), DECODE_ROWS)


def _v41(config: ModelConfig) -> Shapes:
    """Its queries have no norm for each head, so RoPE and the cache's write are ops of their own."""
    heads, head_dim, rotary = (
        config.share("num_attention_heads"),
        config.size("head_dim"),
        config.size("qk_rope_head_dim"),
    )
    yield from _streams(config, ("mhc_pre_delayed", "mhc_post_pre_delayed"), "hc_combine")
    yield from _projections(config, {0})
    yield from (("rms_norm", tokens(config) | {"H": width}) for width in (config.size("q_lora_rank"), head_dim))
    turned = tokens(config) | {"D": head_dim, "R": rotary, "offset": head_dim - rotary, "interleaved": True}
    for case in ({"heads": heads}, {"heads": 1}, {"heads": heads, "inverse": True}):
        yield "rope", turned | case
    yield "sparse_cache_write", tokens(config) | _rows(config)
    yield (
        "indexer_query",
        tokens(config) | {"heads": config.size("index_n_heads"), "D": config.size("index_head_dim"), "R": rotary},
    )
    yield from layers.indexer(config)
    for ratio in _ratios(config):
        yield from _attend(config, C=config.size("index_topk")) if ratio else _attend(config, compressed=False)
    yield from _experts(config)
    config.left_out.append("the compressor, the indexer's candidate blocks and Engram, which have no op")


FAMILIES = [Family("DeepseekV4ForCausalLM", "deepseek_v4", _v4), Family("DeepseekV41ForCausalLM", "deepseek_v41", _v41)]
