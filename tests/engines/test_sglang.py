"""The published SGLang, routed through the entry point.

Where SGLang is installed whole and a GPU is visible, the same tests run its GPU kernels beside ours.
"""

import importlib
import json
import logging
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import hal
import ops
from hal.selection import lifecycle
from ops.integrations import sglang as plugin
from ops.integrations._engine import checking
from tests.support.helpers import python, script

HAS_GPU = torch.cuda.is_available()
ROWS = (1, 6, 40, 300) if HAS_GPU else (5,)

# Each call of sglang_calls, with the site that it reaches and the op that serves it.
CALLS = {
    "layer_hc_pre": ("DeepseekV4DecoderLayerBase.hc_pre", "mhc_pre"),
    "layer_hc_post": ("DeepseekV4DecoderLayerBase.hc_post", "mhc_post"),
    "layer_boundary": ("apply_mhc_post_pre_boundary", "mhc_post_pre"),
    "kernel_mhc_pre": ("mhc_pre", "mhc_pre"),
    "kernel_mhc_post": ("mhc_post", "mhc_post"),
    "kernel_mhc_post_pre": ("mhc_fused_post_pre", "mhc_post_pre"),
    "model_head": ("fused_hc_head", "hc_head"),
    "dspark_head": ("hc_head_torch", "hc_head"),
    "mtp_head": ("DeepseekV4ModelNextN.hc_head", "hc_head"),
    "topk_v1": ("topk_transform_paged", "topk_transform"),
    "topk_v2": ("topk_transform_paged_v2", "topk_transform"),
    "topk_torch": ("topk_transform_pytorch_vectorized", "topk_transform"),
    "topk_with_ties": ("topk_transform_pytorch_vectorized", "topk_transform"),
    "compressor_gemm": ("linear_bf16_fp32", "gemm_bf16_fp32"),
    "router_gemm": ("tiny_gemm_bf16", "gemm_bf16_fp32"),
    "fp8_linear": ("Fp8LinearMethod.apply", "linear_fp8"),
    "markov_triton": ("markov_greedy_step_triton", "markov_greedy_step"),
    "markov_torch": ("markov_greedy_step", "markov_greedy_step"),
    "norm": ("RMSNorm.forward", "rms_norm"),
    "add_norm": ("RMSNorm.forward", "add_rms_norm"),
    "activation": ("SiluAndMul.forward", "swiglu"),
    "clamped_activation": ("silu_and_mul_clamp", "swiglu"),
    "cache_write": ("fused_store_cache", "sparse_cache_write"),
}
SITES = {site.name: site for site in plugin.SITES}


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    """The plugin loaded as in a scheduler, with one rank."""
    # Without a GPU, SGLang's layer runs its torch and Triton code.
    portable = {"SGLANG_OPT_USE_TILELANG_MHC_PRE": "0", "SGLANG_OPT_DEEPGEMM_HC_PRENORM": "0"}
    with mock.patch.dict(os.environ, {"HAL_ROUTE": "all", **({} if HAS_GPU else portable)}):
        from sglang.srt.plugins import load_plugins

        load_plugins()
        from sglang.srt.distributed import parallel_state
        from sglang.srt.runtime_context import SpawnRanks, get_context, publish

        with get_context().override_server_args(device="cuda" if HAS_GPU else "cpu") as arguments:
            publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
            store = f"file://{tmp_path_factory.mktemp('ranks') / 'store'}"
            parallel_state.init_distributed_environment(1, 0, store, 0, "gloo")
            parallel_state.initialize_model_parallel()
            calls = importlib.import_module("tests.engines.sglang_calls")
            with mock.patch.object(calls.mhc, "is_gfx1250_supported", lambda: not HAS_GPU), torch.no_grad():
                yield calls
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()


@pytest.fixture(autouse=True)
def fresh_rows(shared_cache):
    torch.manual_seed(0)
    yield
    checking.reset()


@pytest.fixture
def check(monkeypatch, fresh_process):
    monkeypatch.setenv("HAL_ROUTE_CHECK", "1")


def spy_on(monkeypatch, op):
    spy = mock.Mock(wraps=getattr(ops, op))
    monkeypatch.setattr(ops, op, spy)
    return spy


def test_every_site_has_a_call():
    assert {site for site, _ in CALLS.values()} == set(SITES)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("name", CALLS)
