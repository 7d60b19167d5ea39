"""The machines that test_vendor_lanes.py sets up, and which kernels must serve each call there."""


def mhc(tokens):
    return "mhc_post_pre", {"M": tokens, "H": 2048}


def topk(k=512, length=2048):
    return "topk_transform", {"M": 3, "L": length, "k": k, "ragged": True}


GEMM = "gemm_bf16_fp32", {"M": 2, "N": 64, "K": 256}
MLA = "mla_decode", {"B": 3, "tokens": 150, "ragged": True}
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


def normed_mhc(hidden):
    return "mhc_post_pre", {"M": 2, "H": hidden, "norm_dtype": "bfloat16", "rms_eps": 0.25}, {"x": "as built"}


def block_gemm(b="as built", **case):
    return "gemm_fp8_block", {"M": 3, "N": 256, "K": 384, **case}, {"b": b}


def grouped(**case):
    return "grouped_gemm", {"M": 9, "G": 4, "N": 128, "K": 256, **case}, {"offsets": "past both ends"}


def logits(**case):
    return "indexer_logits", {"M": 5, "heads": 32, "tokens": 128, "ragged": True, **case}, {"q": "as built"}


OURS = "portable.triton"
# Trials of our own kernels take seconds in the interpreter.
ONLY_ADAPTERS = {"HAL_DISABLE": "portable,nvidia.triton_pdl,nvidia.triton_pdl_invariant"}
# A platform, a name, how the machine differs from a full install, each call with the kernels that lead for it,
# and some kernels' reasons.
SCENARIOS = [
    (
        "nvidia:sm90",
        "full",
        {},
        [
            (mhc(32), "nvidia.trtllm_fused"),
            (mhc(128), "nvidia.trtllm_composed"),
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
            (grouped(), "nvidia.deep_gemm_bf16"),
            (grouped(dtype="float8_e4m3fn"), "nvidia.deep_gemm_fp8"),
            (logits(), "nvidia.deep_gemm", "nvidia.deep_gemm_fp4_api"),
            (PACKED, "nvidia.flash_mla"),
            (ONLY_COMPRESSED, "nvidia.flash_mla_bf16"),
        ],
        {},
    ),
    (
        "nvidia:sm100",
        "Blackwell",
        ONLY_ADAPTERS,
        [
            (block_gemm(), "nvidia.flashinfer_groupwise", "reference"),
            (block_gemm(M=4, out_dtype="float16"), "nvidia.flashinfer_groupwise"),
            (block_gemm(power_of_two=True), "nvidia.deep_gemm", "nvidia.flashinfer_groupwise"),
            (block_gemm(N=192), "reference"),
        ],
        {"nvidia.deep_gemm": "needs power_of_two=True"},
    ),
    (
        "nvidia:sm90",
        "newer DeepGEMM, broken sgl-kernel",
        ONLY_ADAPTERS | {"STANDIN_NEWER": "deep_gemm", "STANDIN_BROKEN": "sgl_kernel"},
        [(logits(), "nvidia.deep_gemm_fp4_api"), (QUANT, "nvidia.flashinfer")],
        {
            "nvidia.deep_gemm": "absent: deep_gemm has no fp8_paged_mqa_logits",
            "nvidia.sgl_kernel": "broken: importing sgl_kernel raised ImportError",
        },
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
        {"STANDIN_BROKEN": "trtllm_kernel"},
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
    (
        "rocm:gfx942",
        "full",
        {},
        [
            (mhc(4), "rocm.aiter"),
            (GEMM, "rocm.aiter"),
            (topk(), "rocm.sgl_kernel"),
            (topk(length=8192), "rocm.aiter"),
            (CAPPED_MLA, "rocm.aiter"),
            (FNUZ_MLA, "rocm.aiter"),
        ],
        {"rocm.aiter_tuned": "it is lossy"},
    ),
    (
        "rocm:gfx950",
        "decode step",
        ONLY_ADAPTERS,
        [
            (normed_mhc(1280), "rocm.aiter", "rocm.aiter_composed"),
            (normed_mhc(2048), "reference"),
            (NORM, "rocm.aiter"),
            (ADD_NORM, "rocm.aiter"),
            (SWIGLU, "rocm.aiter", "rocm.sgl_kernel"),
            (CLAMPED_SWIGLU, "rocm.aiter_clamped"),
            (QUANT, "rocm.aiter"),
            (block_gemm(), "rocm.aiter"),
            (block_gemm(**FNUZ), "reference"),
            (grouped(), "rocm.aiter"),
            (logits(page_size=1), "rocm.aiter"),
            (logits(), "reference"),
            (PACKED, "rocm.aiter_paged"),
            (ONLY_COMPRESSED, "rocm.aiter_paged", "rocm.aiter"),
        ],
        {},
    ),
    (
        "rocm:gfx950",
        "missing symbol",
        {"STANDIN_MISSING": "aiter.mhc_fused_post_pre,aiter.silu_and_mul"},
        [
            (mhc(4), "rocm.aiter_composed"),
            (FNUZ_MLA, OURS),
            (SWIGLU, "rocm.sgl_kernel"),
            (CLAMPED_SWIGLU, OURS),
        ],
        {"rocm.aiter": "absent: aiter.ops.mhc has no mhc_fused_post_pre"},
    ),
    (
        "rocm:gfx942",
        "broken",
        {"STANDIN_BROKEN": "aiter"},
        [(mhc(2), OURS), (topk(), "rocm.sgl_kernel"), (SWIGLU, "rocm.sgl_kernel"), (NORM, OURS)],
        {"rocm.aiter": "broken: importing aiter raised RuntimeError"},
    ),
    (
        "rocm:gfx942",
        "no library",
        {"installed": False},
        [(mhc(2), OURS)],
        {"rocm.aiter": "absent: aiter is not installed"},
    ),
    (
        "rocm:gfx942",
        "asyncio",
        {"variants": ["asyncio_aiter"]},
        [(GEMM, OURS)],
        {"rocm.aiter": "absent: `import aiter` finds PyPI's unrelated asyncio library"},
    ),
    (
        "rocm:gfx942",
        "Hygon's aiter",
        {"variants": ["../hcu"], "STANDIN_ARCH": "gfx936"},
        [(GEMM, OURS)],
        {"rocm.aiter": "absent: `import aiter` finds Hygon's fork"},
    ),
    (
        "hcu:gfx936",
        "full",
        {},
        [
            (topk(), "hcu.lightop"),
            (topk(1024), "hcu.lightop"),
            (topk(384), "hcu.sgl_kernel"),
            (topk(2048, 3000), OURS),
            (topk(384, 8192), OURS),
            (mhc(4), "hcu.aiter"),
            (MLA, "hcu.flash_mla"),
        ],
        {},
    ),
    (
        "hcu:gfx938",
        "decode step",
        ONLY_ADAPTERS,
        [
            (NORM, "hcu.lightop"),
            (ADD_NORM, "hcu.lightop"),
            (SWIGLU, "hcu.lightop", "hcu.sgl_kernel"),
            (CLAMPED_SWIGLU, "reference"),
            (QUANT, "hcu.lightop"),
            (block_gemm(), "reference"),
            (block_gemm("transposed"), "hcu.lightop"),
            (logits(), "hcu.lightop"),
            (PACKED, "hcu.flash_mla"),
            (ONLY_COMPRESSED, "hcu.flash_mla_prefill"),
        ],
        {},
    ),
    (
        "hcu:gfx946",
        "flat LightOp",
        {"variants": ["lightop_flat"]},
        [(topk(1024), "hcu.sgl_kernel"), (topk(), "hcu.lightop"), (SWIGLU, "hcu.sgl_kernel")],
        {"hcu.lightop": "this build refuses k=1024"},
    ),
    (
        "hcu:gfx938",
        "missing symbol",
        {"STANDIN_MISSING": "lightop.topk_transform_512,lightop.rms_norm,aiter.mhc_pre,boltops.mhc_post_fwd"},
        [(topk(), "hcu.sgl_kernel"), (mhc(4), "hcu.boltops"), (NORM, OURS)],
        {"hcu.lightop": "absent: lightop has no topk_transform_512"},
    ),
    (
        "hcu:gfx928",
        "broken",
        {"STANDIN_BROKEN": "lightop"},
        [(topk(), "hcu.sgl_kernel"), (SWIGLU, "hcu.sgl_kernel")],
        {"hcu.lightop": "broken: importing lightop raised"},
    ),
    (
        "hcu:gfx926",
        "no library",
        {"installed": False},
        [(topk(), OURS)],
        {"hcu.sgl_kernel": "absent: sgl_kernel is not installed"},
    ),
    (
        "hcu:gfx92a",
        "AMD's aiter",
        {"variants": ["../rocm"], "STANDIN_ARCH": "gfx942"},
        [(mhc(2), OURS)],
        {"hcu.aiter": "absent: `import aiter` finds AMD's AITER"},
    ),
]
