"""examples/paged_generate.py, whose models run from ops alone, against transformers' own."""

import runpy

import pytest
import torch
import transformers

import hal
from hal.backend.comparison import relative_error, same_bits
from tests.integrations.models import small_llama
from tests.integrations.test_llama import downloaded
from tests.support.helpers import ROOT

pytestmark = pytest.mark.xdist_group("transformers")

SCRIPT = ROOT / "examples" / "paged_generate.py"
EXAMPLE = runpy.run_path(str(SCRIPT))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS = [
    ("Llama", {"attention_bias": True}),
    ("Qwen3", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    ("Qwen3Moe", _EXPERTS | {"norm_topk_prob": True}),
    ("Qwen3Moe", _EXPERTS | {"norm_topk_prob": False}),
]


def logits_of(model, prompts, steps):
    return torch.stack(list(EXAMPLE["greedy"](model, prompts, steps)), 1)


def prompts_of(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(50, (length,), generator=generator).tolist() for length in lengths]


def assert_agrees_with_transformers(model, prompts, tolerance):
    for prompt, logits in zip(prompts, logits_of(model, prompts, 3), strict=True):
        text = torch.tensor([prompt + logits[:-1].argmax(1).tolist()], device=model.device)
        assert relative_error(logits, model(text).logits[0, -3:]) < tolerance


def assert_invariant(model, prompts, steps):
    """Alone and together; and after decode steps as after one prefill of the same tokens."""
    with hal.policy(determinism="batch"):
        together = logits_of(model, prompts, steps)
        for prompt, logits in zip(prompts, together, strict=True):
            assert same_bits((logits_of(model, [prompt], steps)[0],), (logits,))
        text = prompts[0] + together[0, :-1].argmax(1).tolist()
        assert same_bits((logits_of(model, [text], 1)[0, 0],), (together[0, -1],))


@pytest.mark.parametrize(("family", "changes"), MODELS)
def test_a_small_random_model(family, changes):
    model, prompts = small_llama(family, **changes), prompts_of(15, 1, 20)
    assert_agrees_with_transformers(model, prompts, 1e-4)
    assert_invariant(model, prompts, 3)


def test_another_architecture_is_refused():
    with pytest.raises(hal.ArgumentError, match=r"expected a Llama, Qwen3 or Qwen3-MoE model .* got mistral"):
        logits_of(small_llama("Mistral"), [[1]], 1)


def test_smollm2_gives_transformers_answers_and_the_same_bits_alone_and_together(monkeypatch, capsys):
    folder, questions, steps = downloaded(SMOL), EXAMPLE["PROMPTS"], 8
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in questions]
    padded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = model.generate(**padded, max_new_tokens=steps, do_sample=False)[:, -steps:]
    expected = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert "Paris" in expected[0] and len(set(padded["attention_mask"].sum(1).tolist())) == len(questions)

    monkeypatch.setattr("sys.argv", ["example", "--model", folder, "--steps", str(steps)])
    EXAMPLE["main"]()
    assert capsys.readouterr().out == "".join(f"> {q}\n{a}\n" for q, a in zip(questions, expected, strict=True))
    assert_invariant(model, [tokenizer.encode(question) for question in questions[:2]], 2)
