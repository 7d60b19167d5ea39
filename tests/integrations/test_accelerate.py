"""What `accelerate` changes, what it leaves alone, and what it refuses."""

import copy
import io
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import hal
from ops.integrations.transformers import accelerate, routing
from tests.integrations.models import assert_close, names_in, recorded_ops, small_llama, small_v4, tokens
from tests.support.helpers import script

pytestmark = pytest.mark.xdist_group("transformers")


def ops_run_by(model):
    with recorded_ops() as record:
        model(tokens())
    return names_in(record)


def test_importing_ops_does_not_import_transformers():
    source = """
        import json, sys, hal, ops
        print(json.dumps([callable(ops.integrations.transformers.accelerate), "transformers" in sys.modules]))
    """
    assert script(source) == [True, False]


def test_it_says_what_it_replaced(caplog):
    model = small_v4()
    assert routing(model).replaced == {}
    with caplog.at_level(logging.INFO, "hal"):
        assert accelerate(model) is model
    report = routing(model)
    assert caplog.messages == [f"accelerated DeepseekV4ForCausalLM. {report}"]
    assert "topk_transform in 1" in str(report) and "indexer scores" in report.stock
    assert report.replaced["model.layers.2.mlp.experts"] == ("fused_moe",)
    assert {op for names in report.replaced.values() for op in names} == set(ops_run_by(model))


def test_transformers_own_switches_turn_attention_and_experts_back(pair):
    stock, routed = pair
    routed.set_attn_implementation("eager")
    routed.set_experts_implementation("eager")
    report, switched = routing(routed), {"sparse_mla_decode", "fused_moe"}
    assert {"attention", "experts"} <= set(report.stock)
    assert not switched & {*ops_run_by(routed), *(op for names in report.replaced.values() for op in names)}
    assert_close(routed(tokens()).logits, stock(tokens()).logits)
    assert switched <= set(ops_run_by(accelerate(routed)))


def test_twice_is_as_once(pair):
    _, routed = pair
    once, config = ops_run_by(routed), routed.config
    assert ops_run_by(accelerate(routed)) == once
    assert routed.config is config and len(routed.model._forward_pre_hooks) == 1


def test_the_base_model_and_then_the_whole(pair):
    stock, routed = pair
    accelerate(stock.model)
    assert ops_run_by(stock) == ops_run_by(routed) == ops_run_by(accelerate(stock))
    assert stock.config is stock.model.config


def test_a_model_that_shares_the_config_stays_stock():
    model = small_v4()
    other, config = type(model)(model.config), model.config
    assert other.config is config
    expected = other(tokens()).logits
    accelerate(model)
    assert ops_run_by(other) == []
    assert torch.equal(other(tokens()).logits, expected)


def test_a_new_model_from_an_accelerated_config_must_be_accelerated_too(pair):
    stock, routed = pair
    new = type(routed)(routed.config)
    new.load_state_dict(stock.state_dict())
    with pytest.raises(hal.ArgumentError, match="was not accelerated"):
        new(tokens())
    assert_close(accelerate(new)(tokens()).logits, stock(tokens()).logits)


def test_the_registered_attention_refuses_other_models():
    model = small_llama()
    accelerate(small_v4())
    model.set_attn_implementation("hal")
    with pytest.raises(hal.ArgumentError, match="DeepSeek-V4 only"):
        model(tokens())


def test_saved_files_are_the_stock_ones(pair, tmp_path):
    files = []
    for index, model in enumerate(pair):
        model.save_pretrained(folder := tmp_path / str(index))
        files.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert files[0] == files[1]
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert ops_run_by(reloaded) == []
    assert_close(reloaded(tokens()).logits, pair[1](tokens()).logits)


@pytest.mark.parametrize("assign", [False, True])
def test_new_weights_take_effect(pair, assign):
    _, routed = pair
    routed.bfloat16()(tokens(1, 4))  # Here the mHC weights have to be converted.
    other = small_v4(seed=1)
    routed.float().load_state_dict(other.state_dict(), assign=assign)
    other.bfloat16().float().load_state_dict(routed.state_dict())  # So that the rotary buffers are rounded alike.
    assert_close(routed(tokens()).logits, other(tokens()).logits)


