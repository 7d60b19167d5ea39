"""The nvidia lane's machines."""

from tests.backends.scenarios.calls import (
    ADD_NORM,
    CAPPED_MLA,
    CLAMPED_SWIGLU,
    GATED,
    GEMM,
    MLA,
    NORM,
    ONLY_ADAPTERS,
    ONLY_COMPRESSED,
    OURS,
    PACKED,
    PAGED_DECODE,
    PAGED_PREFILL,
    QUANT,
    SWIGLU,
    V32_PACKED,
    V32_PLAIN,
    block_gemm,
    experts,
    grouped,
    linear,
    logits,
    mhc,
    packed,
    topk,
)

PROJECTION = (
    "output_projection",
    {"M": 3, "heads": 2, "D": 128, "G": 2, "N": 128, "fp8_activations": True},
    {"o": "as built"},
)
E8M0 = {"b_scale_dtype": "float8_e8m0fnu"}
UE8M0 = {"power_of_two": True, "b_scale.format": "nvidia.ue8m0"}
PREFILL_LOGITS = "indexer_prefill_logits", {"M": 6, "heads": 32, "N": 150, "L": 70, "requests": 2, "ragged": True}
ON_FLASH_MLA = [(MLA, "nvidia.flash_mla"), (PACKED, "nvidia.flash_mla"), (ONLY_COMPRESSED, "nvidia.flash_mla_bf16")]

SGLANGS_PAGES = "qkv_prepare", {"M": 9, "heads": 3, "page_size": 4}, {"cache": "pages in units of 576"}
V3_ROUTE = {"M": 3, "k": 8, "scoring": "sigmoid", "bias_dtype": "float32", "groups": 8, "top_groups": 4}


def packed_experts(name, *, weights=None, up_first=False, **case):
    """MXFP4 by default, with an id that a row names twice and ids of no expert."""
    call = experts(**{"w_dtype": "uint8", "scale_dtype": "float8_e8m0fnu", "limit": 1.0, "has_addend": True, **case})
    up = f"{name}_up_first" if up_first else name
    formats = {"w13_scale": f"{up}_scale", "w2_scale": f"{name}_scale"}
    return packed(
        call, "nvidia", **formats, **{"w13": up} if weights or up_first else {}, **{"w2": name} if weights else {}
    )


