"""The calls that the scenarios make. lane_process.py says how one is written."""


def mhc(tokens):
    return "mhc_post_pre", {"M": tokens, "H": 2048}


def topk(k=512, length=2048):
    return "topk_transform", {"M": 3, "L": length, "k": k, "ragged": True}


GEMM = "gemm_bf16_fp32", {"M": 2, "N": 64, "K": 256}
TUNED_GEMM = "gemm_bf16_fp32", {"M": 2, "N": 256, "K": 256}, {"a": "as built"}
MLA = "mla_decode", {"B": 3, "tokens": 150, "ragged": True}
_PAGED = {"heads": 2, "kv_heads": 1, "D": 64, "tokens": 300, "ragged": True}
PAGED_DECODE = "paged_attention", _PAGED | {"T": 8, "page_size": 64, "window": 70}, {"q": "as built"}
PAGED_PREFILL = "paged_attention", _PAGED | {"T": 270, "B": 8, "page_size": 64}, {"q": "as built"}
CAPPED_MLA = "mla_decode", {"B": 1, "tokens": 150, "max_splits": 2}
FNUZ_MLA = "mla_decode", {"B": 2, "tokens": 100, "dtype": "float8_e4m3fnuz"}
NORM = "rms_norm", {"M": 4, "H": 64}, {"x": "3-D"}
ADD_NORM = "add_rms_norm", {"M": 4, "H": 64, "eps": 0.5}, {"x": "3-D", "residual": "3-D"}
SWIGLU = "swiglu", {"M": 4, "D": 64}, {"x": "3-D"}
CLAMPED_SWIGLU = "swiglu", {"M": 1, "D": 64, "limit": 1}, {"x": "1-D"}
QUANT = "quant_fp8", {"M": 4, "K": 256}, {"x": "3-D"}
FNUZ = {"dtype": "float8_e4m3fnuz"}
ODD_LISTS = {"M": 3, "heads": 20, "W": 30, "C": 9, "compressed_page_size": 2, "ragged": True}
PACKED = "sparse_mla_decode", ODD_LISTS, {"window_cache": "padded pages"}
ONLY_COMPRESSED = "sparse_mla_decode", ODD_LISTS | {"W": 0, "packed": False, "has_sinks": False}, {"q": "as built"}
# Long enough that each of 16 splits has a whole tile of 64.
WHOLE_TILES = "sparse_mla_decode", {"M": 3, "heads": 4, "W": 1024, "C": 9, "ragged": True}, {"q": "as built"}
WHOLE_TILES_OF_A_POOL = WHOLE_TILES[0], WHOLE_TILES[1] | {"packed": False, "compressed": False}, WHOLE_TILES[2]
_V32 = {"M": 6, "heads": 5, "D": 576, "v_dim": 512, "W": 70, "compressed": False, "has_sinks": False, "ragged": True}
V32_PACKED = "sparse_mla_decode", _V32 | {"has_window_lens": True}, {"window_cache": "padded pages"}
V32_PLAIN = "sparse_mla_decode", _V32 | {"packed": False, "window_slot_dtype": "int64"}, {"q": "as built"}


def eight_heads(dtype="bfloat16"):
    return "mla_decode", {"B": 2, "heads": 8, "tokens": 70, "dtype": dtype}, {"q": "as built"}


def normed_mhc(hidden):
    return "mhc_post_pre", {"M": 2, "H": hidden, "norm_dtype": "bfloat16", "rms_eps": 0.25}, {"x": "as built"}


def delayed_mhc(op, **case):
    return op, {"M": 2, "H": 5120, "norm_dtype": "bfloat16", "rms_eps": 0.25, **case}, {"residual": "as built"}


def block_gemm(b="as built", **case):
    return "gemm_fp8_block", {"M": 3, "N": 256, "K": 384, **case}, {"b": b}


def grouped(**case):
    return "grouped_gemm", {"M": 9, "G": 4, "N": 128, "K": 256, **case}, {"offsets": "past both ends"}


def logits(**case):
    return "indexer_logits", {"M": 5, "heads": 32, "tokens": 128, "ragged": True, **case}, {"q": "as built"}


def packed(call, vendor, **formats):
    op, case, *changes = call
    return op, case | {f"{name}.format": f"{vendor}.{value}" for name, value in formats.items()}, *changes


def linear(**case):
    return "linear_fp8", {"M": 3, "N": 256, "K": 512, "gap": 3, "fp8_activations": True, **case}, {"x": "as built"}


def experts(**case):
    sizes = {"M": 4, "E": 3, "H": 256, "I": 128, "k": 2, "ragged": True, "w_dtype": "float8_e4m3fn"}
    return "fused_moe", {**sizes, "fp8_activations": True, **case}, {"x": "as built"}


PREPARE = "qkv_prepare", {"M": 5, "heads": 2, "page_size": 2, "weight_dtype": "none"}, {"cache": "padded pages"}
NO_ROW_KEPT = "sparse_cache_write", {"M": 2, "page_size": 2}, {"slots": "all -1"}
PREFILL_LOGITS = "indexer_prefill_logits", {"M": 6, "N": 150, "L": 70, "requests": 2, "ragged": True}
NORMED, GATED = {"norm_dtype": "bfloat16", "eps": 2.0}, {"swiglu": True, "limit": 1}
V4_ROUTE = "moe_route", {"M": 3, "scoring": "sqrt_softplus", "bias_dtype": "float32", "scale": 1.5}
OURS = "portable.triton"
# Trials of our own kernels take seconds in the interpreter.
ONLY_ADAPTERS = {"HAL_DISABLE": "portable,nvidia.triton_pdl,nvidia.triton_pdl_invariant"}
