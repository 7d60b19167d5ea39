"""`paged_attention` at serving's sizes, and whole small models over it."""

import pytest
import torch

import hal
from hal.backend.comparison import same_bits
from tests.attention.test_paged import batch
from tests.gpu.test_large import at_the_end
from tests.integrations.models import small_llama
from tests.integrations.test_paged_generate import MODELS, assert_agrees_with_transformers, assert_invariant, prompts_of
from tests.support.helpers import assert_meets_contract, each_kernel, results, run, sample

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", [{}, {"heads": 64, "window": 1500}, {"D": 256, "heads": 16}], ids=str)
def test_a_prefill_among_decodes_of_very_different_lengths(device, case):
    call = batch(device, [(1, 9000), (600, 2500), *[(1, 70)] * 9, (4, 5000)], padding=5, **case)
    with hal.policy(disable={"reference"}):
        for _ in each_kernel(call):
            assert_meets_contract(call)


@pytest.mark.parametrize("case", [{}, {"heads": 64, "sink_dtype": "float32"}, {"kv_dtype": "fp8"}], ids=str)
def test_a_long_prefill_has_the_bits_of_its_tokens_decodes(device, case):
    call = sample("paged_attention", device, T=8192, B=1, tokens=8192, **case)
    with hal.policy(determinism="batch"):
        prefill = run(call)
        for rows in ([8191], [0, 511, 512, 4000], range(5, 8192, 27)):
            chosen = torch.tensor(rows, device=device)
            assert same_bits((run(call.rows(chosen)),), (prefill[chosen],))


@pytest.mark.xdist_group("much memory")
@pytest.mark.parametrize(("op", "pointer"), [("paged_attention", "page_table"), ("kv_cache_write", "slots")])
def test_pages_past_2_to_the_31_elements(device, op, pointer):
    call = sample(op, device, T=3)
    (k_cache, start), (v_cache, _) = (at_the_end(call.values[name], 2**31) for name in ("k_cache", "v_cache"))
    shifted = call.values[pointer] + start * (k_cache.shape[1] if call.written else 1)
    moved = call.with_tensors({"k_cache": k_cache, "v_cache": v_cache, pointer: shifted})
    for kernel in each_kernel(moved):
        returned = run(moved)
        found = (k_cache[start:], v_cache[start:]) if call.written else (returned,)
        assert same_bits(found, results(call)), kernel


@pytest.mark.parametrize(("family", "changes"), [MODELS[0], MODELS[2]])
@torch.no_grad()
def test_a_small_random_model(device, family, changes):
    # Every expert is chosen, since a near tie may fall either way.
    changes = changes | {"head_dim": 64, "num_experts_per_tok": 8}
    model, prompts = small_llama(family, **changes).to(device), prompts_of(700, 1, 40)
    hal.configure(disable={"reference"})
    assert_agrees_with_transformers(model, prompts, 2e-2)
    assert_invariant(model.bfloat16(), prompts, 3)