def test_a_site_runs_our_op_and_agrees_with_sglangs_code(sglang, monkeypatch, name, rows):
    site, op = SITES[CALLS[name][0]], CALLS[name][1]
    call, portable = getattr(sglang, name)(rows)
    if name == "layer_hc_post" and not HAS_GPU:
        monkeypatch.setenv("SGLANG_OPT_USE_TILELANG_MHC_POST", "0")
    spy = spy_on(monkeypatch, op)
    if HAS_GPU or not portable:
        monkeypatch.setenv("HAL_ROUTE_CHECK", "1")
        call()
    else:
        checking.compare(f"{site.part}: {site.name}", call(), portable(), site.tolerance)
    (row,) = checking.report()
    print(row)
    assert (row.site, row.calls, row.passed) == (f"{site.part}: {site.name}", 1, True), row
    assert spy.call_count == 1 and op in site.ops


def with_result(change):
    return lambda op, *args, **kwargs: change(op(*args, **kwargs))


def with_argument(place, change):
    return lambda op, *args, **kwargs: op(*args[:place], change(args[place]), *args[place + 1 :], **kwargs)


def without(keyword):
    return lambda op, *args, **kwargs: op(*args, **{**kwargs, keyword: None})


def with_a_repeated_slot(op, *args, out, **kwargs):
    op(*args, out=out, **kwargs)
    out[0][0, 0] = out[0][0, 1]


FAULTS = {
    "comb comes back transposed": ("layer_hc_pre", with_result(lambda r: r._replace(comb=r.comb.mT))),
    "the norm is left out": ("layer_hc_pre", without("norm_weight")),
    "comb is read transposed": ("layer_hc_post", with_argument(3, lambda comb: comb.mT)),
    "the head has no base": ("model_head", with_argument(3, torch.zeros_like)),
    "the worst keys win": ("topk_torch", with_argument(0, torch.neg)),
    "the last key is not seen": ("topk_torch", with_argument(1, lambda lengths: lengths - 1)),
    "another request's pages": ("topk_with_ties", with_argument(2, lambda table: table.roll(1, 0))),
    "one key is listed twice": ("topk_torch", with_a_repeated_slot),
    "the GEMM rounds to bf16": ("compressor_gemm", with_result(lambda y: y.bfloat16().float())),
    "the Markov bias is left out": ("markov_triton", with_argument(2, torch.zeros_like)),
    "the norm has no weight": ("norm", with_argument(1, torch.ones_like)),
    "the residual is not updated": ("add_norm", lambda op, x, old, *a, **k: (op(x, old, *a, **k)[0], old)),
    "gate and up are swapped": ("activation", with_argument(0, lambda x: x.roll(x.shape[-1] // 2, -1))),
    "a NaN": ("activation", with_result(lambda y: y.index_fill(1, y.new_zeros(1).long(), torch.nan))),
    "keys go to the next slot": ("cache_write", with_argument(2, lambda slots: slots ^ 1)),
}
if HAS_GPU:
    FAULTS |= {
        "the fused boundary reads comb transposed": ("layer_boundary", with_argument(3, lambda comb: comb.mT)),
        "the worst keys win over v2's": ("topk_v2", with_argument(0, torch.neg)),
        "scales of other blocks": ("fp8_linear", with_argument(2, lambda scale: scale.roll(1, 1))),
        "no clamp": ("clamped_activation", without("limit")),
    }


@pytest.mark.parametrize("fault", FAULTS)
def test_checking_mode_catches_a_planted_fault(sglang, check, monkeypatch, caplog, fault):
    name, faulty = FAULTS[fault]
    site, op = CALLS[name]
    if not HAS_GPU:
        monkeypatch.setenv("SGLANG_OPT_USE_TILELANG_MHC_POST", "0")
        monkeypatch.setattr(sglang.dsv4.attn, "is_hip_runtime", lambda: True)  # Its store in Triton.
    call, sound = getattr(sglang, name)(5)[0], getattr(ops, op)
    call()
    assert [row.passed for row in checking.report()] == [True]
    monkeypatch.setattr(ops, op, lambda *args, **kwargs: faulty(sound, *args, **kwargs))
    call()
    assert [(row.calls, row.failures) for row in checking.report()] == [(2, 1)]
    assert f"{site} differs from the engine's own code" in caplog.text


def test_a_site_whose_own_code_raises_is_served_but_does_not_pass(sglang, check, monkeypatch, caplog):
    norm, x = sglang.norm_layer(), sglang.normal(2, sglang.H)
    norm._forward_method = mock.Mock(side_effect=ImportError("no kernel"))
    assert torch.equal(norm(x), ops.rms_norm(x, norm.weight))
    assert [row.passed for row in checking.report()] == [False] and "no kernel" in caplog.text


def test_nothing_is_compared_during_graph_capture(sglang, check, monkeypatch, caplog):
    monkeypatch.setattr("ops.integrations.sglang._site.is_capturing", lambda device: True)
    spy = spy_on(monkeypatch, "swiglu")
    sglang.activation(2)[0]()
    assert spy.called and not checking.report() and "--disable-cuda-graph" in caplog.text


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"var_hidden_size": 8}, "variance_size_override"),
        ({"cast_x_before_out_mul": True}, "cast_x_before_out_mul"),
        ({"fp32_residual": True}, "fp32_residual"),
        ({"override_orig_dtype": torch.float32}, "override_orig_dtype"),
    ],
)
def test_a_norm_of_another_kind_stays_stock_and_says_so_once(sglang, monkeypatch, caplog, options, reason):
    spy, x = spy_on(monkeypatch, "rms_norm"), sglang.normal(2, sglang.H)
    norm = sglang.norm_layer(force_native=True, **options)
    assert all(torch.equal(norm(x), norm.forward_native(x)) for _ in range(2))
    assert not spy.called and caplog.text.count(f"stays stock: the layer has {reason}") == 1


