"""V4 generates through the published vLLM, by its entry point, scheduler and caches."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file

import hal
from ops import deepseek_v4
from tests.engines import vllm_scenarios as scenarios
from tests.engines import vllm_sites as sites
from tests.engines.vllm_scenarios import LONG, SHORT, STEPS
from tests.engines.vllm_serving import apart

INVARIANT = {"HAL_ROUTE": "all", "HAL_DETERMINISM": "batch"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "index_n_heads": 2, "index_topk": 16}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "num_hash_layers": 1}
    return deepseek_v4.write_random_checkpoint(tmp_path_factory.mktemp("v4"), (0, 4, 128), **sizes)


@pytest.fixture(scope="module")
def served(folder):
    return apart(scenarios.serve, folder, **INVARIANT)


def expected_logprobs(folder, prompt, tokens):
    """From our own runner, which tests/deepseek_v4 holds against transformers."""
    model = deepseek_v4.load(folder)
    as_vllms = [
        dataclasses.replace(layer, attention=dataclasses.replace(layer.attention, hadamard=False))
        for layer in model.layers
    ]
    runner = deepseek_v4.Runner(dataclasses.replace(model, layers=as_vllms))
    with hal.policy(determinism="batch"):
        logits = runner.feed({0: prompt + tokens[:-1]}, every_token=True)[-len(tokens) :]
    return logits.bfloat16().float().log_softmax(1)


@pytest.mark.parametrize(("index", "prompt"), [(0, LONG), (1, SHORT)], ids=["long", "short"])
def test_a_chunked_prefill_and_decoding_give_the_logits_of_the_layer_on_its_own(folder, served, index, prompt):
    result = served["together"][index]
    expected = expected_logprobs(folder, prompt, result["tokens"])
    assert len(result["tokens"]) == STEPS
    assert result["logprobs"] == pytest.approx(expected.amax(1).tolist(), abs=1e-5)
    assert result["logprobs"] == pytest.approx(expected[range(STEPS), result["tokens"]].tolist(), abs=1e-5)


def test_a_request_has_the_same_bits_alone_and_from_the_prefix_cache(served):
    assert served["again"] == {**served["together"][0], "cached": 256}


def test_one_line_says_what_was_routed(served):
    assert served["lines"] == [
        "kernel-hal routed: mhc, attention, experts, head, norm (7 modules). Stock: nothing."
        " Only the routed parts are batch-invariant."
    ]


def quantised_bytes(folder):
    tensors = (tensor for path in folder.glob("*.safetensors") for tensor in load_file(path).values())
    return sum(tensor.nbytes for tensor in tensors if tensor.dtype in (torch.int8, torch.float8_e4m3fn))


def test_the_weights_are_held_once_and_the_dispatcher_is_frozen(folder, served):
    (state,) = served["state"]
    assert state["frozen"]
    assert 1 <= state["bytes"] / quantised_bytes(folder) < 1.1


def test_new_weights_are_refused_and_not_dropped(served):
    assert "cannot take new ones" in served["reload"]


def test_a_compiled_graph_of_stock_vllm_is_not_reused(served):
    assert "attention" in served["compile key"]


def test_accepted_and_rejected_drafts_leave_the_bits_as_they_are(folder):
    drafted = apart(scenarios.draft, folder, **INVARIANT)
    expected = expected_logprobs(folder, SHORT, drafted["tokens"])
    assert drafted["logprobs"] == pytest.approx(expected[range(len(expected)), drafted["tokens"]].tolist(), abs=1e-5)
    assert 0 < drafted["accepted"] < drafted["proposed"]


def test_two_ranks_share_a_plan_and_each_holds_its_share(folder, served):
    result, states = apart(scenarios.on_two_ranks, folder, **INVARIANT)
    alone = served["together"][1]
    assert result["logprobs"][0] == pytest.approx(alone["logprobs"][0], abs=0.05)
    assert result["tokens"] == alone["tokens"]
    assert [(state["frozen"], state["shared"]) for state in states] == [(True, True)] * 2
    assert all(state["bytes"] < 0.7 * quantised_bytes(folder) for state in states)


@pytest.mark.skipif(torch.cpu._is_amx_tile_supported(), reason="with AMX, vLLM has kernels of its own")
def test_a_part_that_stays_stock_where_vllm_has_no_kernel_is_an_error_that_says_why(folder):
    with pytest.raises(hal.HalError, match=r"must both be routed.*experts \(expert parallelism\).*mhc \(not in HAL"):
        apart(scenarios.start, folder, {"enable_expert_parallel": True}, HAL_ROUTE="attention, experts")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"HAL_ROUTE": "atention"}, "unknown part 'atention'.*did you mean attention"),
        ({"HAL_ROUTE": "all", "HAL_ROUTE_CHECK": "1"}, "needs --enforce-eager"),
    ],
)
def test_a_wrong_setting_stops_the_start(folder, settings, message):
    with pytest.raises(hal.ArgumentError, match=message):
        apart(scenarios.start, folder, {"enforce_eager": False}, **settings)


def test_an_unknown_version_stops_the_start(folder):
    with pytest.raises(hal.HalError, match=r"knows vllm 0\.34\.0, but 0\.35\.0 is installed"):
        apart(scenarios.start_as_if_written_for, folder, "0.34.0", HAL_ROUTE="all")


def test_a_changed_signature_stops_the_start(folder):
    with pytest.raises(hal.HalError, match=r"expects .*\(x, residual, post_layer_mix, comb_res_mix\), but it takes"):
        apart(scenarios.start_with_a_changed_site, folder, HAL_ROUTE="all")


@pytest.fixture(scope="module")
def checked():
    return apart(sites.check_with_each_fault, HAL_ROUTE_CHECK="1")


def test_checking_mode_passes_on_vllms_own_layers_and_names_those_that_stay_stock(checked):
    assert checked[None] == dict.fromkeys(["activation", "mhc.post", "mhc.post_pre", "mhc.pre", "norm"], True)
    assert checked["line"].startswith("kernel-hal routed: norm (3 modules), activation (2 modules). Stock: ")
    for why in ("the variance of a slice", "GemmaRMSNorm", "SwiGLU with a scale", "GeluAndMul"):
        assert why in checked["line"]


@pytest.mark.parametrize(("fault", "site"), [(fault, site) for fault, (*_, site) in sites.FAULTS.items()])
def test_checking_mode_pins_a_planted_fault_on_its_site(checked, fault, site):
    assert [name for name, passed in checked[fault].items() if not passed] == [site]


def test_the_functions_of_nvidias_model_are_rebound_and_give_what_vllms_torch_code_gives():
    assert max(apart(sites.errors_of_nvidias_functions)) < 1e-2


def test_without_the_variable_nothing_of_ours_is_imported():
    assert apart(scenarios.modules_after_plugins) == ["hal_route"]
