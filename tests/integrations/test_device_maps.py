"""Models under the hooks of a device map. Here all run on the CPU; tests/gpu has layers on different devices."""

import pytest
from accelerate import dispatch_model
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_submodules

import hal
from ops.integrations.transformers import accelerate
from tests.integrations.models import assert_close, in_chunks, names_in, recorded_ops, small_llama, small_v4, tokens

pytestmark = pytest.mark.xdist_group("transformers")

FUSED = ["mhc_pre", *["mhc_post_pre"] * 5, "mhc_post"]


def dispatched(model, folder, offloaded=None):
    """Each layer has its own entry, and so has each part of one that is offloaded in part."""

    def entries(name, module):
        if name in ("", "model", "model.layers") or (offloaded or "").startswith(f"{name}."):
            children = module.named_children()
            return {k: v for part, child in children for k, v in entries(f"{name}.{part}".lstrip("."), child).items()}
        return {name: "disk" if name == offloaded else "cpu"}

    return dispatch_model(model, entries("", model), offload_dir=folder, skip_keys="past_key_values", force_hooks=True)


@pytest.mark.parametrize(
    ("offloaded", "mixes"),
    [
        (None, FUSED),
        ("model.layers.1.mlp.experts", FUSED),
        ("model.layers.1.self_attn", FUSED),
        ("model.layers.1", ["mhc_pre", "mhc_post_pre", "mhc_post", *["mhc_pre"] * 3, "mhc_post_pre", "mhc_post"]),
    ],
)
def test_the_ops_run_and_fuse_wherever_the_weights_stay(tmp_path, offloaded, mixes):
    expected = in_chunks(small_v4(), tokens(), [28, 1])
    model = accelerate(dispatched(small_v4(), tmp_path, offloaded))
    assert any(weight.is_meta for weight in model.parameters()) == bool(offloaded)
    with recorded_ops() as record:
        assert_close(in_chunks(model, tokens(), [28, 1]), expected)
    assert names_in(record, "mhc") == mixes * 2
    assert [names_in(record).count(op) for op in ("sparse_mla_decode", "fused_moe", "moe_route")] == [6] * 3


def test_the_hooks_may_come_afterwards_or_be_gone(tmp_path):
    expected, once_hooked = small_v4()(tokens()).logits, dispatched(small_v4(), tmp_path)
    remove_hook_from_submodules(once_hooked)
    for model in (dispatched(accelerate(small_v4()), tmp_path, "model.layers.1.mlp"), accelerate(once_hooked)):
        with recorded_ops() as record:
            assert_close(model(tokens()).logits, expected)
        assert names_in(record, "mhc") == FUSED


def test_llama(tmp_path):
    model = accelerate(dispatched(small_llama(), tmp_path, "model.layers.1"))
    with recorded_ops() as record:
        assert_close(model(tokens()).logits, small_llama()(tokens()).logits)
    assert names_in(record).count("rms_norm") == 5


def test_a_hook_that_does_anything_else_or_wraps_another_forward_is_refused(tmp_path):
    hooked, patched = small_v4(), small_v4()
    add_hook_to_module(hooked.model.norm, ModelHook())
    patched.model.norm.forward = print
    for model in (hooked, dispatched(patched, tmp_path)):
        with pytest.raises(hal.ArgumentError, match=r"model\.norm has had its forward replaced"):
            accelerate(model)