def test_a_subclass_with_its_own_formula_stays_stock(sglang, caplog):
    class Doubled(sglang.SiluAndMul):
        def forward_native(self, x):
            return 2 * super().forward_native(x)

        forward_cuda = forward_cpu = forward_native

    x = sglang.normal(2, 16)
    assert torch.equal(Doubled()(x), Doubled().forward_native(x)) and "Doubled has a forward" in caplog.text


def test_a_call_that_the_op_refuses_stays_stock_and_says_why(sglang, caplog):
    x, weight = sglang.normal(2, 64), sglang.normal(8, 64, dtype=torch.float32)
    assert torch.equal(sglang.compressor.linear_bf16_fp32(x, weight), x.float() @ weight.T)
    assert "linear_bf16_fp32 (gemm) stays stock: gemm_bf16_fp32: b" in caplog.text


def test_a_norm_with_its_own_epsilon_is_left_to_the_layer(sglang):
    norm, residual = sglang.RMSNorm(sglang.H, eps=1e-2), sglang.normal(2, 4, sglang.H)
    y, *_, is_fused = sglang.layer().hc_pre(residual, *sglang.mixing(), norm=norm)
    assert not is_fused and torch.equal(y, ops.mhc_pre(residual, *sglang.mixing()).layer_input)


def test_an_idle_rank_has_no_rows(sglang):
    for name in ("layer_hc_pre", "layer_hc_post", "layer_boundary", "model_head", "add_norm", "compressor_gemm"):
        result = getattr(sglang, name)(0)[0]()
        assert len(result if isinstance(result, torch.Tensor) else result[0]) == 0


def test_compiled_code_is_left_to_the_compiler(sglang, monkeypatch):
    spy, norm, x = spy_on(monkeypatch, "rms_norm"), sglang.norm_layer(), sglang.normal(2, sglang.H)
    norm.enter_torch_compile(num_tokens=2)
    assert torch.equal(torch.compile(norm, backend="eager", fullgraph=True)(x), norm.forward_native(x))
    assert not spy.called


def test_a_topk_that_must_repeat_gives_ties_to_the_lower_position(sglang):
    scores, lengths = sglang.normal(1, 2048, dtype=torch.float32) * 0, torch.tensor([2048]).int().to(sglang.DEVICE)
    out = lengths.new_empty(1, 512)
    with mock.patch.object(hal, "policy", wraps=hal.policy) as policy:
        sglang.dsv4.topk_transform_paged_v2(scores, lengths, None, out, 1, None, deterministic=True)
    assert out.tolist() == [list(range(512))] and policy.call_args.kwargs == {"determinism": "run"}


@pytest.fixture
def start(sglang, monkeypatch):
    """Loads the plugins again, as a new process would."""
    from sglang.srt import plugins

    def load(route):
        monkeypatch.setenv("HAL_ROUTE", route)
        monkeypatch.setattr(plugins, "_plugins_loaded", False)
        monkeypatch.setattr(plugin, "_registered", False)
        plugins.load_plugins()

    return load


