"""A V4 whose weights transformers has left in the released format, against the same file dequantised."""

import copy
import io

import pytest
import torch

import hal
from ops.deepseek_v4 import write_random_checkpoint
from ops.integrations.transformers import accelerate, routing
from tests.integrations.models import (
    VOCABULARY,
    as_stored,
    assert_close,
    dequantised,
    in_chunks,
    names_in,
    recorded_ops,
    tokens,
    with_fp32_activations,
)

pytestmark = pytest.mark.xdist_group("transformers")

SMALL = {
    **{"vocab_size": VOCABULARY, "hidden_size": 128, "moe_intermediate_size": 128, "num_attention_heads": 2},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "index_n_heads": 32, "index_topk": 2, "swiglu_limit": 1.0},
}
IDS = tokens(length=15)


def loaded(folder, **settings):
    write_random_checkpoint(folder, (0, 4), **SMALL | settings)
    with torch.no_grad():
        return with_fp32_activations(as_stored(folder)), dequantised(folder)(IDS).logits


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    return loaded(tmp_path_factory.mktemp("v4"))


@pytest.fixture
def model(flash):
    return copy.deepcopy(flash[0])


def test_it_runs_on_the_weights_as_they_are(flash, model):
    before = {name: (weight.data_ptr(), weight.dtype) for name, weight in model.state_dict().items()}
    with recorded_ops() as record:
        assert_close(in_chunks(accelerate(model), IDS, [13, 1, 1]), flash[1])
    assert {name: (weight.data_ptr(), weight.dtype) for name, weight in model.state_dict().items()} == before
    operands = (t for call in record.mock_calls for t in (*call.args, *call.kwargs.values()) if torch.is_tensor(t))
    narrow = {weight for weight in before.values() if weight[1].itemsize == 1}
    assert {(t.data_ptr(), t.dtype) for t in operands if t.element_size() == 1} == narrow
    assert {dtype for _, dtype in narrow} == {torch.int8, torch.float8_e4m3fn, torch.float8_e8m0fnu}
    assert {op for names in routing(model).replaced.values() for op in names} == set(names_in(record))
    assert {"linear_fp8", "output_projection", "fused_moe", "moe_route"} <= set(names_in(record))


def test_fp8_experts(tmp_path):
    model, expected = loaded(tmp_path, expert_dtype="fp8")
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.float8_e4m3fn
    assert_close(accelerate(model)(IDS).logits, expected)


def test_eager_attention_a_pickle_and_autograd_need_no_other_kernels(flash, model):
    torch.save(accelerate(model), file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(model(IDS, output_attentions=True).logits, flash[1])
    layer = model.model.layers[0].self_attn.o_a_proj
    with torch.enable_grad():
        model(IDS, labels=IDS).loss.backward()
    assert model.model.embed_tokens.weight.grad.any() and layer.weight.grad is None


@pytest.mark.parametrize(
    ("name", "alter", "cause"),
    [
        ("self_attn.kv_proj", lambda module: setattr(module, "block_size", (64, 64)), r"blocks of \(64, 64\)"),
        ("self_attn.o_b_proj", lambda module: module.bfloat16(), "holds weight in torch.bfloat16"),
        ("self_attn.o_a_proj", lambda module: setattr(module, "n_groups", 4), "not whole blocks"),
        ("mlp.experts", lambda module: module.half(), "holds gate_up_proj_scale_inv in torch.float16"),
        ("mlp.experts", lambda module: setattr(module, "swiglu_alpha", 1.7), "swiglu_alpha"),
    ],
)
def test_what_the_ops_cannot_read_is_refused(model, name, alter, cause):
    alter(model.model.layers[1].get_submodule(name))
    with pytest.raises(hal.ArgumentError, match=rf"layers\.1\.{name} .*{cause}"):
        accelerate(model)
    assert routing(model).replaced == {}
