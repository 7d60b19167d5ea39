"""The CUDA compressor at each of its tilings, and the kernels that guess their indices before the PDL wait."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

import hal
from hal.backend.comparison import results_of, same_bits
from tests.support.helpers import assert_meets_contract, present, results, run, sample

pytestmark = pytest.mark.gpu

INDEXER = {"d": 128, "cache_kind": "indexer", "hadamard": True}
NARROW_INDICES = dict.fromkeys(("position_dtype", "state_slot_dtype", "slot_dtype"), "int32")


def forced(op, kernel, device, **case):
    hal.configure(force={op: present(op, kernel, device).id})
    return sample(op, device, **case)


@pytest.mark.parametrize(
    "case",
    [
        {"M": 700, "B": 100, "R": 12, "state_page_size": 5, "page_size": 3, "weight_dtype": "float16"},
        {"M": 3001, "B": 2, "r": 8, "R": 512, **NARROW_INDICES},
        {"M": 3001, "B": 900, "R": 128, "page_size": 3, "weight_dtype": "float32", **INDEXER},
        {"M": 100, "r": 128, **NARROW_INDICES},
        {"M": 2400, "B": 60, "r": 64, "overlap": True},
    ],
    ids=str,
)
def test_a_crowd_of_rows_stores_what_a_few_at_a_time_do(device, case):
    call = forced("compress_kv", "nvidia.cuda", device, ends="some", **case)
    assert_meets_contract(call)

    def in_parts():
        for first in range(0, case["M"], 20):
            rows = {name: tensor[first : first + 20] for name, tensor in call.per_row.items()}
            run(call.op.checked(call.values | rows))

    assert same_bits(results(call), results_of(call, in_parts))


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("qkv_prepare", {}),
        ("qkv_prepare", {"D": 96, "packed": False, "dtype": "float32"}),
        ("qkv_prepare", {"D": 1024, "heads": 16, "packed": False, "dtype": "float32"}),
        ("indexer_query", {"hadamard": True}),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_in_each_of_the_triton_tilings(device, op, case):
    call = forced(op, "nvidia.triton_pdl", device, M=600, **case)
    whole = results(call)[0]
    for count in (1, 32):
        assert same_bits(results(call.rows(torch.arange(count, device=device)))[:1], (whole[:count],))


@pytest.mark.parametrize(
    "case", [{"hadamard": True}, {"heads": 35, "R": 16, "dtype": "float16", "weight_dtype": "float16"}], ids=str
)
def test_a_query_has_the_same_bits_at_each_width_and_with_any_strides(device, case):
    call = forced("indexer_query", "nvidia.cuda", device, M=600, **case)
    assert_meets_contract(call)
    q, weights = call.values["q"], call.values["weights"]
    views = {"q": q.transpose(0, 1).contiguous().transpose(0, 1), "weights": weights.T.contiguous().T}
    whole = results(call.with_tensors(views))
    for count in (1, 33):
        assert same_bits(results(call.rows(slice(count))), tuple(result[:count] for result in whole))


def test_tokens_and_the_table_may_have_any_strides(device):
    call = forced("compress_kv", "nvidia.cuda", device, M=12, B=4)
    kv, score, table = (call.values[name] for name in ("kv", "score", "state_table"))
    shifted = torch.cat([score[:, :1], score], 1)[:, 1:]
    views = {"kv": kv.T.contiguous().T, "score": shifted, "state_table": table.T.contiguous().T}
    assert same_bits(results(call), results(call.with_tensors(views)))


@triton.jit
def _copy_late(source, to, count, BLOCK: tl.constexpr):
    gdc_launch_dependents()
    at = tl.arange(0, BLOCK)
    for _ in range(500):
        tl.atomic_add(source + at, 0, at < count)
    tl.store(to + at, tl.load(source + at, at < count), at < count)


@pytest.mark.parametrize(
    ("op", "kernel", "case", "name"),
    [
        *(("compress_kv", "nvidia.cuda", {"ends": "some"}, name) for name in ("positions", "requests", "state_table")),
        *(("compress_kv", "nvidia.cuda", {"r": 128}, name) for name in ("positions", "requests", "state_table")),
        ("qkv_prepare", "nvidia.triton_pdl", {}, "positions"),
        *(("indexer_query", "nvidia.triton_pdl", {"heads": heads}, "positions") for heads in (8, 64)),
        *(("indexer_query", "nvidia.cuda", {"position_dtype": dtype}, "positions") for dtype in ("int32", "int64")),
        *(("indexer_logits", "nvidia.cuda", {}, name) for name in ("page_table", "seq_lens")),
    ],
    ids=str,
)
@pytest.mark.parametrize("stale", [3, -1, 2**31 - 1])
def test_indices_may_come_from_a_kernel_that_is_still_running(device, op, kernel, case, name, stale):
    call = forced(op, kernel, device, M=8, **case)
    expected, indices = results(call), call.values[name]
    true, graph = indices.clone(), torch.cuda.CUDAGraph()

    def overlapped():
        indices.fill_(stale)
        _copy_late[(1,)](true, indices, true.numel(), triton.next_power_of_2(true.numel()))
        return run(call)

    results_of(call, overlapped)
    with torch.cuda.graph(graph):
        returned = overlapped()
    assert same_bits(results_of(call, lambda: graph.replay() or returned), expected)
