"""Accelerated transformers models on the GPU's kernels."""

import pytest
import torch
from accelerate.hooks import attach_align_device_hook_on_blocks

import hal
from ops.deepseek_v4 import write_random_checkpoint
from ops.integrations.transformers import accelerate
from tests.integrations.models import (
    as_stored,
    dequantised,
    in_chunks,
    left_padded,
    names_in,
    recorded_ops,
    small_llama,
    small_v4,
    tokens,
    with_routed_copy,
)

pytestmark = pytest.mark.gpu

# Flash's heads. Every expert and entry is chosen, since a near tie may fall either way in bf16.
WITHOUT_CHOICES = {
    "hidden_size": 1024,
    "moe_intermediate_size": 256,
    "num_attention_heads": 64,
    "head_dim": 512,
    "partial_rotary_factor": 0.125,
    "sliding_window": 128,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_experts_per_tok": 8,
}


@pytest.fixture(autouse=True)
def only_kernels(device):
    with torch.no_grad(), hal.policy(disable=["reference"]):
        yield


def errors(actual, expected):
    """Relative L2, for each token."""
    return (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)


def test_v4_in_fp32_follows_stock(device):
    stock, routed = with_routed_copy(small_v4().to(device))
    ids = tokens().to(device)
    expected, actual = (in_chunks(model, ids, [24, 1, 1, 1, 1, 1], left_padded(ids)) for model in (stock, routed))
    # The mHC projection may use TF32, which can turn a router's or the indexer's near tie for a few tokens.
    assert errors(actual, expected).quantile(0.75) < 5e-3


def test_v4_in_bf16_is_as_close_to_fp32_as_stock_is(device):
    model = small_v4(**WITHOUT_CHOICES).to(device).bfloat16()
    ids, chunks = tokens(length=164).to(device), [160, 1, 1, 1, 1]
    stock, routed = (in_chunks(each, ids, chunks) for each in with_routed_copy(model))
    expected = in_chunks(model.float(), ids, chunks)
    assert errors(routed, expected).mean() < 1.2 * errors(stock, expected).mean() < 0.1


def test_decoding_never_waits_for_the_gpu_and_repeats_its_bits(device):
    _, routed = with_routed_copy(small_v4(**WITHOUT_CHOICES).to(device).bfloat16())
    ids = tokens(length=164).to(device)

    def decode(sync_mode):
        cache = routed(ids[:, :160]).past_key_values
        torch.cuda.set_sync_debug_mode(sync_mode)
        try:
            return torch.cat([routed(step, past_key_values=cache).logits for step in ids[:, 160:].split(1, 1)], 1)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with hal.policy(determinism="run"):
        assert torch.equal(decode("default"), decode("error"))


@pytest.mark.parametrize("offloaded", [None, "cpu", "disk"])
def test_the_released_format_stays_as_stored_and_is_as_close_to_fp32_as_stock_bf16(device, tmp_path, offloaded):
    folder = write_random_checkpoint(tmp_path / "v4", num_experts_per_tok=8)
    parts = ["lm_head", *(f"model.{name}" for name in ("embed_tokens", "norm", "rotary_emb", "hc_head"))]
    places = dict.fromkeys([*parts, *(f"model.layers.{index}" for index in range(3))], device.index or 0)
    places["model.layers.1"] = offloaded or places["lm_head"]
    routed = as_stored(folder, device_map=places, offload_folder=tmp_path / "offload")
    size, ids, chunks = routed.get_memory_footprint(), tokens(length=140).to(device), [137, 1, 1, 1]
    actual = in_chunks(accelerate(routed), ids, chunks)
    assert routed.get_memory_footprint() == size
    stock = dequantised(folder).to(device)
    expected = in_chunks(stock, ids, chunks)
    assert (
        errors(actual, expected).mean() < 1.2 * errors(in_chunks(stock.bfloat16(), ids, chunks), expected).mean() < 0.1
    )


def test_layers_that_run_on_different_devices(device):
    """With one GPU, the middle layer runs on the CPU."""
    other = (
        torch.device("cuda", ((device.index or 0) + 1) % count) if (count := torch.cuda.device_count()) > 1 else "cpu"
    )
    stock, routed = (small_v4().to(device) for _ in range(2))
    places = {**dict.fromkeys(("model.layers.0", "model.layers.2"), device), "model.layers.1": other}
    places |= dict.fromkeys(("model.embed_tokens", "model.hc_head", "model.norm", "lm_head"), device)
    attach_align_device_hook_on_blocks(routed, execution_device=places, skip_keys=["past_key_values"])
    ids = tokens().to(device)
    with hal.policy(disable=[]), recorded_ops() as record:
        chunks = [24, 1, 1, 1, 1, 1]
        expected, actual = (in_chunks(model, ids, chunks, left_padded(ids)) for model in (stock, accelerate(routed)))
    assert len({call.args[0].device for call in record.sparse_mla_decode.call_args_list}) == 2
    assert names_in(record, "mhc") == ["mhc_pre", "mhc_post_pre", "mhc_post"] * 3 * len(chunks)
    assert errors(actual, expected).quantile(0.75) < 5e-3


def test_llama_follows_stock(device):
    stock, routed = with_routed_copy(small_llama().to(device))
    ids = tokens().to(device)
    with recorded_ops() as record:
        assert errors(routed(ids).logits, stock(ids).logits).max() < 1e-4
    assert set(names_in(record)) == {"rms_norm", "swiglu"}
