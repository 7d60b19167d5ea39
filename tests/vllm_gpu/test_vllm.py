"""The plugin in vLLM 0.35 on a GPU, beside vLLM's own kernels. It needs vLLM and kernel-hal installed."""

import shutil

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from ops.deepseek_v4 import write_random_checkpoint
from tests.engines.vllm_serving import apart
from tests.vllm_gpu import scenarios

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_cache")]
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
ROUTED = OFFLINE | {"HAL_ROUTE": "all"}
INVARIANT = ROUTED | {"HAL_DETERMINISM": "batch"}
SITES_OF_FAULTS = {
    "transposed comb": {"mhc.post_pre"},
    "no sink": {"attention.softmax"},
    "no inverse RoPE": {"attention.output"},
    "the worst keys": {"attention.picks"},
    "swapped nibbles": {"experts"},
    "swapped halves": {"attention.compressor"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Flash's widths, with a quarter of its experts."""
    sizes = {"num_hash_layers": 1, "vocab_size": 16384, "n_routed_experts": 64, "num_nextn_predict_layers": 1}
    folder = write_random_checkpoint(tmp_path_factory.mktemp("flash"), (0, 4, 128), tiny=False, device="cuda", **sizes)
    torch.cuda.empty_cache()
    yield folder
    shutil.rmtree(folder)


def failed(sites):
    return {site for site, (_, passed) in sites.items() if not passed}


def test_checking_mode_passes_and_pins_each_planted_fault_on_its_site(folder, record_property):
    found = apart(scenarios.check_with_each_fault, folder, **ROUTED, HAL_ROUTE_CHECK="1")
    record_property("errors", dict(found))
    sites, _ = found.pop(None)
    assert sites.keys() > set().union(*SITES_OF_FAULTS.values())
    assert failed(sites) == set()
    assert {fault: failed(sites) for fault, (sites, _) in found.items()} == SITES_OF_FAULTS


def test_a_request_has_the_same_bits_alone_among_31_others_and_from_the_prefix_cache(folder):
    settings = {"compilation_config": scenarios.GRAPHS, "enable_prefix_caching": True}
    alone, together, cached = apart(scenarios.alone_and_together, folder, settings, **INVARIANT)
    assert len(alone["logprobs"]) == len(scenarios.PROMPT) - 1 + scenarios.STEPS
    assert together == alone
    assert cached == {"tokens": alone["tokens"], "logprobs": alone["logprobs"][-scenarios.STEPS :], "cached": 2304}


def test_stock_vllm_has_other_bits_among_31_others(folder, record_property):
    """The control for the test above."""
    alone, together, _ = apart(scenarios.alone_and_together, folder, {"enforce_eager": True}, **OFFLINE)
    gaps = (torch.tensor(alone["logprobs"]) - torch.tensor(together["logprobs"])).abs()[: -scenarios.STEPS]
    record_property("gaps", {"differ": int(gaps.count_nonzero()), "of": len(gaps), "median": float(gaps.median())})
    assert gaps.any()


@pytest.fixture(scope="module")
def undrafted(folder):
    return apart(scenarios.generated, folder, {}, **INVARIANT)[0]


def test_ngram_drafts_leave_the_bits_as_they_are(folder, undrafted):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    results, counts, _ = apart(scenarios.generated, folder, {"speculative_config": drafts}, **INVARIANT)
    assert 0 < counts["accepted"] < counts["proposed"]
    assert results == undrafted


def test_an_mtp_layer_drafts_on_vllms_own_kernels(folder, undrafted):
    drafts = {"method": "mtp", "num_speculative_tokens": 1, "draft_load_config": {"load_format": "dummy"}}
    results, counts, (line,) = apart(scenarios.generated, folder, {"speculative_config": drafts}, **INVARIANT)
    assert counts["proposed"] > 0
    assert "attention (the draft model's)" in line
    assert results == undrafted


def test_a_llamas_norms_activations_and_attention_are_routed_also_when_compiled(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=1024, max_position_embeddings=4096)
    torch.manual_seed(0)
    LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "llama")
    routed = OFFLINE | {"HAL_ROUTE": "norm,activation,paged_attention"}
    eager, sites, _ = apart(scenarios.llama, tmp_path / "llama", {"enforce_eager": True}, **routed, HAL_ROUTE_CHECK="1")
    assert (sites.keys(), failed(sites)) == ({"norm", "activation", "paged_attention", "kv_cache_write"}, set())
    # vLLM's own mode needs a later torch than 2.11.
    compiling = {"mode": "STOCK_TORCH_COMPILE", "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4]}
    compiled, _, (line,) = apart(scenarios.llama, tmp_path / "llama", {"compilation_config": compiling}, **routed)
    assert line.startswith("kernel-hal routed: norm (5 modules), activation (1 modules), paged_attention (2 layers).")
    assert compiled == pytest.approx(eager, abs=0.05)
