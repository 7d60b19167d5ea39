"""What the ROCm and Hygon adapters must do beyond giving right results on one call."""

import json
from types import ModuleType

import pytest
import torch

import hal
from backends.rocm import _tables
from backends.rocm._builds import release
from hal.backend import discovery
from hal.op.inputs import META
from hal.op.packed import find_format
from hal.op.registry import registry
from hal.platforms.devices import parse_simulation
from tests.backends.scenarios.calls import GEMM
from tests.backends.test_vendor_lanes import STANDINS, TRIED_ON_A_CALL, lane, machine, serve
from tests.support.helpers import python, script

TRUNCATING_MHC = {f"{op}=aiter" for op in ("mhc_pre", "mhc_post", "mhc_post_pre", "hc_head")}
TRUNCATING_ROWS = {"rms_norm=aiter", "add_rms_norm=aiter", "swiglu=aiter", "swiglu=aiter_clamped"}


@pytest.mark.parametrize("platform", [lane("rocm:gfx950"), lane("hcu:gfx938")])
def test_no_adapter_waits_for_the_gpu_or_keeps_a_tensor(platform):
    """Either would break graph capture, and what is kept would be shared between streams."""
    found = json.loads(
        python("-m", "tests.backends.hip_process", **machine(platform, STANDIN_NEWER="aiter")).stdout.splitlines()[-1]
    )
    assert len(found) >= 20
    assert {name: faults for name, faults in found.items() if faults} == {}
    assert {tuple(name.split("=")) for name, faults in found.items() if faults is None} <= TRIED_ON_A_CALL


@pytest.mark.parametrize(
    ("platform", "truncating"),
    [
        pytest.param("rocm:gfx942", {*TRUNCATING_MHC, *TRUNCATING_ROWS, "mhc_post_pre=aiter_composed"}, id="gfx942"),
        pytest.param("rocm:gfx950", set(), id="gfx950"),
        pytest.param("hcu:gfx936", TRUNCATING_MHC, id="gfx936"),
    ],
)
def test_a_kernel_that_truncates_is_lossy(platform, truncating):
    where = parse_simulation(platform)
    lossy = {
        f"{op.name}={kernel.id.partition('.')[2]}"
        for op in registry.values()
        for kernel in discovery.kernels_of(op, where)
        if kernel.is_lossy(where, op.build({}, META))
    }
    assert lossy == {
        *truncating,
        "gemm_bf16_fp32=aiter_tuned",
        f"moe_route={'aiter' if where.vendor == 'rocm' else 'lightop'}",
    }


@pytest.mark.parametrize("platform", [lane("rocm:gfx942"), lane("hcu:gfx928")])
def test_the_residual_of_a_whole_model_shrinks_only_after_opting_in(platform):
    source = """
        import torch, hal, ops
        from hal.probe import runner
        from tests.support.probing import run_here
        runner.run = run_here

        def error():
            torch.manual_seed(0)
            exact = streams = torch.randn(2, 4, 2048).bfloat16()
            for _ in range(86):
                x, post = torch.randn(2, 2048).bfloat16() / 8, torch.rand(2, 4)
                comb = (torch.eye(4) * 0.96 + 0.01).repeat(2, 1, 1)
                streams = ops.mhc_post(x, streams, post, comb)
                exact = post[..., None] * x[:, None] + comb @ exact.float()
            return ((streams - exact).norm() / exact.norm()).item()

        by_default = error()
        with hal.policy(lossy={"mhc_post"}):
            print([by_default, error()])
    """
    by_default, opted_in = script(source, **machine(platform, HAL_DISABLE="triton"))
    assert by_default < 0.02 < 0.08 < opted_in


@pytest.mark.parametrize(
    ("version", "included"),
    [
        ("0.1.14", (0, 1, 14)),
        ("0.1.14.post1.dev3+g1a2b3c", (0, 1, 14)),
        ("0.1.14.dev27+g1a2b3c", (0, 1, 13)),
        ("0.1.15rc0", (0, 1, 14)),
        ("0.1.dev1+g1a2b3c", ()),
        (None, ()),
    ],
)
def test_a_build_counts_as_the_last_release_that_it_includes(version, included):
    aiter = ModuleType("aiter")
    aiter.__version__ = version
    assert release(aiter) == included


@pytest.mark.lane("rocm")
def test_the_reason_names_the_folder_that_aiter_could_not_make(tmp_path):
    (tmp_path / "aiter_configs").touch()
    found = serve("rocm:gfx942", [GEMM], STANDIN_TEMP=tmp_path, HAL_DISABLE="triton")
    assert found["order"] == [["reference"]]
    assert "aiter_configs" in found["reasons"][0]["rocm.aiter_triton"]


