"""What the lanes' scenarios cannot show of NVIDIA's adapters, against the stand-ins in this process."""

import sys

import pytest
import torch

import hal
import ops
from backends.nvidia.runtime.deep_gemm import UE8M0, scales_for_gemm
from hal.backend.discovery import find_kernel
from hal.op.inputs import META
from hal.op.registry import registry
from hal.platforms.devices import parse_simulation
from ops.attention.sparse import V32
from tests.support.helpers import ROOT, assert_meets_contract, explain, pages_apart, reasons, run, sample
from tests.support.probing import run_here

pytestmark = pytest.mark.lane("nvidia")
LIBRARIES = "standin_kit", "flashinfer", "deep_gemm", "flash_mla", "humming", "sglang"


@pytest.fixture
def machine(monkeypatch):
    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] in LIBRARIES]

    def set_up(arch, *disabled):
        monkeypatch.setenv("HAL_SIMULATE", f"nvidia:{arch}")
        monkeypatch.setenv("STANDIN_ARCH", arch)
        monkeypatch.setenv("HAL_DISABLE", ",".join(disabled))

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    for folder in ("common", "nvidia"):
        monkeypatch.syspath_prepend(ROOT / "tests" / "standins" / folder)
    monkeypatch.setattr("hal.probe.runner.run", run_here)
    yield set_up
    for name in loaded():
        del sys.modules[name]


@pytest.mark.parametrize("arch", ["sm90", "sm89"])
def test_top_k_is_right_while_another_stream_uses_flashinfers_scratch(machine, arch):
    machine(arch, "triton")
    call = sample("topk_transform", M=2, L=40_000, k=64)
    assert explain(call).chosen == "nvidia.flashinfer"
    sys.modules["flashinfer.topk"].shared_row_states[:64] = 1
    assert_meets_contract(call)


@pytest.mark.parametrize(("arch", "is_packed"), [("sm90", False), ("sm100", True), ("sm120", True)])
def test_scales_are_packed_once_where_deep_gemm_would_pack_them_at_every_call(machine, arch, is_packed):
    machine(arch, "triton", "flashinfer")
    values = sample("gemm_fp8_block", M=3, N=256, K=640, power_of_two=True).values
    weights = hal.pack("gemm_fp8_block", [1, 4096], **values)
    assert weights["b"] is values["b"] and isinstance(weights["b_scale"], hal.PackedWeight) == is_packed
    assert hal.explain("gemm_fp8_block", **values | weights).chosen == "nvidia.deep_gemm" + "_packed" * is_packed
    assert torch.equal(ops.gemm_fp8_block(**values | weights), ops.gemm_fp8_block(**values))


def test_packed_scales_have_deep_gemms_bytes_and_lose_nothing():
    scales = torch.tensor([[1.0, 2.0, 0.25, 0.0, 4.0], [3.0, -2.0, 1.0, 1.0, 0.5]])
    packed = UE8M0["b_scale"].packed(scales)
    words = scales_for_gemm(packed)
    assert (words.shape, words.stride()) == ((256, 2), (1, 256))
    exponents = words.contiguous().view(torch.uint8)
    assert exponents[:128].unique(dim=0).tolist() == [[127, 128, 125, 0, 129, 0, 0, 0]]
    assert exponents[128:].unique(dim=0).tolist() == [[255, 255, 127, 127, 126, 0, 0, 0]]
    assert torch.equal(packed.unpack(), scales)


def test_flash_mla_takes_a_long_prefill_in_several_calls(machine, monkeypatch, tmp_path):
    machine("sm90", "triton")
    long = registry["sparse_mla_decode"].build({"M": 20_000, "heads": 64}, META)
    assert find_kernel(long.op, "nvidia.flash_mla").refusal(parse_simulation("nvidia:sm90"), long) is None
    monkeypatch.setattr("backends.nvidia.attention.libraries.ROWS_A_CALL", 2)
    call = sample("sparse_mla_decode", M=5, heads=20, W=30, C=9, ragged=True)
    assert_meets_contract(call)
    monkeypatch.setenv("STANDIN_CALLS", str(tmp_path / "calls"))
    run(call)
    assert (tmp_path / "calls").read_text().count("flash_mla_with_kvcache") == 3


@pytest.mark.parametrize(("power_of_two", "chosen"), [(True, "nvidia.flash_mla"), (False, "reference")])
def test_on_sm100_flash_mla_takes_f32_scales_only_if_they_are_powers_of_two(machine, power_of_two, chosen):
    machine("sm100", "triton")
    call = sample("sparse_mla_decode", **V32 | {"M": 3, "W": 30, "power_of_two": power_of_two})
    why = explain(call)
    assert why.chosen == chosen, reasons(why)
    assert power_of_two or "power_of_two=True" in reasons(why)["nvidia.flash_mla"]
    assert_meets_contract(call)


@pytest.mark.parametrize(("multiple", "chosen"), [(576, "nvidia.flash_mla"), (16, "reference")])
def test_on_sm100_flash_mla_takes_only_pages_a_multiple_of_576_bytes_apart(machine, multiple, chosen):
    machine("sm100", "triton")
    call = sample("sparse_mla_decode", M=3, heads=64, W=30, C=9, ragged=True)
    caches = {name: pages_apart(call.values[name], multiple) for name in ("window_cache", "compressed_cache")}
    call = call.op.checked(call.values | caches)
    why = explain(call)
    assert why.chosen == chosen, reasons(why)
    assert chosen != "reference" or "576 bytes" in reasons(why)["nvidia.flash_mla"]
    assert_meets_contract(call)


def mxfp4_experts():
    return sample("fused_moe", M=2, E=2, H=128, I=128, k=1, w_dtype="int8", limit=10.0, fp8_activations=True).values


def format_of(weights):
    return getattr(weights["w2_scale"], "format", None)


def test_experts_are_packed_for_humming_only_where_it_leads_at_every_row_count(machine, monkeypatch):
    machine("sm90")
    monkeypatch.setattr("hal.probe.prober.awaits_trial", lambda *_: False)  # They take minutes in the interpreter.
    monkeypatch.setattr("hal.probe.prober.load", lambda *_: {})
    values = mxfp4_experts()
    assert [format_of(hal.pack("fused_moe", rows, **values)) for rows in (1, [1, 8192])] == [None, None]
    assert format_of(hal.pack("fused_moe", [4096, 8192], **values)) == "nvidia.humming_w4a8_scale"


@pytest.mark.parametrize(("codes", "is_held"), [((110, 121), True), ((109, 121), False), ((255, 255), False)])
def test_scales_that_humming_would_round_are_not_packed_for_its_fp8_kernel(machine, codes, is_held):
    machine("sm90", "portable", "nvidia.triton_pdl", "nvidia.triton_pdl_invariant", "flashinfer")
    values = mxfp4_experts()
    values["w2_scale"].view(torch.uint8)[1, 5] = torch.tensor(codes * 2)
    values["w2_scale"].view(torch.uint8)[1, 6] -= 40  # Each row has a range of its own.
    weights = hal.pack("fused_moe", 1, **values)
    assert format_of(weights) == f"nvidia.humming_{'w4a8' if is_held else 'w4a16'}_scale"
    for name, weight in weights.items():
        assert torch.equal(weight.unpack().view(torch.uint8), values[name].view(torch.uint8))


def test_a_start_imports_no_engine(machine):
    machine("sm90", "triton")
    hal.prepare(["rope", "moe_route", "qkv_prepare", "swiglu_quant", "fused_moe"], "cpu")
    hal.freeze()
    assert not {"sglang", "vllm", "humming", "flashinfer"} & set(sys.modules)