def test_copies_are_accelerated_and_independent(pair):
    stock, routed = pair
    torch.save(routed, file := io.BytesIO())
    copies = copy.deepcopy(routed), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    names = ops_run_by(routed)
    for weight in routed.parameters():
        weight.zero_()
    for model in copies:
        assert ops_run_by(model) == names
        assert_close(model(tokens()).logits, stock(tokens()).logits)


def test_a_failed_pass_leaves_nothing_behind(pair):
    stock, routed = pair
    hook = routed.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        routed(tokens(seed=1))
    hook.remove()
    assert_close(routed(tokens()).logits, stock(tokens()).logits)


def test_two_threads_in_step(pair):
    stock, routed = pair
    barrier = threading.Barrier(2, timeout=60)

    def meet(*_):
        barrier.wait()

    for layer in routed.model.layers:
        layer.mlp.register_forward_hook(meet)
    with recorded_ops() as record, ThreadPoolExecutor(2) as pool:
        results = list(pool.map(torch.no_grad()(lambda seed: routed(tokens(seed=seed)).logits), range(2)))
    assert_close(results, [stock(tokens(seed=seed)).logits for seed in range(2)])
    assert names_in(record).count("mhc_post_pre") == 10


class Wrapped(nn.Linear):
    pass


class Sharded(nn.Parameter):
    pass


def last(model):
    return model.model.layers[-1]


def subclassed(model):
    model.__class__ = type("Custom", (type(model),), {})


@pytest.mark.parametrize(
    ("alter", "cause"),
    [
        (subclassed, "Custom is not a known model"),
        (lambda model: setattr(model.config, "quantization_config", {"quant_method": "gptq"}), "by 'gptq'"),
        (lambda model: setattr(last(model).self_attn, "kv_proj", Wrapped(64, 32)), r"2\.self_attn\.kv_proj .*Wrapped"),
        (lambda model: setattr(last(model).mlp, "forward", print), r"2\.mlp has had its forward replaced"),
        (lambda model: setattr(last(model).mlp.experts, "act_fn", nn.GELU()), "activation GELU"),
        (lambda model: setattr(last(model).mlp.experts, "limit", 0.0), "swiglu_limit 0.0"),
        (lambda model: setattr(last(model).ffn_hc, "base", Sharded(torch.ones(24))), "base as a Sharded"),
        (lambda model: model.lm_head.double(), "lm_head holds weight in torch.float64"),
    ],
)
def test_an_altered_model_is_refused_untouched(alter, cause):
    def state():
        modules = [(type(module), len(module._forward_pre_hooks)) for module in model.modules()]
        return modules, id(model.config), dict(vars(model.config))

    alter(model := small_v4())
    before = state()
    with pytest.raises(hal.ArgumentError, match=cause):
        accelerate(model)
    assert state() == before


def test_a_patched_class_is_refused(monkeypatch):
    model = small_llama()
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: x)
    with pytest.raises(hal.ArgumentError, match="LlamaRMSNorm, whose forward has been patched"):
        accelerate(model)


def test_unknown_models_are_refused():
    for model in (small_llama("Gemma"), nn.Linear(1, 1), None):  # Gemma looks like Llama, but adds 1 to its norms.
        with pytest.raises(hal.ArgumentError, match=f"{type(model).__name__} is not a known model"):
            accelerate(model)


@pytest.mark.parametrize("version", ["5.16.2", "5.18.0.dev0", "5.170.0", "6.17.0"])
def test_other_releases_are_refused(monkeypatch, version):
    model = small_llama()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(hal.HalError, match=f"needs transformers 5.17.*found {version}"):
        accelerate(model)


def test_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(hal.HalError, match="pip install 'transformers"):
        accelerate(nn.Linear(1, 1))