def test_e4m3fn_weights_keep_their_values_as_fnuz_with_doubled_scales():
    weight_format = find_format("rocm.shuffled_fnuz")
    every_byte = torch.arange(256, dtype=torch.uint8).view(16, 16).view(torch.float8_e4m3fn)  # One tile.
    finite = every_byte.float().nan_to_num(0).to(torch.float8_e4m3fn)
    scale = find_format("rocm.doubled").packed(torch.tensor([[0.25]]).to(torch.float8_e8m0fnu))
    assert torch.equal(weight_format.packed(finite).data.float() * scale.data, finite.float() / 4)
    assert weight_format.holds(finite) and not weight_format.holds(every_byte[:8])
    assert not weight_format.holds(every_byte[8:])


@pytest.mark.parametrize("name", ["shuffled", "shuffled_fnuz", "shuffled_gate_up", "shuffled_gate_up_scales"])
def test_shuffling_allocates_only_its_result(name):
    weight, weight_format = torch.ones(4, 256, 512).to(torch.float8_e4m3fn), find_format(f"rocm.{name}")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        weight_format.packed(weight)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < 1.01 * weight.nbytes


def test_aiters_tables_are_read_for_this_gpu_and_from_where_it_reads_them(monkeypatch, tmp_path):
    def tuned(arch, sms, *shape):
        _tables._read.cache_clear()
        return bool(_tables.SHUFFLED_BLOCK_GEMM.row_counts(hal.Platform("rocm", arch, cores=sms), *shape))

    monkeypatch.syspath_prepend(STANDINS / "rocm")
    assert tuned("gfx950", 80, 256, 384) and not tuned("gfx950", 8, 256, 384) and not tuned("gfx942", 80, 256, 384)
    (tmp_path / "own.csv").write_text("cu_num,M,N,K\n8,1,64,128\n8,2")
    monkeypatch.setenv(_tables.SHUFFLED_BLOCK_GEMM.variable, f"{tmp_path}/own.csv:{tmp_path}/missing.csv")
    assert tuned("gfx950", 8, 64, 128) and not tuned("gfx950", 80, 256, 384)
    _tables._read.cache_clear()


@pytest.mark.lane("rocm")
def test_shuffled_pages_give_what_plain_ones_do_and_no_call_is_left_to_the_reference():
    source = """
        import json, torch, hal, ops
        from hal.probe import runner
        from tests.support.helpers import sample, with_padded_pages
        from tests.support.probing import run_here
        runner.run = run_here

        fp8, pages = "float8_e4m3fnuz", {"page_size": 32}
        read = sample("indexer_logits", M=2, heads=32, tokens=50, P=2, dtype=fp8, **pages).values
        (packed,) = hal.pack("indexer_logits", [2, 4096], **read).values()
        caches = packed.holding(with_padded_pages(packed.data)), read["k_cache"]
        table, served = read["page_table"], []

        def on_both(op, name, **values):
            served.append(hal.explain(op, **values | {name: caches[0]}).chosen)
            return [ops.call(op, **values | {name: cache}) for cache in caches]

        write = sample("indexer_cache_write", M=2, dtype=fp8, **pages).values
        on_both("indexer_cache_write", "k_cache", **write | {"slots": table[0] * 32 + 17})
        pool = sample("compress_kv", M=2, d=128, cache_kind="indexer", **pages).values
        on_both("compress_kv", "cache", **pool | {"slots": table[1].long() * 32 + 3})
        assert torch.equal(caches[0].unpack(), caches[1]) and not torch.equal(packed.unpack(), caches[1])
        offsets = torch.tensor([0, 50, 100], dtype=torch.int32)
        keys = on_both("indexer_cache_gather", "k_cache", page_table=table, offsets=offsets, count=100)
        assert torch.equal(*(values.view(torch.uint8) for values, _ in keys))
        ours, plain = on_both("indexer_logits", "k_cache", **read)
        with hal.policy(force={"indexer_logits": "rocm.aiter_shuffled"}):
            torch.testing.assert_close(ops.indexer_logits(**read | {"k_cache": caches[0]}), plain, rtol=1e-4, atol=1e-3)
        assert torch.equal(ours, plain)
        print(json.dumps([packed.format, *served]))
    """
    assert script(source, **machine("rocm:gfx942")) == ["rocm.shuffled_pages", *["rocm.triton_shuffled"] * 4]
