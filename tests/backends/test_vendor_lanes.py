"""Each vendor's adapters against its stand-in libraries: all there, a symbol missing, one broken, and none."""

import json
import shutil
from types import SimpleNamespace

import pytest

import hal
from backends.rocm import mla as rocm_mla
from hal import discovery
from hal.definition import META, registry
from hal.platforms import parse_simulation
from hal.probe.trial import smallest_sample
from tests.support.helpers import ROOT, python, sample, script, write_files

STANDINS = ROOT / "tests" / "standins"
VERIFIED_ON = ["nvidia:sm90", "rocm:gfx942", "rocm:gfx950", "hcu:gfx936"]
# They need a layout that no sample has. The scenarios below make such calls.
TRIED_ON_A_CALL = {("indexer_logits", "rocm.aiter"), ("gemm_fp8_block", "hcu.lightop")}


def lane(platform, *values):
    return pytest.param(
        platform,
        *values,
        marks=pytest.mark.lane(platform.partition(":")[0]),
        id=f"{platform}-{values[0] if values else ''}",
    )


def machine(platform, *variants, installed=True, **variables):
    vendor, _, arch = platform.partition(":")
    folders = [
        *(STANDINS / "variants" / name for name in variants),
        STANDINS / "common",
        *[STANDINS / vendor] * installed,
    ]
    return {
        "path": [*folders, STANDINS / "hide"],
        "HAL_SIMULATE": platform,
        "STANDIN_ARCH": arch,
        "TRITON_INTERPRET": "1",
        "STANDIN_QUICK_TRITON": None if "triton" in variables.get("HAL_DISABLE", "").split(",") else "1",
        **variables,
    }


def adapters_to_verify(platform):
    where = parse_simulation(platform)
    return [
        f"{kernel.op}={kernel.id}"
        for op in registry.values()
        for kernel in discovery.kernels_of(op)
        if kernel.id.startswith(where.vendor)
        and not kernel.unsupported_on(where)
        and "triton" not in kernel.libraries
        and (smallest_sample(op, kernel, where) or (op.name, kernel.id) not in TRIED_ON_A_CALL)
    ]


@pytest.mark.parametrize("platform", [lane(platform) for platform in VERIFIED_ON])
def test_every_adapter_passes_hal_verify(platform):
    vendor, adapters = platform.partition(":")[0], adapters_to_verify(platform)
    assert len(adapters) >= 11
    options = "--kernel", vendor, "--require", ",".join(adapters), "--json"
    report = json.loads(python("-m", "hal", "verify", *options, **machine(platform, HAL_DISABLE="triton")).stdout)
    assert {f"{kernel['op']}={kernel['id']}" for kernel in report["kernels"] if kernel["outcome"] == "passed"} == set(
        adapters
    )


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


def serve(platform, calls, variants=(), probe="here", **differences):
    arguments = "-m", "tests.backends.lane_process", json.dumps(calls), probe
    done = python(*arguments, **machine(platform, *variants, **differences))
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(("platform", "name", "differences", "served", "reasons"), [lane(*row) for row in SCENARIOS])
def test_the_expected_kernel_serves(platform, name, differences, served, reasons):
    probe = "in a child" if name == "broken" else "here"  # `hal verify`, above, has the child try a full install.
    found = serve(platform, [call for call, *_ in served], probe=probe, **differences)
    expected = [kernels for _, *kernels in served]
    assert [order[: len(kernels)] for order, kernels in zip(found["order"], expected, strict=True)] == expected
    for kernel, start in reasons.items():
        assert next(by_kernel[kernel] for by_kernel in found["reasons"] if kernel in by_kernel).startswith(start)


