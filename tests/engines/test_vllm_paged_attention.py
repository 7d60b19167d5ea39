"""Grouped-query models generate through the published vLLM, with their attention routed."""

import pytest
import torch
import transformers

from tests.engines import vllm_llama as scenarios
from tests.engines.vllm_llama import PROMPTS, STEPS
from tests.engines.vllm_serving import apart

ROUTED = {"HAL_ROUTE": "paged_attention"}
CHECKED = ROUTED | {"HAL_ROUTE_CHECK": "1"}


def saved(folder, family, **changes):
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, **changes)
    getattr(transformers, f"{family}ForCausalLM")(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One layer sees all tokens, and the other a window."""
    window = {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]}
    folder = saved(tmp_path_factory.mktemp("ministral"), "Ministral", **window)
    config = folder / "config.json"  # vLLM knows the model by its older name.
    config.write_text(config.read_text().replace("MinistralForCausalLM", "MistralForCausalLM"))
    return folder


class Fp8Cache(transformers.DynamicCache):
    def update(self, k, v, *others, **options):
        return super().update(*(rows.to(torch.float8_e4m3fn).float() for rows in (k, v)), *others, **options)


def assert_agrees_with_transformers(folder, results, cache_class, tolerance):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for prompt, result in zip(PROMPTS, results, strict=True):
        tokens = torch.tensor([prompt + result["tokens"][:-1]])
        expected = model(tokens, past_key_values=cache_class()).logits[0, -STEPS:].log_softmax(1)
        assert result["logprobs"] == pytest.approx(expected.amax(1).tolist(), abs=tolerance)
        assert result["logprobs"] == pytest.approx(expected[range(STEPS), result["tokens"]].tolist(), abs=tolerance)


def test_chunked_prefills_beside_decodes_agree_with_transformers_and_with_vllms_kernels(folder):
    served = apart(scenarios.serve, folder, {"dtype": "float16"}, **CHECKED)
    assert_agrees_with_transformers(folder, served["results"], transformers.DynamicCache, 2e-2)
    assert served["lines"][0].startswith("kernel-hal routed: paged_attention (2 layers). Stock: mhc (not in HAL_ROUTE)")
    assert served["checked"].keys() == {"paged_attention", "kv_cache_write"}
    assert all(calls >= 2 * STEPS and passed for calls, passed in served["checked"].values())
    assert served["kept"] == [True]


def test_an_fp8_cache(folder):
    served = apart(scenarios.serve, folder, {"dtype": "float32", "kv_cache_dtype": "fp8"}, **ROUTED)
    assert_agrees_with_transformers(folder, served["results"], Fp8Cache, 2e-2)


def test_checking_mode_names_the_site_of_a_fault(folder):
    failed = apart(scenarios.serve_with_faults, folder, **CHECKED)
    assert failed == {"paged_attention": ["paged_attention"], "kv_cache_write": ["kv_cache_write"]}


def test_a_soft_cap_stays_stock_and_the_line_says_so(tmp_path):
    (line,) = apart(scenarios.start, saved(tmp_path, "Gemma2"), {}, **ROUTED)
    assert line.startswith("kernel-hal routed: nothing. Stock: paged_attention (a soft cap on the logits)")
