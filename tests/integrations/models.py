"""Small random models, and a record of the ops that they run."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import ops
from ops.integrations.transformers import accelerate

VOCABULARY = 97
SMALL_V4 = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    "num_attention_heads": 4,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "sliding_window": 6,
    "index_n_heads": 32,  # With few, all of them are often negative for an entry, and such scores tie at 0.
    "index_head_dim": 16,
    "index_topk": 3,
    # Far from the ops' defaults and from each other, so that one that is lost or swapped shows.
    "swiglu_limit": 1.0,
    "rms_norm_eps": 1e-2,
    "hc_eps": 1e-3,
    "hc_sinkhorn_iters": 3,
    "pad_token_id": 0,
    "eos_token_id": None,
}


@torch.no_grad()
def randomise(model, seed=0):
    """transformers starts bases, sinks and biases at 0, and scales and norms at 1, which hides wrong wiring."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("tid2eid"):
            tensor.copy_(torch.randint(model.config.n_routed_experts, tensor.shape, generator=generator))
        elif name.endswith(("norm.weight", "scale")):
            tensor.copy_(1 + 0.3 * noise)
        elif name.endswith(("base", "sinks", "position_bias", "embed_tokens.weight")):
            tensor.copy_(noise)
        else:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5)
    return model.eval()


def small_v4(seed=0, **changes):
    return randomise(transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**SMALL_V4 | changes)), seed)


def small_llama(family="Llama", head="ForCausalLM", **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8, "rms_norm_eps": 1e-2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=VOCABULARY, **sizes | heads | changes)
    return randomise(getattr(transformers, family + head)(config))


def as_stored(folder, **options):
    """transformers' own loading, less the check by which it dequantises a checkpoint where there is no GPU."""
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def dequantised(folder):
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings).float()


def with_fp32_activations(model):
    for weight in model.parameters():
        if weight.dtype == torch.bfloat16:
            weight.data = weight.data.float()
    return model


def with_routed_copy(stock):
    return stock, accelerate(copy.deepcopy(stock))


def tokens(batch=2, length=29, seed=0):
    return torch.randint(1, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def left_padded(ids, padding=9):
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    return mask


def in_chunks(model, ids, sizes, mask=None):
    """The logits from feeding the tokens a few at a time, through the cache."""
    cache, seen, logits = None, 0, []
    for chunk in ids.split(sizes, dim=1):
        seen += chunk.shape[1]
        output = model(chunk, attention_mask=None if mask is None else mask[:, :seen], past_key_values=cache)
        cache = output.past_key_values
        logits.append(output.logits)
    return torch.cat(logits, 1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@contextmanager
def recorded_ops():
    """Yields a mock whose `mock_calls` are the ops' calls in order. The ops still run."""
    record = mock.Mock()
    for name in ops.names():
        getattr(record, name).side_effect = getattr(ops, name)
    with mock.patch.multiple(ops, **{name: getattr(record, name) for name in ops.names()}):
        yield record


def names_in(record, prefix=""):
    return [name for name, _, _ in record.mock_calls if name.startswith(prefix)]