SCENARIOS = [
    (
        "nvidia:sm90",
        "experts and engines",
        ONLY_ADAPTERS,
        [
            (
                packed_experts("humming_w4a8", weights=True, M=13),
                "nvidia.humming_w4a8",
                "nvidia.humming_w4a8_invariant",
            ),
            (
                packed_experts("humming_w4a16", weights=True, fp8_activations=False, id_dtype="int64"),
                "nvidia.humming_w4a16",
                "nvidia.humming_w4a16_invariant",
            ),
            (packed_experts("humming_w4a8", weights=True, fp8_activations=False), "reference"),
            (experts(), "nvidia.deep_gemm_fp8"),
            (SGLANGS_PAGES, "nvidia.sglang", "nvidia.vllm"),
            (("moe_route", V3_ROUTE), "reference"),
        ],
        {},
    ),
    (
        "nvidia:sm100",
        "experts on Blackwell",
        ONLY_ADAPTERS | {"STANDIN_NEWER": "deep_gemm,flashinfer,sglang"},
        [
            (packed_experts("deep_gemm_w4a8"), "nvidia.deep_gemm_w4a8"),
            (packed_experts("deep_gemm_w8a8", w_dtype="float8_e4m3fn"), "nvidia.deep_gemm_fp8_packed"),
            (packed_experts("flashinfer_w4a8", up_first=True), "nvidia.flashinfer_w4a8"),
            (("moe_route", V3_ROUTE, {"logits": "as built"}), "nvidia.sglang_grouped", "nvidia.flashinfer"),
        ],
        {},
    ),
    (
        "nvidia:sm90",
        "full",
        {},
        [
            (PAGED_PREFILL, "nvidia.vllm_flash_attn_3", "nvidia.flash_attn_3"),
            (PAGED_DECODE, "nvidia.triton_pdl"),
            (mhc(32), "nvidia.trtllm_fused"),
            (mhc(128), OURS, "portable.triton_invariant", "nvidia.trtllm_composed"),
            (MLA, "nvidia.flash_mla"),
            (CAPPED_MLA, OURS),
        ],
        {},
    ),
    (
        "nvidia:sm90",
        "decode step",
        ONLY_ADAPTERS,
        [
            (NORM, "nvidia.flashinfer"),
            (ADD_NORM, "nvidia.flashinfer"),
            (SWIGLU, "nvidia.flashinfer"),
            (CLAMPED_SWIGLU, "reference"),
            (QUANT, "nvidia.sgl_kernel", "nvidia.flashinfer"),
            (block_gemm(), "nvidia.deep_gemm_turned", "nvidia.deep_gemm", "nvidia.flashinfer"),
            (block_gemm(a_scale_dtype="float8_e8m0fnu", **E8M0), "nvidia.deep_gemm_turned", "reference"),
            (linear(**GATED), "nvidia.deep_gemm"),
            (PROJECTION, "nvidia.deep_gemm"),
            (grouped(), "nvidia.deep_gemm_bf16"),
            (grouped(dtype="float8_e4m3fn"), "nvidia.deep_gemm_fp8"),
            (logits(), "nvidia.deep_gemm", "nvidia.deep_gemm_fp4_api"),
            (PREFILL_LOGITS, "nvidia.deep_gemm", "nvidia.deep_gemm_fp4_api"),
            (PACKED, "nvidia.flash_mla"),
            (V32_PACKED, "nvidia.flash_mla"),
            (V32_PLAIN, "nvidia.flash_mla_bf16"),
            (ONLY_COMPRESSED, "nvidia.flash_mla_bf16"),
        ],
        {},
    ),
    (
        "nvidia:sm100",
        "Blackwell",
        ONLY_ADAPTERS | {"STANDIN_NEWER": "deep_gemm,flashinfer"},
        [
            (block_gemm(), "nvidia.flashinfer_groupwise", "reference"),
            (block_gemm(M=4, out_dtype="float16"), "nvidia.flashinfer_groupwise"),
            (block_gemm(power_of_two=True), "nvidia.deep_gemm", "nvidia.flashinfer_groupwise"),
            (block_gemm(N=192), "reference"),
            (block_gemm(power_of_two=True, **E8M0), "nvidia.deep_gemm_turned", "reference"),
            (linear(), "nvidia.deep_gemm"),
            (linear(scale_dtype="float32"), "reference"),
            (block_gemm(K=640, **UE8M0), "nvidia.deep_gemm_packed", "reference"),
            (grouped(dtype="float8_e4m3fn", N=256, K=640, **UE8M0), "nvidia.deep_gemm_fp8_packed", "reference"),
            (logits(), "nvidia.flashinfer", "reference"),
            (("mla_decode", {"B": 6, "tokens": 150, "ragged": True}), "nvidia.flashinfer"),
            (PAGED_DECODE, "nvidia.flashinfer"),
            (PAGED_PREFILL, "nvidia.flashinfer"),
            ((PAGED_PREFILL[0], PAGED_PREFILL[1] | {"window": 9, "sink_dtype": "bfloat16"}), "nvidia.flashinfer"),
            (
                ("mla_decode", {"B": 5, "heads": 128, "page_size": 32, "tokens": 70, "ragged": True}),
                "nvidia.flashinfer",
            ),
        ],
        {"nvidia.deep_gemm": "needs power_of_two=True"},
    ),
    (
        "nvidia:sm120",
        "consumer Blackwell",
        ONLY_ADAPTERS | {"STANDIN_NEWER": "deep_gemm"},
        [
            (block_gemm(power_of_two=True), "nvidia.deep_gemm"),
            (logits(), "nvidia.deep_gemm_fp4_api"),
            (topk(), "nvidia.flashinfer", "reference"),
            (("topk_transform", {"M": 3, "L": 600, "paged": False}), "reference"),
        ],
        {"nvidia.flashinfer_sorted": "unsupported"},
    ),
    (
        "nvidia:sm90",
        "newer DeepGEMM, broken sgl-kernel",
        ONLY_ADAPTERS | {"STANDIN_NEWER": "deep_gemm", "STANDIN_BROKEN": "sgl_kernel"},
        [
            (logits(), "nvidia.deep_gemm_fp4_api"),
            (PREFILL_LOGITS, "nvidia.deep_gemm_fp4_api"),
            (QUANT, "nvidia.flashinfer"),
        ],
        {
            "nvidia.deep_gemm": "absent: deep_gemm has no fp8_paged_mqa_logits",
            "nvidia.sgl_kernel": "broken: importing sgl_kernel raised ImportError",
        },
    ),
    (
        "nvidia:sm90",
        "vLLM's copies",
        ONLY_ADAPTERS | {"installed": False, "variants": ["vllm"]},
        [
            *ON_FLASH_MLA,
            (GEMM, "nvidia.deep_gemm"),
            (block_gemm(), "nvidia.deep_gemm_turned", "nvidia.deep_gemm"),
            (grouped(dtype="float8_e4m3fn"), "nvidia.deep_gemm_fp8"),
            (logits(), "nvidia.deep_gemm_fp4_api"),
        ],
        {},
    ),
    ("nvidia:sm90", "SGLang's FlashMLA", {"variants": ["sgl_flash_mla"], "HAL_DISABLE": "triton"}, ON_FLASH_MLA, {}),
    (
        "nvidia:sm90",
        "upstream's FlashMLA",
        {"variants": ["upstream_flash_mla"], "HAL_DISABLE": "triton"},
        [(PACKED, "reference")],
        {"nvidia.flash_mla": "broken: its trial raised RuntimeError: Unsupported architecture"},
    ),
    (
        "nvidia:sm90",
        "missing symbol",
        {"STANDIN_MISSING": "deep_gemm.tf32_hc_prenorm_gemm", "HAL_DISABLE": "triton"},
        [(mhc(128), "nvidia.trtllm_allinone"), (GEMM, "nvidia.deep_gemm")],
        {"nvidia.trtllm_composed": "absent: deep_gemm has no tf32_hc_prenorm_gemm"},
    ),
    (
        "nvidia:sm90",
        "broken",
        {"STANDIN_BROKEN": "trtllm_kernel", "HAL_DISABLE": "triton"},
        [(mhc(4), "nvidia.flashinfer")],
        {"nvidia.trtllm_fused": "broken: importing trtllm_kernel ended the process (exit status 127)"},
    ),
    (
        "nvidia:sm90",
        "no library",
        {"installed": False},
        [(mhc(2), OURS)],
        {"nvidia.trtllm_fused": "absent: trtllm_kernel or tensorrt_llm is not installed"},
    ),
]
