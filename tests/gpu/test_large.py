"""Offsets past 2^31 in the norms, the GEMMs and the caches."""

import pytest
import torch

import hal
from hal.backend.comparison import Judge, same_bits
from tests.support.helpers import each_kernel, explain, results, run, sample

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("much memory")]


@pytest.fixture(autouse=True)
def much_memory():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GB")
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("op", "case"),
    [
        *((op, {"M": 530000}) for op in ("rms_norm", "add_rms_norm", "quant_fp8")),
        ("swiglu", {"M": 1060000}),
        ("gemm_fp8_block", {"M": 530000, "N": 128}),
        ("gemm_fp8_block", {"M": 530000, "K": 128}),
        ("grouped_gemm", {"M": 530000, "G": 3, "N": 128, "K": 4096}),
        ("grouped_gemm", {"M": 530000, "G": 3, "K": 128, "dtype": "fp8"}),
        ("indexer_logits", {"M": 2100, "tokens": 128, "P": 2**14}),
        ("sparse_mla_decode", {"M": 66000, "W": 64, "C": 64, "prefill": True}),
    ],
)
def test_the_last_of_many_rows(device, op, case):
    call = sample(op, device, **case)
    assert max(t.numel() for t in (*call.tensors.values(), *call.op.as_tuple(run(call)))) > 2**31
    last = call.rows(torch.arange(call.row_count - 3, call.row_count, device=device))
    judge = Judge(last, watch_large_inputs=False)
    with hal.policy(disable={"reference"}):
        for kernel in each_kernel(call):
            tail = call.op.as_result([result[-3:].clone() for result in results(call)])
            assert judge(explain(call).eligible[0].declared, lambda *_, tail=tail: tail)[1] is None, kernel


def at_the_end(small, elements=2**32):
    """A zeroed tensor of over that many elements that ends in `small`, and where along it `small` starts."""
    start = elements // small[0].numel() + 1
    large = small.new_empty(start + len(small), *small.shape[1:])
    large.view(torch.uint8).zero_()
    large[start:] = small
    return large, start


@pytest.mark.parametrize(
    ("op", "case", "pointers"),
    [
        ("indexer_logits", {}, {"k_cache": "page_table"}),
        ("indexer_cache_write", {}, {"k_cache": "slots"}),
        ("sparse_cache_write", {}, {"cache": "slots"}),
        ("sparse_cache_write", {"packed": False}, {"cache": "slots"}),
        ("sparse_cache_write", {"D": 576}, {"cache": "slots"}),
        ("sparse_mla_decode", {"D": 576, "v_dim": 512, "compressed": False}, {"window_cache": "window_slots"}),
        ("sparse_mla_decode", {}, {"window_cache": "window_slots", "compressed_cache": "compressed_slots"}),
        ("sparse_mla_decode", {"packed": False, "compressed": False}, {"window_cache": "window_slots"}),
    ],
)
def test_pages_at_the_end_of_a_large_cache(device, op, case, pointers):
    call = moved = sample(op, device, M=3, **case)
    for cache, pointer in pointers.items():
        large, start = at_the_end(call.values[cache])
        shift = start if pointer == "page_table" else start * large.shape[1]
        moved = moved.with_tensors({cache: large, pointer: call.values[pointer] + shift})
    for kernel in each_kernel(moved):
        found = results(moved)
        if call.written:
            assert not found[0][:start].view(torch.uint8).max(), kernel
            found = (found[0][start:],)
        assert same_bits(found, results(call)), kernel


@pytest.mark.parametrize("dtype", ["bfloat16", "fp8"])
def test_the_last_of_many_experts(device, dtype):
    call = sample("grouped_gemm", device, M=5, G=2, dtype=dtype)
    large, start = at_the_end(call.values["b"])
    changed = {"b": large, "offsets": torch.nn.functional.pad(call.values["offsets"], (start, 0))}
    if dtype == "fp8":
        changed["b_scale"] = torch.nn.functional.pad(call.values["b_scale"], (0, 0, 0, 0, start, 0), value=1.0)
    moved, judge = call.with_tensors(changed), Judge(call)
    for kernel in each_kernel(moved):
        assert judge(explain(moved).eligible[0].declared, lambda *_: run(moved))[1] is None, kernel
