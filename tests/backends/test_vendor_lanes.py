"""Each vendor's adapters against its stand-in libraries: all there, a symbol missing, one broken, and none."""

import json
import shutil
from types import SimpleNamespace

import pytest

import hal
from backends.rocm import mla as rocm_mla
from hal import discovery
from hal.definition import registry
from hal.platforms import parse_simulation
from tests.support.helpers import ROOT, python, sample, script, write_files

STANDINS = ROOT / "tests" / "standins"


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
        **variables,
    }


@pytest.mark.parametrize(
    "platform", [lane(platform) for platform in ["nvidia:sm90", "rocm:gfx942", "rocm:gfx950", "hcu:gfx936"]]
)
def test_every_adapter_passes_hal_verify(platform):
    vendor = platform.partition(":")[0]
    adapters = [
        f"{kernel.op}={kernel.id}"
        for op in registry.values()
        for kernel in discovery.kernels_of(op)
        if kernel.id.startswith(vendor)
        and not kernel.unsupported_on(parse_simulation(platform))
        and "triton" not in kernel.libraries
    ]
    assert len(adapters) >= 11
    options = "--kernel", vendor, "--require", ",".join(adapters), "--json"
    report = json.loads(python("-m", "hal", "verify", *options, **machine(platform, HAL_DISABLE="triton")).stdout)
    assert {f"{kernel['op']}={kernel['id']}" for kernel in report["kernels"] if kernel["outcome"] == "passed"} == set(
        adapters
    )


SERVE = """
import json, sys
import hal
from hal.definition import registry
from tests.support.helpers import CPU, assert_meets_contract, explain, reasons, sample

calls = [sample(op, **case) for op, case in {calls}]
hal.prepare(dict.fromkeys(call.op.name for call in calls), CPU)
for call in calls:
    assert_meets_contract(call)
why = [explain(call) for call in calls]
order = [[c.kernel for c in w.eligible] for w in why]
modules = [name for name, module in sys.modules.items() if module is not None]
print(json.dumps({{"order": order, "reasons": [reasons(w) for w in why], "modules": modules}}))
"""


def mhc(tokens):
    return "mhc_post_pre", {"M": tokens, "H": 2048}


def topk(k=512, length=2048):
    return "topk_transform", {"M": 3, "L": length, "k": k, "ragged": True}


GEMM = "gemm_bf16_fp32", {"M": 2, "N": 64, "K": 256}
MLA = "mla_decode", {"B": 3, "tokens": 150, "ragged": True}
CAPPED_MLA = "mla_decode", {"B": 1, "tokens": 150, "max_splits": 2}
FNUZ_MLA = "mla_decode", {"B": 2, "tokens": 100, "dtype": "float8_e4m3fnuz"}
OURS = "portable.triton"
# A platform, a name, how the machine differs from a full install, who serves each call, and some kernels' reasons.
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
        "missing symbol",
        {"STANDIN_MISSING": "aiter.mhc_fused_post_pre"},
        [(mhc(4), "rocm.aiter_composed"), (FNUZ_MLA, OURS)],
        {"rocm.aiter": "absent: aiter.ops.mhc has no mhc_fused_post_pre"},
    ),
    (
        "rocm:gfx942",
        "broken",
        {"STANDIN_BROKEN": "aiter"},
        [(mhc(2), OURS), (topk(), "rocm.sgl_kernel")],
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
        "hcu:gfx946",
        "flat LightOp",
        {"variants": ["lightop_flat"]},
        [(topk(1024), "hcu.sgl_kernel"), (topk(), "hcu.lightop")],
        {"hcu.lightop": "this build refuses k=1024"},
    ),
    (
        "hcu:gfx938",
        "missing symbol",
        {"STANDIN_MISSING": "lightop.topk_transform_512,aiter.mhc_pre,boltops.mhc_post_fwd"},
        [(topk(), "hcu.sgl_kernel"), (mhc(4), "hcu.boltops")],
        {"hcu.lightop": "absent: lightop has no topk_transform_512"},
    ),
    (
        "hcu:gfx928",
        "broken",
        {"STANDIN_BROKEN": "lightop"},
        [(topk(), "hcu.sgl_kernel")],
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


def serve(platform, calls, variants=(), **differences):
    return script(SERVE.format(calls=calls), **machine(platform, *variants, **differences))


@pytest.mark.parametrize(("platform", "name", "differences", "served", "reasons"), [lane(*row) for row in SCENARIOS])
def test_the_expected_kernel_serves(platform, name, differences, served, reasons):
    found = serve(platform, [call for call, _ in served], **differences)
    assert [order[0] for order in found["order"]] == [kernel for _, kernel in served]
    for kernel, start in reasons.items():
        assert next(by_kernel[kernel] for by_kernel in found["reasons"] if kernel in by_kernel).startswith(start)


@pytest.mark.lane("nvidia")
def test_the_allinone_leads_the_composed_path_up_to_32_tokens():
    found = serve("nvidia:sm90", [mhc(32), mhc(33)], HAL_DISABLE="nvidia.trtllm_fused,triton")
    assert [order[0] for order in found["order"]] == ["nvidia.trtllm_allinone", "nvidia.trtllm_composed"]


@pytest.mark.lane("nvidia")
def test_tensorrt_llm_serves_when_trtllm_kernel_ends_the_process(tmp_path):
    shutil.copytree(STANDINS / "nvidia" / "trtllm_kernel", tmp_path / "tensorrt_llm")
    write_files(tmp_path, trtllm_kernel="import os; os._exit(127)")
    found = serve("nvidia:sm90", [mhc(4)], variants=[tmp_path], HAL_DISABLE="triton")
    assert found["order"][0][0] == "nvidia.trtllm_fused"
    assert {"tensorrt_llm", "trtllm_kernel"} & set(found["modules"]) == {"tensorrt_llm"}


@pytest.mark.lane("nvidia")
def test_a_disabled_library_is_never_imported():
    found = serve("nvidia:sm90", [mhc(tokens) for tokens in (1, 32, 33, 128)], HAL_DISABLE="deep_gemm,triton")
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
