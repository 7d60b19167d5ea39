"""The parts of a layer that several families have. What is the engine's to choose is as docs/models.md lists it."""

from hal.op.arguments import Case
from ops.models._config import BLOCK, ModelConfig, Shapes

PREFILL_ROWS, DECODE_ROWS = 4096, 256
AS_SERVED: Case = {"scale_dtype": "float32", "fp8_activations": True, "constant_weight": True}
_MXFP4_GROUP = 32


def tokens(config: ModelConfig, rows: int = PREFILL_ROWS) -> Case:
    return {"M": rows, "dtype": config.dtype}


def _leave_out_weights(config: ModelConfig, layers: str) -> None:
    settings = config.quantisation
    form = " ".join(f"{key}={settings[key]}" for key in ("quant_method", "weight_block_size") if key in settings)
    config.left_out.append(f"{layers}, whose weights ({form or 'quantised'}) are not fp8 in {BLOCK} x {BLOCK} blocks")


def norms(config: ModelConfig) -> Shapes:
    """Those of the residual stream."""
    for op in ("rms_norm", "add_rms_norm", *["rms_norm_quant"] * config.is_block_fp8):
        yield op, tokens(config) | {"H": config.hidden}


def linear(config: ModelConfig, outputs: int, inputs: int, **prologue: object) -> Shapes:
    """In one op, and as the two that engines call. Plain weights are torch's to multiply."""
    if config.is_block_fp8:
        yield "linear_fp8", tokens(config) | {"N": outputs, "K": inputs} | AS_SERVED | prologue
        yield "quant_fp8", tokens(config) | {"K": inputs}
        yield "gemm_fp8_block", {"M": PREFILL_ROWS, "N": outputs, "K": inputs, "out_dtype": config.dtype}
    elif config.quantisation:
        _leave_out_weights(config, "the linear layers")


def fp32_projection(config: ModelConfig, outputs: int, rows: int = PREFILL_ROWS) -> Shapes:
    if config.dtype == "bfloat16":
        yield "gemm_bf16_fp32", {"M": rows, "N": outputs, "K": config.hidden}


def _swiglu(config: ModelConfig) -> Case:
    config.choice("hidden_act", ("silu", "swish"), "silu")
    limit = config.number("swiglu_limit", 0)
    return {"limit": limit} if limit else {}


def mlp(config: ModelConfig, width_key: str, count: int = 1) -> Shapes:
    """A dense one, or `count` shared experts as one."""
    width = config.share(width_key, count, BLOCK if config.is_block_fp8 else 1)
    yield from linear(config, 2 * width, config.hidden)
    for op in ("swiglu", *["swiglu_quant"] * config.is_block_fp8):
        yield op, tokens(config) | {"D": width} | _swiglu(config)
    yield from linear(config, config.hidden, width, swiglu=True, **_swiglu(config))


def router(config: ModelConfig, count_key: str, **routing: object) -> Shapes:
    count, active = config.size(count_key), config.size("num_experts_per_tok")
    if active > count:
        config.fail("num_experts_per_tok", f"at most {count_key} = {count}")
    yield "moe_route", {"M": PREFILL_ROWS, "E": count, "k": active, **routing}


def experts(config: ModelConfig, count_key: str, has_shared: bool, is_mxfp4: bool = False) -> Shapes:
    """A rank has a slice of each one's width, or under expert parallelism some of them whole."""
    case = tokens(config) | {"H": config.hidden, "k": config.size("num_experts_per_tok"), "has_addend": has_shared}
    if config.expert_parallel:
        case |= {"E": config.share(count_key), "I": config.size("moe_intermediate_size"), "share": 1 / config.ranks}
    else:
        block = _MXFP4_GROUP if is_mxfp4 else BLOCK if config.is_block_fp8 else 1
        width = config.share("moe_intermediate_size", block=block, advice="; --expert-parallel keeps experts whole")
        case |= {"E": config.size(count_key), "I": width}
    if is_mxfp4 or config.is_block_fp8:
        case |= {"w_dtype": "uint8" if is_mxfp4 else "float8_e4m3fn", "fp8_activations": True}
    elif config.quantisation:
        _leave_out_weights(config, "the experts")
        return
    yield "fused_moe", case | _swiglu(config)


def deepseek_routing(config: ModelConfig, scoring: str) -> Case:
    names = {"sigmoid": "sigmoid", "softmax": "softmax", "sqrtsoftplus": "sqrt_softplus"}
    return {
        "scoring": names[config.choice("scoring_func", list(names), scoring)],
        "normalize": config.optional("norm_topk_prob", bool, True),
        "scale": config.number("routed_scaling_factor", 1),
    }


def indexer(config: ModelConfig) -> Shapes:
    """From its keys' cache to the chosen slots. Every rank has all its heads."""
    keys = {"D": config.size("index_head_dim")}
    scored = {"heads": config.size("index_n_heads"), **keys}
    yield "indexer_cache_write", {"M": PREFILL_ROWS, **keys}
    yield "indexer_cache_gather", {"B": 32, "N": config.contexts(32768)[0], **keys}
    for length in config.contexts(2048, 32768):
        yield "indexer_logits", {"M": DECODE_ROWS, "tokens": length, **scored}
        yield "indexer_prefill_logits", {"M": PREFILL_ROWS, "N": length, **scored}
    for length in config.contexts(4096, 32768, 262144):
        yield "topk_transform", {"M": DECODE_ROWS, "L": length, "k": config.size("index_topk")}
