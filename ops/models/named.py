"""The presets, which need no config.json: DeepSeek-V4 Flash and Pro on one GPU, and DeepSeek-V3's dense MLA."""

from hal.op.arguments import Case
from ops.models import Preset


def _preset(
    *, hidden: int, heads: int, q_rank: int, o_groups: int, experts: int, expert_width: int, k: int, draft_rank: int
) -> Preset:
    tokens, routed_rows = {"M": 4096}, {"M": 32768}
    streams = tokens | {"H": hidden}
    mlp = (2 * expert_width, hidden), (hidden, expert_width)
    projections = (q_rank + 512, hidden), (heads * 512, q_rank), (hidden, o_groups * 1024), *mlp
    served = tokens | {"fp8_activations": True, "constant_weight": True}
    prologues: tuple[Case, ...] = {}, {"norm_dtype": "bfloat16"}, {}, {}, {"swiglu": True, "limit": 10.0}
    router = tokens | {"E": experts, "scoring": "sqrt_softplus"}
    routed = streams | {"E": experts, "I": expert_width, "limit": 10.0, "fp8_activations": True, "has_addend": True}
    return {
        **dict.fromkeys(("hc_combine", "mhc_post", "hc_head", "rms_norm", "add_rms_norm"), (streams,)),
        **dict.fromkeys(("mhc_pre", "mhc_post_pre"), (streams, streams | {"norm_dtype": "bfloat16"})),
        **dict.fromkeys(("indexer_cache_write", "sparse_cache_write"), (tokens,)),
        "swiglu": [{**routed_rows, "D": expert_width, "limit": 10.0}],
        "quant_fp8": [tokens | {"K": hidden}],
        "rms_norm_quant": [streams],
        "swiglu_quant": [{**routed_rows, "D": expert_width, "limit": 10.0}],
        "linear_fp8": [served | {"N": N, "K": K} | first for (N, K), first in zip(projections, prologues, strict=True)],
        "output_projection": [served | {"heads": heads, "G": o_groups}],
        "gemm_bf16_fp32": [tokens | {"N": N, "K": hidden} for N in (experts, 1024)],
        "gemm_fp8_block": [tokens | {"N": N, "K": K} for N, K in projections],
        "grouped_gemm": [{**routed_rows, "G": experts, "N": N, "K": K, "dtype": "float8_e4m3fn"} for N, K in mlp],
        "moe_route": [router | {"bias_dtype": "float32"}, router | {"V": 129280, "table_dtype": "int64"}],
        "fused_moe": [routed | {"w_dtype": "uint8"}],
        "grouped_splits": [{"G": experts, "last_dim": hidden}],
        "qkv_prepare": [tokens | {"heads": heads}],
        "compress_kv": [tokens | compressor for compressor in ({}, {"r": 128}, {"d": 128, "cache_kind": "indexer"})],
        "indexer_query": [tokens, tokens | {"hadamard": True}],
        "rope": [tokens | {"heads": heads, "D": 512, "R": 64, "offset": 448, "interleaved": True}],
        "indexer_logits": [{"M": 256, "tokens": length} for length in (2048, 32768)],
        "indexer_cache_gather": [{"B": 32, "N": 32768}],
        "indexer_prefill_logits": [tokens | {"N": count} for count in (2048, 32768)],
        "topk_transform": [{"M": 256, "L": length, "k": k} for length in (4096, 32768, 262144)],
        "sparse_mla_decode": [{"M": 256, "heads": heads, "C": k}],
        "markov_greedy_step": [{"B": 256, "R": draft_rank}],
    }


_FLASH = _preset(hidden=4096, heads=64, q_rank=1024, o_groups=8, experts=256, expert_width=2048, k=512, draft_rank=256)
_PRO = _preset(hidden=7168, heads=128, q_rank=1536, o_groups=16, experts=384, expert_width=3072, k=1024, draft_rank=512)
_WINDOW_ONLY = {"M": 256, "compressed": False}
_MLA = [{"B": 128, "heads": heads, "tokens": tokens} for heads in (16, 128) for tokens in (4096, 8192)]

PRESETS = {
    "deepseek-v3": {"mla_decode": _MLA},  # Whole, and split over eight GPUs.
    "deepseek-v4-flash": {**_FLASH, "sparse_mla_decode": [*_FLASH["sparse_mla_decode"], _WINDOW_ONLY]},
    "deepseek-v4-pro": _PRO,
}
