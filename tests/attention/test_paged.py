"""`paged_attention` and `kv_cache_write` against values worked out apart from their references."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import hal
import ops
from hal.backend.comparison import relative_error, same_bits
from hal.op.inputs import Inputs
from tests.support.helpers import each_kernel, explain, run, sample
from tests.support.values import ints

HEADS = {"heads": 4, "kv_heads": 2, "D": 16}


def batch(device, requests, padding=0, **case):
    """`requests` holds each one's queries and length."""
    queries, lengths = zip(*requests, strict=True)
    call = sample("paged_attention", device, T=sum(queries) + padding, B=len(requests), tokens=max(lengths), **case)
    starts = ints([0, *queries], device).cumsum(0, dtype=torch.int32)
    return call.with_tensors({"seq_lens": ints(lengths, device), "query_starts": starts})


def by_sdpa(q, k_cache, v_cache, page_table, seq_lens, query_starts, *, softmax_scale, window, sinks, k_scale, v_scale):
    out = torch.zeros_like(q, dtype=torch.float64)
    for pages, length, start, end in zip(page_table, seq_lens, query_starts, query_starts[1:], strict=False):
        k, v = (
            cache.double()[pages].flatten(0, 1)[:length] * (1 if scale is None else scale[:, None])
            for cache, scale in ((k_cache, k_scale), (v_cache, v_scale))
        )
        earlier = int(length - (end - start))
        seen = q.new_ones(end - start, length, dtype=torch.bool).tril(earlier).triu(earlier + 1 - (window or 2**20))
        bias = torch.where(seen, 0, -math.inf).double().expand(q.shape[1], -1, -1)
        if sinks is not None:  # One more key, of zeros, whose bias is the sink.
            k, v = (torch.cat([rows, 0 * rows[:1]]) for rows in (k, v))
            bias = torch.cat([bias, sinks.double()[:, None, None].expand(-1, end - start, 1)], 2)
        heads_first = (rows.transpose(0, 1) for rows in (q[start:end].double(), k, v))
        attended = scaled_dot_product_attention(*heads_first, bias, scale=softmax_scale, enable_gqa=True)
        out[start:end] = attended.transpose(0, 1)
    return out


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"window": 33, "softmax_scale": -0.4},
        {"sink_dtype": "float32"},
        {"kv_dtype": "float8_e4m3fn", "head_scales": True},
    ],
    ids=str,
)
def test_a_mixed_batch_agrees_with_torchs_attention(device, case):
    call = batch(device, [(1, 600), (20, 20), (0, 9), (5, 70)], padding=2, **HEADS, **case)
    expected = by_sdpa(**call.values)
    for kernel in each_kernel(call):
        found = run(call)
        assert relative_error(found, expected) < 5e-3, kernel
        assert not found[-2:].any(), kernel


def test_equal_keys_give_the_mean_of_the_values_in_the_window(device):
    call = batch(device, [(3, 40)], window=4, dtype="float32", **HEADS)
    call.values["k_cache"].fill_(1)
    call.values["v_cache"][call.values["page_table"][0]] = torch.arange(48.0, device=device).view(3, 16, 1, 1)
    for kernel in each_kernel(call):
        assert run(call)[:, 0, 0].tolist() == pytest.approx([35.5, 36.5, 37.5]), kernel


def test_our_kernels_read_nothing_before_the_window_or_after_the_length(device):
    call = batch(device, [(2, 200)], window=50, **HEADS)
    expected, pages = by_sdpa(**call.values), call.values["page_table"][0]
    for name in ("k_cache", "v_cache"):
        call.values[name][pages[:9]] = call.values[name][pages[9], :5] = math.nan
        call.values[name][pages[12], 8:] = math.nan
    for kernel in ("reference", "portable.triton", "portable.triton_invariant"):
        with hal.policy(force={"paged_attention": kernel}):
            assert relative_error(run(call), expected) < 5e-3, kernel


