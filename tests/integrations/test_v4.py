"""An accelerated DeepSeek-V4 computes what the stock one does, and does it with the ops."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ops
from ops.integrations.transformers import accelerate
from tests.integrations.models import (
    assert_close,
    in_chunks,
    left_padded,
    names_in,
    recorded_ops,
    small_v4,
    tokens,
    with_routed_copy,
)

pytestmark = pytest.mark.xdist_group("transformers")

FUSED = ["mhc_pre", *["mhc_post_pre"] * 5, "mhc_post"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def test_the_ops_run_and_fuse_across_layers(pair):
    stock, routed = pair
    with recorded_ops() as record:
        expected = stock(tokens()).logits
        assert not record.mock_calls
        assert_close(routed(tokens()).logits, expected)
    assert names_in(record, "mhc") == FUSED
    others = Counter(name for name in names_in(record) if not name.startswith("mhc"))
    # Three norms in each attention, three in the compressors, and the last. The layers' own are inside the mHC ops.
    assert others.pop("rms_norm") == 13
    assert others.pop("rope") == 12  # Likewise three in each attention, and three for the ratio-4 layer's entries.
    in_each_layer = dict.fromkeys(("sparse_mla_decode", "moe_route", "fused_moe", "swiglu"), 3)
    assert others == {"hc_head": 1, "topk_transform": 1, **in_each_layer}


@pytest.mark.parametrize(
    "changes",
    [
        {"hc_mult": 2, "hc_sinkhorn_iters": 0, "mlp_bias": True, "scoring_func": "sigmoid"},
        {"hc_eps": 1e-6, "rms_norm_eps": 1e-6, "hc_sinkhorn_iters": 20, "index_topk": 512, "sliding_window": 128},
        {"rope_parameters": YARN, "max_position_embeddings": 64, "hidden_act": "swish"},
    ],
)
def test_other_configs(changes):
    stock, routed = with_routed_copy(small_v4(**changes))
    assert_close(routed(tokens()).logits, stock(tokens()).logits)


def test_greedy_tokens_of_a_left_padded_batch(pair):
    ids = tokens(length=14)
    options = {"max_new_tokens": 20, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, actual = (model.generate(ids, attention_mask=left_padded(ids), **options) for model in pair)
    assert torch.equal(actual.sequences, expected.sequences)
    assert len(expected.sequences[:, 14:].unique()) > 10
    assert_close(actual.logits, expected.logits)


@pytest.mark.parametrize("chunks", [[1, 1, 1, 1, 1, 2, 9, 1, 12], [250, 5, 1, 1, 3, 1, 260, 1]])
def test_chunked_prefill_and_decoding(pair, chunks):
    """The long one takes each kind of cache past the end of a page."""
    ids = tokens(length=sum(chunks))
    expected, actual = (in_chunks(model, ids, chunks, left_padded(ids)) for model in pair)
    assert_close(actual, expected)


def test_a_cache_passes_between_stock_and_routed(pair):
    ids = tokens()
    expected = pair[0](ids).logits[:, 18:]
    for first, second in (pair, pair[::-1]):
        assert_close(second(ids[:, 18:], past_key_values=first(ids[:, :18]).past_key_values).logits, expected)


@pytest.mark.parametrize(
    ("options", "is_listed"),
    [
        ({"use_cache": False}, True),
        ({"use_cache": False, "position_ids": torch.cat([torch.arange(12), torch.arange(17)])[None]}, True),
        ({"position_ids": torch.arange(40, 69)[None]}, True),
        ({"attention_mask": (tokens(seed=1) % 3 > 0).long()}, True),
        ({"attention_mask": torch.linspace(-2, 2, 2 * 29 * 29).view(2, 1, 29, 29).sin()}, False),
        ({"is_causal": False}, False),
    ],
    ids=["no cache", "packed", "shifted", "holes", "4D", "bidirectional"],
)
def test_masks_and_positions(pair, options, is_listed):
    with recorded_ops() as record:
        expected, actual = (model(tokens(), **options).logits for model in pair)
    assert_close(actual, expected)
    assert record.sparse_mla_decode.called == is_listed


def test_lists_do_not_grow_with_the_prompt(pair):
    with recorded_ops() as record:
        pair[1](tokens(1, 200))
    sliding, sparse, _ = (call.args for call in record.sparse_mla_decode.call_args_list)
    assert (sliding[2].shape, sparse[2].shape, sparse[4].shape) == ((200, 6), (200, 6), (200, 3))


def test_decoding_reads_no_value_and_keeps_its_shapes(pair, monkeypatch):
    """What would make a GPU's host wait, or choose a kernel anew. The references may read values, so are not heard."""
    heard, shapes = [], []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            heard.append(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    def unheard(name, op):
        def run(*args, **kwargs):
            shapes[-1].add((name, *(tensor.shape for tensor in args)))
            count, result = len(heard), op(*args, **kwargs)
            del heard[count:]
            return result

        return run

    ids = tokens(length=32)
    cache = pair[1](ids[:, :16]).past_key_values
    for name in ops.names():
        monkeypatch.setattr(ops, name, unheard(name, getattr(ops, name)))
    for steps in ids[:, 16:].split(8, dim=1):
        shapes.append(set())
        with Listener():
            for step in steps.split(1, dim=1):
                pair[1](step, past_key_values=cache)
    assert "cat" in heard
    assert not {"_local_scalar_dense", "nonzero", "bincount", "masked_select", "lift_fresh", "index_add_"} & set(heard)
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("output", ["hidden_states", "attentions", "router_logits"])
def test_recorded_outputs(pair, output):
    with recorded_ops() as record:
        expected, actual = (model(tokens(), **{f"output_{output}": True})[output] for model in pair)
    assert len(expected) > 1
    assert_close(actual, expected)
    assert names_in(record, "mhc") == FUSED


@pytest.mark.parametrize(
    "name",
    [
        "layers.0",
        "layers.1.attn_hc",
        "layers.1.attn_hc.input_norm",
        "layers.1.input_layernorm",
        "layers.2.post_attention_layernorm",
        "layers.1.self_attn.compressor",
        "layers.1.self_attn.compressor.indexer",
        "layers.0.mlp.gate.score_fn",
        "layers.1.mlp.gate.score_fn",
        "layers.1.mlp.experts.act_fn",
        "layers.1.mlp.shared_experts.act_fn",
        "hc_head.input_norm",
    ],
)
def test_a_hook_on_a_fused_module_still_steers_the_model(pair, name):
    def steer(module, args, output):
        first = output[0] if isinstance(output, tuple) else output
        first.mul_(first.sigmoid()) if first.is_floating_point() else first.clamp_(max=0)

    unsteered = pair[0](tokens()).logits
    for model in pair:
        model.model.get_submodule(name).register_forward_hook(steer)
    expected, actual = (model(tokens()).logits for model in pair)
    assert (expected - unsteered).abs().max() > 1e-2
    assert_close(actual, expected)


def test_layers_that_were_edited_afterwards(pair):
    for model in pair:
        layers = model.model.layers
        layers[1].input_layernorm.variance_epsilon = 0.5
        layers.insert(1, layers[0])
    assert_close(*(model(tokens(), use_cache=False).logits for model in pair))


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_gradients(pair, checkpointing):
    for model in pair:
        if checkpointing:
            model.gradient_checkpointing_enable(checkpointing)
        with torch.enable_grad():
            model.train()(tokens(), labels=tokens()).loss.backward()
    expected, actual = ({name: weight.grad for name, weight in model.named_parameters()} for model in pair)
    assert expected["model.layers.1.attn_hc.base"].abs().max() > 1e-3
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_attention_dropout():
    logits = []
    for model in with_routed_copy(small_v4(attention_dropout=0.5).train()):
        torch.manual_seed(0)
        logits.append(model(tokens()).logits)
    assert_close(*logits)


@pytest.mark.parametrize("way", ["cast", "loaded", "autocast"])
def test_bf16(way, tmp_path):
    """Every expert and entry is chosen, since a near tie may fall either way. Loading keeps some weights in fp32."""
    model, ids = small_v4(num_experts_per_tok=8, index_topk=8), tokens(1, 12)
    expected = model(ids).logits
    if way == "loaded":
        model.save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    accelerate(model)
    if way == "cast":
        model.bfloat16()
    with torch.autocast("cpu", enabled=way == "autocast"):
        actual = in_chunks(model, ids, [9, 1, 1, 1])
    assert actual.dtype == torch.bfloat16
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_it_compiles_whole_under_a_default_device(pair):
    stock, routed = pair
    ids = tokens(length=9)
    torch.set_default_device("cpu")
    try:
        logits = torch.compile(routed, fullgraph=True, backend="eager")(ids, use_cache=False).logits
    finally:
        torch.set_default_device(None)
    assert_close(logits, stock(ids).logits)
