import pytest
import torch

import hal
import ops
from hal.definition import registry
from tests.support.helpers import run, sample, smallest

EVERY_TENSOR = [(op, name) for op in ops.names() for name in smallest(op).tensors]
FAULTS = {
    "rank": lambda tensor: tensor[None],
    "dtype": lambda tensor: tensor.to(torch.int8),
    "type": lambda tensor: tensor.tolist(),
    "layout": lambda tensor: tensor.to_sparse(),
}


@pytest.mark.parametrize(("op", "name"), EVERY_TENSOR)
def test_a_wrong_tensor_is_named_even_after_a_warm_call(op, name):
    call = smallest(op)
    run(call)
    for fault in FAULTS.values():
        with pytest.raises(hal.ArgumentError, match=f"^{op}: {name}: expected .+, got .+"):
            run(call.with_tensors({name: fault(call.values[name])}))
    if len(call.tensors) > 1:
        with pytest.raises(hal.ArgumentError, match="expected device"):
            run(call.with_tensors({name: call.values[name].to("meta")}))


@pytest.mark.parametrize(
    ("op", "name", "cut", "message"),
    [
        ("hc_combine", "pre", (slice(1),), r"pre: expected shape \[M=3, n=4\], got shape \[1, 4\]"),
        ("mhc_post", "comb", (..., slice(3)), r"comb: expected shape \[M=3, n=4, n=4\]"),
        ("mhc_pre", "weight", (slice(4),), r"weight: expected shape \[24, 256\]"),
        ("hc_head", "residual", (..., slice(0)), "H of at least 1"),
        ("gemm_bf16_fp32", "b", (..., slice(5)), r"b: expected shape \[N=64, K=256\]"),
        ("topk_transform", "page_table", (slice(1),), "page_table"),
        ("markov_greedy_step", "base_logits", (..., slice(299)), "at least V=300 columns"),
        ("markov_greedy_step", "w1", (..., slice(5)), r"w1: expected shape \[any, R=32\]"),
        ("mla_decode", "kv_cache", (..., slice(512)), "D=576"),
    ],
)
def test_a_wrong_size_says_what_was_expected(op, name, cut, message):
    call = smallest(op)
    with pytest.raises(hal.ArgumentError, match=message):
        run(call.with_tensors({name: call.values[name][cut]}))


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("mhc_pre", "sinkhorn_iters", 0),
        ("mhc_pre", "rms_eps", -1.0),
        ("hc_head", "hc_eps", float("nan")),
        ("gemm_bf16_fp32", "lossy", "yes"),
        ("topk_transform", "k", 0),
        ("topk_transform", "page_size", 6.4),
        ("mla_decode", "softmax_scale", None),
        ("mla_decode", "v_dim", 577),
        ("mla_decode", "max_splits", 0),
        ("mla_decode", "kv_scale", torch.ones(2)),
        ("mla_decode", "q_scale", 1.0),
        ("grouped_splits", "last_dim", 0),
        ("grouped_splits", "device", "nowhere"),
    ],
)
def test_a_wrong_option_is_named(op, name, value):
    with pytest.raises(ValueError, match=f"{name}: expected") as caught:
        run(smallest(op).with_tensors({name: value}))
    assert isinstance(caught.value, hal.ArgumentError)


def test_fp8_needs_its_scale():
    with pytest.raises(hal.ArgumentError, match="kv_scale"):
        run(sample("mla_decode", tokens=64, kv_dtype="fp8").with_tensors({"kv_scale": None}))


@pytest.mark.parametrize("sizes", [[2**31 - 1, 1], [3, -1], [2**62, 2**62]])
def test_host_sizes_are_checked_on_every_call(sizes):
    ops.grouped_splits(torch.tensor([1, 1]), last_dim=2)
    with pytest.raises(hal.ArgumentError, match="split_sizes"):
        ops.grouped_splits(torch.tensor(sizes), last_dim=2)


@pytest.mark.parametrize("op", ops.names())
def test_a_case_can_be_rebuilt_from_a_call(op):
    for case in registry[op].contract.samples[:3]:
        described = sample(op, **case).case
        assert sample(op, **described).case == described