@pytest.mark.parametrize("case", [{}, {"window": 600, "sink_dtype": "float32"}], ids=str)
def test_under_batch_a_token_has_the_same_bits_in_prefill_and_in_decode(device, monkeypatch, case):
    """Our kernel splits the decodes. Without a workspace it must keep the prefill whole, as it does a large one."""
    queries = 40 if device.type == "cpu" else 1100
    call = batch(device, [(queries, 1100)], dtype="float32", **HEADS, **case)
    with hal.policy(determinism="batch"):
        kernels = [candidate.kernel for candidate in explain(call).eligible]
        assert "portable.triton_invariant" in kernels
        for kernel in kernels:
            with hal.policy(force={"paged_attention": kernel}):
                with monkeypatch.context() as patch:
                    patch.setattr("backends.portable.attention.paged._WORKSPACE_BYTES", 0)
                    prefill = run(call)
                for token in (0, queries // 2, queries - 1):
                    alone = {"q": call.values["q"][token : token + 1], "query_starts": ints([0, 1], device)}
                    decode = call.with_tensors(alone | {"seq_lens": ints([1101 - queries + token], device)})
                    assert same_bits((run(decode)[0],), (prefill[token],)), (kernel, token)


def test_rows_land_in_their_slots_of_a_cache_that_holds_k_and_v_together(device):
    make = Inputs(device)
    k, v = make.normal(4, 2, 2, 8, dtype="bf16").unbind(1)
    memory = make.empty(3, 2, 4, 16, dtype="bf16")
    k_cache, v_cache = memory.transpose(1, 2).split(8, dim=3)
    call = sample("kv_cache_write", device).op.call(k, v, k_cache, v_cache, ints([6, -1, 12, 8], device))
    expected = torch.zeros_like(memory)
    expected[1, :, 2], expected[2, :, 0] = torch.cat([k, v], 2)[[0, 3]]
    for kernel in each_kernel(call):
        memory.zero_()
        run(call)
        assert torch.equal(memory, expected), kernel


@pytest.mark.parametrize(("dtype", "largest"), [("float8_e4m3fn", 448), ("float8_e4m3fnuz", 240)])
def test_an_fp8_cache_gets_the_values_over_their_scale_and_saturates(device, dtype, largest):
    call = sample("kv_cache_write", device, T=1, kv_heads=2, D=4, kv_dtype=dtype, head_scales=True)
    rows = torch.tensor([1.0, -3.0, 1e4, -math.inf], device=device)
    for name, values in {"k": rows, "v": rows, "slots": 0, "k_scale": 0.5, "v_scale": rows[:2].abs()}.items():
        call.values[name][:] = values
    for kernel in each_kernel(call):
        call.values["k_cache"].view(torch.uint8).zero_()
        run(call)
        assert call.values["k_cache"][0, 0].float().tolist() == [[2, -6, largest, -largest]] * 2, kernel
        assert call.values["v_cache"][0, 0, :, :2].float().tolist() == [[1, -3], [0.34375, -1]], kernel


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ({"heads": 6}, lambda v: {"q": v["q"][:, :5]}, "q: expected a multiple of the caches' 2 KV heads, got 5"),
        ({}, lambda v: {"query_starts": v["seq_lens"]}, r"query_starts: expected shape \[2\]"),
        ({}, lambda v: {"v_cache": v["v_cache"][1:]}, "v_cache: expected shape"),
        ({}, lambda v: {"window": 0}, "window: expected an int from 1"),
        ({}, lambda v: {"k_scale": torch.ones(1)}, "k_scale: expected None, since the caches are not fp8"),
        ({"kv_dtype": "fp8"}, lambda v: {"v_scale": None}, "v_scale: .* which fp8 caches need, got None"),
        ({"kv_dtype": "fp8"}, lambda v: {"k_scale": torch.ones(3)}, r"k_scale: .* got shape \[3\]"),
    ],
)
def test_a_wrong_argument_is_named(case, change, message):
    values = sample("paged_attention", tokens=20, **HEADS | case).values
    with pytest.raises(hal.ArgumentError, match=message):
        ops.paged_attention(**values | change(values))
