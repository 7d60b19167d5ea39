"""The rocm lane's machines."""

from tests.backends.scenarios.calls import (
    ADD_NORM,
    CAPPED_MLA,
    CLAMPED_SWIGLU,
    FNUZ,
    FNUZ_MLA,
    GATED,
    GEMM,
    NORM,
    NORMED,
    ONLY_ADAPTERS,
    ONLY_COMPRESSED,
    OURS,
    PACKED,
    QUANT,
    SWIGLU,
    TUNED_GEMM,
    V4_ROUTE,
    WHOLE_TILES,
    WHOLE_TILES_OF_A_POOL,
    block_gemm,
    eight_heads,
    experts,
    grouped,
    linear,
    logits,
    mhc,
    normed_mhc,
    packed,
    topk,
)

SHUFFLED, AS_FNUZ = ("shuffled", "float32"), ("shuffled_fnuz", "doubled")


def shuffled(call, formats=SHUFFLED):
    names = {"gemm_fp8_block": ["b", "b_scale"], "linear_fp8": ["weight", "scale"]}
    names["fused_moe"] = ["w13", "w13_scale", "w2", "w2_scale"]
    return packed(call, "rocm", **dict(zip(names[call[0]], formats * 2, strict=False)))


def mxfp4(**case):
    formats = {"w13": "shuffled_gate_up", "w13_scale": "shuffled_gate_up_scales", "w2_scale": "shuffled_scales"}
    return packed(experts(**{"H": 512, "I": 256, "w_dtype": "int8", **case}), "rocm", w2="shuffled", **formats)


SCENARIOS = [
    (
        "rocm:gfx942",
        "full",
        {},
        [
            (mhc(4), OURS),
            (NORM, OURS),
            (("rms_norm", {"M": 4, "H": 64, "dtype": "float16"}), "rocm.aiter"),
            (SWIGLU, "rocm.sgl_kernel", OURS),
            (GEMM, "rocm.aiter_triton", OURS),
            (topk(), "rocm.sgl_kernel"),
            (topk(length=8192), OURS, "rocm.aiter"),
        ],
        dict.fromkeys(["rocm.aiter", "rocm.aiter_composed", "rocm.aiter_tuned"], "it is lossy"),
    ),
    (
        "rocm:gfx942",
        "0.1.14, lossy",
        ONLY_ADAPTERS | {"STANDIN_AITER": "0.1.14", "HAL_LOSSY": "mhc_post_pre,swiglu"},
        [
            (grouped(), "reference"),
            (mhc(4), "rocm.aiter_composed"),
            (normed_mhc(1280), "reference"),
            (CLAMPED_SWIGLU, "rocm.aiter_clamped"),
            (eight_heads(), "rocm.aiter"),
            (eight_heads("float8_e4m3fnuz"), "reference"),
            (CAPPED_MLA, "rocm.aiter"),
            (FNUZ_MLA, "rocm.aiter"),
        ],
        {"rocm.aiter": "absent: "},
    ),
    (
        "rocm:gfx950",
        "before 0.1.14",
        ONLY_ADAPTERS | {"STANDIN_AITER": "0.1.13.post1"},
        [
            (eight_heads(), "reference"),
            (CAPPED_MLA, "rocm.aiter"),
            (CLAMPED_SWIGLU, "reference"),
            (topk(), "rocm.sgl_kernel"),
        ],
        {"rocm.aiter": "this build refuses heads=8"},
    ),
    (
        "rocm:gfx950",
        "0.1.19",
        ONLY_ADAPTERS | {"STANDIN_AITER": "0.1.19"},
        [
            (PACKED, "reference"),
            (WHOLE_TILES_OF_A_POOL, "rocm.aiter"),
            (grouped(), "rocm.aiter"),
            (mxfp4(), "reference"),
        ],
        {"rocm.aiter_paged": "absent: ", "rocm.aiter_mxfp4": "absent: "},
    ),
    (
        "rocm:gfx950",
        "decode step",
        ONLY_ADAPTERS | {"STANDIN_NEWER": "aiter", "HAL_LOSSY": "gemm_bf16_fp32,moe_route"},
        [
            (TUNED_GEMM, "rocm.aiter_tuned", "rocm.aiter_triton", "rocm.aiter"),
            (eight_heads("float8_e4m3fn"), "rocm.aiter"),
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
            (WHOLE_TILES, "rocm.aiter_paged"),
            (WHOLE_TILES_OF_A_POOL, "rocm.aiter_paged", "rocm.aiter"),
            (mxfp4(limit=1.0, has_addend=True, id_dtype="int64"), "rocm.aiter_mxfp4"),
            (mxfp4(M=5), "reference"),
            (mxfp4(E=4), "reference"),
            (shuffled(experts()), "rocm.aiter_shuffled"),
            (shuffled(experts(limit=1.0)), "reference"),
            (linear(**GATED), "rocm.aiter"),
            (shuffled(linear()), "rocm.aiter_shuffled"),
            (shuffled(linear(**NORMED)), "rocm.aiter_shuffled"),
            (shuffled(linear(**GATED)), "rocm.aiter_shuffled"),
            (shuffled(linear(fp8_activations=False)), "reference"),
            (V4_ROUTE, "rocm.aiter"),
        ],
        {},
    ),
    (
        "rocm:gfx942",
        "V4's weights",
        ONLY_ADAPTERS,
        [
            (shuffled(block_gemm(b_dtype="float8_e4m3fn", **FNUZ), AS_FNUZ), "rocm.aiter_shuffled_fnuz"),
            (shuffled(linear(**NORMED), AS_FNUZ), "rocm.aiter_shuffled_fnuz"),
            (shuffled(linear()), "reference"),
            (shuffled(linear(weight_dtype="float8_e4m3fnuz")), "rocm.aiter_shuffled"),
            (shuffled(experts(scale_dtype="float8_e8m0fnu", ragged=False), AS_FNUZ), "rocm.aiter_shuffled_fnuz"),
            (V4_ROUTE, "reference"),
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
]