def test_start_up_ends_at_what_the_plugin_does_not_know(sglang, start, monkeypatch):
    with pytest.raises(SystemExit, match=r"unknown part 'experts'.*mhc, topk"):
        start("norm,experts")
    monkeypatch.setattr(sglang.deepseek_v4.DeepseekV4DecoderLayerBase, "hc_post", lambda self, x, residual, comb: x)
    with pytest.raises(SystemExit, match=r"hc_post\(x, residual, post, comb\), but it takes \(x, residual, comb\)"):
        start("mhc")
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.1.0")
    with pytest.raises(SystemExit, match=r"knows sglang 1\.0\.1, but 1\.1\.0 is installed"):
        start("norm")


@pytest.mark.parametrize("variable", ["HAL_ROUTE_CHECK", "HAL_DETERMINISM"])
def test_start_up_ends_at_a_misspelt_setting(start, monkeypatch, variable):
    monkeypatch.setenv(variable, "bacth")
    with pytest.raises(SystemExit, match=variable):
        start("norm")


@pytest.mark.parametrize("effect", [None, TypeError("read-only")])
def test_start_up_ends_at_a_hook_that_was_not_applied(start, monkeypatch, effect):
    monkeypatch.setattr("sglang.srt.plugins.HookRegistry._apply_target", mock.Mock(side_effect=effect))
    with pytest.raises(SystemExit, match=r"not apply the hook on sglang\.srt\.layers\.layernorm\.RMSNorm\.forward"):
        start("norm")


@pytest.mark.parametrize(
    ("settings", "determinism", "line"),
    [
        ({}, "none", "routed: mhc, norm. Stock: topk (not in HAL_ROUTE)."),
        ({"enable_symm_mem": True}, "none", "routed: norm. Stock: mhc (--enable-symm-mem"),
        ({"enable_deterministic_inference": True}, "none", "routed: nothing. Stock: mhc (--enable-deterministic"),
        ({"enable_deterministic_inference": True}, "batch", "routed: mhc, norm. Stock: topk"),
        ({"rl_on_policy_target": "fsdp"}, "batch", "routed: nothing. Stock: mhc (--rl-on-policy-target"),
    ],
)
def test_a_setting_that_cannot_be_served_leaves_its_parts_stock(
    sglang, monkeypatch, caplog, settings, determinism, line
):
    from sglang.srt.runtime_context import get_context

    sites = [site for site in plugin.SITES if site.part in ("mhc", "norm")]
    for site in sites:
        monkeypatch.setattr(site, "is_on", True)
    monkeypatch.setattr(hal, "prepare", prepare := mock.Mock())
    caplog.set_level(logging.INFO, "hal")
    *_, loading, capturing = plugin.Lifecycle(["mhc", "topk", "norm"], sites).hooks()
    with get_context().override_server_args(**settings), hal.policy(determinism=determinism):
        assert loading.around(lambda runner: "loaded", SimpleNamespace(device=sglang.DEVICE.type)) == "loaded"
    assert line in caplog.text
    assert not capturing.around(lambda scheduler: lifecycle.is_frozen(), None) and lifecycle.is_frozen()
    is_routed = "nothing" not in line
    assert prepare.called == is_routed and SITES["RMSNorm.forward"].is_on == is_routed


def test_without_the_variable_the_plugin_is_loaded_and_does_nothing():
    source = """
        import json, sys
        from sglang.srt.plugins import load_plugins
        load_plugins()
        print(json.dumps(sorted({"hal_route", "hal", "ops", "sglang.srt.layers"} & set(sys.modules))))
    """
    assert script(source) == ["hal_route"]


def test_the_engine_generates_what_transformers_does_with_only_the_named_parts_routed(tmp_path):
    program, report = Path(__file__).with_name("sglang_engine.py"), tmp_path / "check.json"
    done = python(program, tmp_path / "model", 1, HAL_ROUTE="Norm, mhc", HAL_ROUTE_CHECK=report)
    tokens = json.loads(done.stdout.splitlines()[-1])
    assert tokens["found"] == tokens["expected"]
    assert done.stderr.count("kernel-hal routed: mhc, norm. Stock: topk (not in HAL_ROUTE)") == 1
    assert [(row["site"], row["passed"]) for row in json.loads(report.read_text())["sites"]] == [
        ("norm: RMSNorm.forward", True)
    ]
