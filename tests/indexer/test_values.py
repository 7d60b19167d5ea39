"""The indexer ops against values worked out here, and in situations that broke other libraries."""

import math
import struct

import pytest
import torch

import hal
import ops
from hal.op.registry import registry
from tests.support.helpers import each_kernel, explain, reasons, run, sample
from tests.support.values import FN, codes, from_each_kernel, ints


def test_topk():
    call = sample("topk_transform", M=6, L=90, k=8, page_size=7, ragged=True, scores="tied")
    scores, seq_lens, page_table = (tensor.tolist() for tensor in call.tensors.values())
    result = run(call)
    for row, length in enumerate(seq_lens):
        best = sorted(sorted(range(max(0, min(length, 90))), key=lambda p: -scores[row][p])[:8])
        padding = [-1] * (8 - len(best))
        assert result.positions[row].tolist() == best + padding
        assert result.slots[row].tolist() == [page_table[row][p // 7] * 7 + p % 7 for p in best] + padding


def test_the_indexer_caches_bytes(tensor):
    keys, scales = tensor([[1, 2, -1, 0], [4, 4, 4, 4], [0.5] * 4], FN), tensor([[1.5], [7], [-2]])
    cache = tensor(torch.full((2, 2, 8), 9), torch.uint8)
    call = registry["indexer_cache_write"].call(keys, scales, cache, tensor([3, -1, 0], torch.int64))
    first = [0x30] * 4 + [9] * 4 + [*struct.pack("<f", -2)] + [9] * 4
    second = [9] * 4 + [0x38, 0x40, 0xB8, 0] + [9] * 4 + [*struct.pack("<f", 1.5)]
    for _ in each_kernel(call):
        cache.fill_(9)
        assert run(call) is None
        assert cache.flatten(1).tolist() == [first, second]


def test_indexer_logits(tensor):
    def page(keys, scales):
        return [code for key in keys for code in key] + [*struct.pack("<2f", *scales)]

    one, two, minus_one, nan = 0x38, 0x40, 0xB8, 0xFF
    pages = [
        page([[two, two, 0, 0], [nan] * 4], [0.5, math.nan]),
        page([[one, 0, 0, 0], [minus_one, two, 0, 0]], [2, 3]),
    ]
    q, weights = tensor([[[1, 0, 0, 0], [1, 1, 0, 0]]], FN), tensor([[10, -1]])
    paging = tensor(pages, torch.uint8).view(2, 2, 8), tensor([[1, 0, -5]], torch.int32), tensor([3], torch.int32)
    for scores in from_each_kernel("indexer_logits", q, weights, *paging):
        assert scores.tolist() == [[2 * (10 - 1), 3 * (0 - 1), 0.5 * (20 - 4), *[-math.inf] * 3]]


def test_topk_with_negative_and_tiny_lengths(device):
    page_table = ints([[7] * 16] * 4, device)
    call = registry["topk_transform"].call(
        torch.randn(4, 1024, device=device), ints([-4, -1, 0, 1], device), page_table
    )
    for _ in each_kernel(call):
        assert run(call).slots.tolist() == [[-1] * 512] * 3 + [[448] + [-1] * 511]


def test_topk_is_exact_on_close_scores(device):
    call = sample("topk_transform", device, M=2, L=32768, scores="close")
    expected = call.values["scores"].topk(512).indices.sort().values.int()
    for _ in each_kernel(call):
        assert torch.equal(run(call).positions.sort().values, expected)


def test_equal_scores_give_the_first_positions_under_run(device):
    call = sample("topk_transform", device)
    call.values["scores"].fill_(0.0)[:, ::2] = -0.0
    with hal.policy(determinism="run"):
        for _ in each_kernel(call):
            assert all(run(call).positions[0].tolist() == list(range(512)) for _ in range(3))


def test_topk_from_each_rows_start_with_and_without_a_table(tensor):
    scores = tensor([[9, 1, 5, 3, 4, 8]] * 5)
    starts, lengths = tensor([1, 4, -2, 7, 3], torch.int32), tensor([4, 5, 3, 2, 1], torch.int32)
    positions = [[1, 3], [0, 1], [0, 2], [-1, -1], [0, -1]]
    columns, paged = [[2, 4], [4, 5], [0, 2], [-1, -1], [3, -1]], [[21, 11], [20, 21], [20, 10], [-1, -1], [20, -1]]
    for table, slots in ((None, columns), (tensor([[10, 5]] * 5, torch.int32), paged)):
        with hal.policy(determinism="run"):
            for result in from_each_kernel("topk_transform", scores, lengths, table, k=2, page_size=2, starts=starts):
                assert (result.slots.tolist(), result.positions.tolist()) == (slots, positions)


@pytest.mark.parametrize(("form", "reason"), [({"paged": False}, "page_table=None"), ({"shifted": True}, "starts")])
def test_a_topk_kernel_older_than_a_form_never_gets_it(form, reason):
    backend = hal.Backend("test", {"cpu"})

    @backend.kernel("topk_transform", "old")
    def old(lib, scores, seq_lens, page_table, *, k, page_size):
        return ops.indexer.topk_transform_reference(scores, seq_lens, page_table.clone(), k=k, page_size=page_size)

    hal.register(backend)
    hal.prepare(["topk_transform"], "cpu")
    assert explain(sample("topk_transform", L=40, k=4)).chosen == "test.old"
    why = explain(sample("topk_transform", L=40, k=4, **form))
    assert why.chosen == "reference" and reason in reasons(why)["test.old"]


def test_the_gather_lays_the_requests_keys_end_to_end(tensor):
    pages = [[*[2 * page + 1] * 4, *[2 * page + 2] * 4, *struct.pack("<2f", page + 0.5, page + 1)] for page in range(3)]
    cache, table = tensor(pages, torch.uint8).view(3, 2, 8), tensor([[2, 0], [-1, -1], [1, -1]], torch.int32)
    offsets = tensor([1, 4, 4, 5], torch.int32)
    for keys, scales in from_each_kernel("indexer_cache_gather", cache, table, offsets, count=6, fp8_dtype=FN):
        assert codes(keys) == [[code] * 4 for code in (0, 5, 6, 1, 3, 0)] and keys.dtype == FN
        assert scales.flatten().tolist() == [0, 2.5, 3, 0.5, 1.5, 0]


def test_prefill_logits_begin_at_each_rows_own_start(tensor):
    keys, scales = (
        tensor([[1, 0, 0, 0], [-1, 2, 0, 0], [2, 2, 0, 0], [math.nan] * 4], FN),
        tensor([[2], [3], [0.5], [1]]),
    )
    q, weights = tensor([[[1, 0, 0, 0], [1, 1, 0, 0]]] * 4, FN), tensor([[10, -1]] * 4)
    ranges = tensor([-1, 1, 2, 2], torch.int32), tensor([3, 3, 3, 1], torch.int32)
    expected = [[2 * (10 - 1), 3 * (0 - 1), 0.5 * (20 - 4)], [-3, 8], [8], []]
    for width, columns in ((None, 4), (2, 2), (5, 5)):
        for scores in from_each_kernel("indexer_prefill_logits", q, weights, keys, scales, *ranges, width=width):
            assert scores.tolist() == [(row + [-math.inf] * 5)[:columns] for row in expected]


def test_gathered_keys_score_as_they_do_in_their_pages(device):
    q, weights, cache, table, lengths = sample("indexer_logits", device, M=3, heads=8, tokens=100).tensors.values()
    lengths -= ints([0, 41, 7], device)
    offsets = torch.cat([ints([0], device), lengths.cumsum(0).int()])
    gathered = ops.indexer_cache_gather(cache, table, offsets, count=252, fp8_dtype=FN)
    scores = ops.indexer_prefill_logits(q, weights, *gathered, offsets[:-1], offsets[1:], width=128)
    torch.testing.assert_close(scores, ops.indexer_logits(q, weights, cache, table, lengths), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    ("op", "name", "place", "value", "message"),
    [
        ("indexer_cache_gather", "offsets", 2, -1, "offsets: expected entries that are not negative"),
        ("indexer_cache_gather", "page_table", (1, 1), 6, r"pages from 0 to 5 .* 6 at \[1, 1\]"),
        ("indexer_prefill_logits", "scales", 100, -1, r"scales: expected no negative scale .* at \[100, 0\]"),
    ],
)
def test_a_broken_precondition_of_the_prefill_form_is_named(op, name, place, value, message):
    call = sample(op, **registry[op].contract.samples[0])
    run(call)
    call.values[name][place] = value
    with pytest.raises(hal.ArgumentError, match=message):
        run(call)
