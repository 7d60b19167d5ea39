"""Compares each sublayer with transformers' on the same inputs, since end-to-end logits hide real faults."""

import dataclasses
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

import ops
from ops.deepseek_v4 import Runner
from ops.deepseek_v4.runner import Row


def record_transformers(folder, tokens, device="cpu"):
    """Each module's first input and its output, in fp32. Sublayers get inputs that bf16 holds exactly."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=FineGrainedFP8Config(dequantize=True), device_map=device
    ).float()
    seen = {}
    for name, module in model.named_modules():
        if name.endswith(("self_attn", "mlp", "hc_head")) or name.split(".")[-1].isdigit():
            module.register_forward_pre_hook(lambda _, args: (args[0].bfloat16().float(), *args[1:]))
        module.register_forward_hook(lambda _, args, out, name=name: seen.update({name: (args[:1], out)}))
    with torch.no_grad():
        model(torch.tensor([tokens], device=device), use_cache=False)

    def of_the_request(name):
        (given,), out = seen[name]
        return given[0], (out[0] if isinstance(out, tuple) else out)[0]

    return of_the_request


def row_errors(result, expected):
    return (result.float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


def _missed_score(picked, scores):
    """For each row, how far its worst pick lies below the best key left out, in standard deviations of its scores."""
    rows, keys = (torch.arange(size, device=scores.device) for size in scores.shape)
    is_visible = keys < (rows[:, None] + 1) // 4
    gap = scores.where(is_visible & ~picked, -torch.inf).amax(1) - scores.where(picked, torch.inf).amin(1)
    return (gap / scores.std(1)).clamp(min=0)


def _as_mask(positions, count):
    return (positions[..., None] == torch.arange(count, device=positions.device)).any(1)


def _mixer_errors(layer, name, recorded):
    """Of both sublayers' inputs and the layer's result, where the sublayers answer as transformers' did."""
    errors = []

    def answer(part, x):
        given, output = recorded(f"{name}.{part}")
        errors.append(row_errors(x, given))
        return output.bfloat16()

    sublayers = {"attention": lambda x, *_: answer("self_attn", x), "experts": lambda x, _: answer("mlp", x)}
    residual, expected = recorded(name)
    streams = dataclasses.replace(layer, **sublayers)(residual.bfloat16(), None, None)
    return torch.cat([*errors, row_errors(ops.mhc_post(*streams), expected)])


def errors_of(model, recorded, tokens, **options):
    """By sublayer, the error of its worst token."""
    runner, errors = Runner(model, chunk=len(tokens), **options), {}
    batch = runner.batch(runner.reserve([Row(token, i, 0) for i, token in enumerate(tokens)]).to(runner.device))
    for index, (layer, caches) in enumerate(zip(model.layers, runner.caches, strict=True)):
        name, picks, topk = f"model.layers.{index}", [], ops.topk_transform
        x, expected = recorded(f"{name}.self_attn")
        with mock.patch("ops.topk_transform", lambda *a, f=topk, to=picks, **k: to.append(f(*a, **k)) or to[-1]):
            attention = row_errors(layer.attention(x.bfloat16(), batch, caches), expected)
        if picks:  # Keys are scored in fp8, so near ties fall either way. Attention counts where they fell alike.
            scores = recorded(f"{name}.self_attn.compressor.indexer.scorer")[1]
            theirs = _as_mask(recorded(f"{name}.self_attn.compressor.indexer")[1], scores.shape[1])
            ours = _as_mask(picks[0].positions, scores.shape[1])
            assert ours.sum(1).equal(theirs.sum(1))
            errors[f"{index} indexer"], attention = _missed_score(ours, scores), attention[(ours == theirs).all(1)]
        x, expected = recorded(f"{name}.mlp")
        errors[f"{index} attention"], errors[f"{index} experts"] = (
            attention,
            row_errors(layer.experts(x.bfloat16(), batch), expected),
        )
        errors[f"{index} mixers"] = _mixer_errors(layer, name, recorded)

    residual = recorded("model.hc_head")[0].bfloat16()
    errors["0 head"] = row_errors(model.logits(model.collapse(residual)), recorded("lm_head")[1])
    return {name: rows.max().item() for name, rows in errors.items()}


def beyond(errors, bounds):
    return {name: error for name, error in errors.items() if not error <= bounds[name.split()[1]]}
