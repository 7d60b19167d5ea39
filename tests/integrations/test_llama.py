"""Llama-style models with their norms and activation routed."""

from collections import Counter

import httpx
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

import hal
from ops.integrations.transformers import accelerate, routing
from tests.integrations.models import assert_close, names_in, recorded_ops, small_llama, tokens, with_routed_copy

pytestmark = pytest.mark.xdist_group("transformers")


@pytest.mark.parametrize(("family", "norms"), [("Llama", 5), ("Mistral", 5), ("Qwen2", 5), ("Qwen3", 9)])
def test_each_family(family, norms):
    stock, routed = with_routed_copy(small_llama(family))
    with recorded_ops() as record:
        assert_close(routed(tokens()).logits, stock(tokens()).logits)
    assert Counter(names_in(record)) == {"rms_norm": norms, "swiglu": 2}
    assert "attention" in routing(routed).stock


def test_a_classifier_with_biases_trains_alike():
    pair = with_routed_copy(small_llama(head="ForSequenceClassification", mlp_bias=True, pad_token_id=0))
    for model in pair:
        with torch.enable_grad():
            model(tokens(), labels=torch.tensor([0, 1])).loss.backward()
    assert_close(*([weight.grad for weight in model.parameters()] for model in pair))


def test_another_activation_is_refused():
    with pytest.raises(hal.ArgumentError, match="activation GELUActivation"):
        accelerate(small_llama(hidden_act="gelu"))


def downloaded(name):
    try:
        return snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, httpx.TransportError | OfflineModeIsEnabled):
            raise
        pytest.skip(f"the hub cannot be reached: {error.__cause__}")


def test_smollm2_gives_the_same_answer():
    folder = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    options = {"max_new_tokens": 12, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}

    expected = model.generate(**prompt, **options)
    with recorded_ops() as record:
        actual = accelerate(model).generate(**prompt, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert "Paris" in tokenizer.decode(actual.sequences[0])
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=0)
    steps = len(actual.logits)
    assert Counter(names_in(record)) == {"rms_norm": 61 * steps, "swiglu": 30 * steps}