@pytest.mark.parametrize("vendor", [lane(vendor) for vendor in ("nvidia", "rocm", "hcu")])
def test_no_adapter_escapes_the_stand_ins(vendor):
    verified = {adapter for platform in VERIFIED_ON for adapter in adapters_to_verify(platform)}
    served = {f"{call[0]}={kernel}" for *_, calls, _ in SCENARIOS for call, *kernels in calls for kernel in kernels}
    adapters = {
        f"{op.name}={kernel.id}"
        for op in registry.values()
        for kernel in discovery.kernels_of(op)
        if kernel.id.startswith(vendor) and kernel.simulable and set(kernel.libraries) - {"triton", "backends"}
    }
    assert adapters and adapters - verified - served == set()


@pytest.mark.parametrize(
    ("platform", "slower"),
    [
        lane("rocm:gfx950", ["grouped_gemm=rocm.aiter"]),
        lane("hcu:gfx938", ["add_rms_norm=hcu.lightop", "gemm_bf16_fp32=hcu.blas"]),
    ],
)
def test_only_adapters_known_to_be_slower_rank_below_our_kernels(platform, slower):
    where, found = parse_simulation(platform), []
    for op in registry.values():
        call = op.build(op.contract.samples[0], META)
        ours = discovery.find_kernel(op, OURS).priority_for(where, call)
        vendors = [kernel for kernel in discovery.kernels_of(op) if kernel.id.startswith(where.vendor)]
        found += [f"{op.name}={kernel.id}" for kernel in vendors if kernel.priority_for(where, call) <= ours]
    assert sorted(found) == slower


@pytest.mark.lane("nvidia")
def test_the_allinone_leads_the_composed_path_up_to_32_tokens():
    found = serve("nvidia:sm90", [mhc(32), mhc(33)], HAL_DISABLE="nvidia.trtllm_fused,triton")
    assert [order[0] for order in found["order"]] == ["nvidia.trtllm_allinone", "nvidia.trtllm_composed"]


@pytest.mark.lane("nvidia")
def test_tensorrt_llm_serves_when_trtllm_kernel_ends_the_process(tmp_path):
    shutil.copytree(STANDINS / "nvidia" / "trtllm_kernel", tmp_path / "tensorrt_llm")
    write_files(tmp_path, trtllm_kernel="import os; os._exit(127)")
    found = serve("nvidia:sm90", [mhc(4)], variants=[tmp_path], probe="in a child", HAL_DISABLE="triton")
    assert found["order"][0][0] == "nvidia.trtllm_fused"
    assert {"tensorrt_llm", "trtllm_kernel"} & set(found["modules"]) == {"tensorrt_llm"}


@pytest.mark.lane("nvidia")
def test_a_disabled_library_is_never_imported():
    calls = [mhc(tokens) for tokens in (1, 32, 33, 128)]
    found = serve("nvidia:sm90", calls, probe="in a child", HAL_DISABLE="deep_gemm,triton")
    assert all(order[0].startswith("nvidia.trtllm") for order in found["order"])
    assert not {"deep_gemm", "triton"} & set(found["modules"])


@pytest.mark.parametrize("platform", [lane(platform) for platform in ["rocm:gfx942", "hcu:gfx936"]])
def test_the_tuned_gemm_rounds_only_after_opting_in(platform):
    source = """
        import torch, ops
        ones = torch.ones(2, 257, dtype=torch.bfloat16)
        print([ops.gemm_bf16_fp32(ones, ones, lossy=lossy).unique().item() for lossy in (None, True)])
    """
    assert script(source, **machine(platform)) == [257.0, 256.0]


@pytest.mark.lane("rocm")
@pytest.mark.parametrize("max_splits", [1, 3])
def test_aiter_is_held_to_max_splits(max_splits):
    asked = {}
    lib = SimpleNamespace(
        platform=hal.Platform("rocm", "gfx942", cores=304), decode=lambda *_, **options: asked.update(options)
    )
    sample("mla_decode", B=2, tokens=64, max_splits=max_splits).pass_to(rocm_mla.decode, lib)
    assert asked["num_kv_splits"] == max_splits
    assert asked["num_kv_splits_indptr"].tolist() == [0, max_splits, 2 * max_splits]
    assert discovery.find_kernel(registry["mla_decode"], "rocm.aiter").determinism == "none"
