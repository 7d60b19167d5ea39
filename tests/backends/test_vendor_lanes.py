"""Each vendor's adapters against its stand-in libraries: all there, a symbol missing, one broken, and none."""

import functools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import hal
from backends.rocm import attention as rocm_attention
from hal.backend import discovery
from hal.op.registry import registry
from hal.platforms.devices import parse_simulation
from hal.probe.coverage import smallest_sample
from tests.backends.scenarios import SCENARIOS
from tests.backends.scenarios.calls import mhc
from tests.support.helpers import ROOT, python, sample, script, write_files

STANDINS = ROOT / "tests" / "standins"
VERIFIED_ON = ["nvidia:sm90", "rocm:gfx942", "rocm:gfx950", "hcu:gfx936"]
# They need a layout or a dtype that no sample has. The scenarios below make such calls.
TRIED_ON_A_CALL = {
    ("indexer_logits", "rocm.aiter"),
    ("gemm_fp8_block", "hcu.lightop"),
    ("gemm_fp8_block", "rocm.aiter_shuffled_fnuz"),
    ("qkv_prepare", "hcu.lightop_plain_kv"),
    ("linear_fp8", "rocm.aiter"),
    ("linear_fp8", "rocm.aiter_shuffled"),
}
NEED_A_NEWER_RELEASE = {
    ("moe_route", "nvidia.sglang_grouped"),
    ("moe_route", "nvidia.flashinfer"),
    ("mhc_pre_delayed", "rocm.aiter"),
    ("mhc_post_pre_delayed", "rocm.aiter"),
    ("sparse_mla_decode", "rocm.aiter_v32"),
}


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
        "forked": True,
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
        and (op.name, kernel.id) not in NEED_A_NEWER_RELEASE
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
        import torch, ops, hal.probe.runner, tests.support.probing
        hal.probe.runner.run = tests.support.probing.run_here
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
    decode = functools.partial(rocm_attention.dense_decode, out=torch.empty(2, 1, 16, 512))
    sample("mla_decode", B=2, tokens=64, max_splits=max_splits).pass_to(decode, lib)
    assert asked["num_kv_splits"] == max_splits
    assert asked["num_kv_splits_indptr"].tolist() == [0, max_splits, 2 * max_splits]
    assert discovery.find_kernel(registry["mla_decode"], "rocm.aiter").determinism == "none"
