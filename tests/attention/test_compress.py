"""`compress_kv` against a whole sequence pooled here, however the tokens are dealt out to calls."""

import math

import pytest
import torch

import hal
import ops
from hal.backend.comparison import Judge, error_of, relative_error, same_bits, tolerance_of
from hal.op.inputs import Inputs
from hal.op.registry import registry
from ops.attention import entries
from ops.rope import make_cos_sin
from tests.support.helpers import CPU, each_kernel, results, run, sample, with_padded_pages
from tests.support.values import FN, sylvester


class Requests:
    """Two of them, with vLLM's page sizes, and pages that lie apart as in its shared allocation."""

    def __init__(self, device, ratio, d, width, hadamard=False):
        make, channels, self.length = Inputs(device), d * (1 + (ratio == 4)), 2 * ratio + 6
        self.ratio, self.d, self.width, self.hadamard, self.device = ratio, d, width, hadamard, device
        self.projected = make.normal(2, self.length, 2 * channels + 64, std=2.0)
        self.ape, self.weight = make.normal(ratio, channels), make.normal(d, mean=1.0, std=0.3)
        self.cos_sin = make_cos_sin(make, self.length, 8)
        self.page, self.page_size = (4, 64) if ratio == 4 else (8, 2)
        self.table = make.permutation(2, -(-self.length // self.page))
        self.entry_slots = make.permutation(4 * self.page_size)[:8].view(2, 4)

    def empty_caches(self):
        memory = torch.full((self.table.numel(), self.page + 1, 2 * self.ape.shape[1]), math.nan, device=self.device)
        cache = torch.zeros(4, self.page_size, self.width, dtype=torch.uint8, device=self.device)
        return memory[:, 1:], cache.float() if self.width == self.d else with_padded_pages(cache)

    def call(self, state, cache, spans, keeps_all=True):
        """`spans` has a request, its first position and its end."""
        rows = [(request, p, end) for request, first, end in spans for p in range(first, end)]
        requests, positions, ends = torch.tensor(rows, device=self.device).T.contiguous()
        kv, score, _ = self.projected[requests, positions].split([self.ape.shape[1]] * 2 + [64], 1)
        state_slots = self.table[requests, positions // self.page] * self.page + positions % self.page
        state_slots = state_slots.where((positions >= ends - self.ape.numel() // self.d) | keeps_all, -1)
        tokens = kv, score, self.ape, self.weight, positions, self.cos_sin
        slots = self.entry_slots[requests, positions // self.ratio]
        paged = state, state_slots, self.table, requests.int(), cache, slots
        return registry["compress_kv"].call(*tokens, *paged, hadamard=self.hadamard, fp8_dtype=FN)

    def entry(self, request, index):
        """From the definition, a token at a time."""
        d, ratio, channels, values, gates = self.d, self.ratio, self.ape.shape[1], [], []
        for window, half in [(index - 1, 0), (index, d)] if ratio == 4 else [(index, 0)]:
            for place in range(ratio if window >= 0 else 0):
                token = self.projected[request, window * ratio + place].double()
                values.append(token[half : half + d])
                gates.append((token[channels + half : channels + half + d] + self.ape[place, half : half + d]).exp())
        pooled = sum(value * gate for value, gate in zip(values, gates, strict=True)) / sum(gates)
        pooled = pooled / (pooled.square().mean() + 1e-6).sqrt() * self.weight
        turn = torch.complex(*self.cos_sin[index * ratio].double().chunk(2))
        pooled[-8:] = torch.view_as_real(torch.complex(pooled[-8::2], pooled[-7::2]) * turn).flatten()
        return sylvester(d).to(pooled) @ pooled if self.hadamard else pooled


@pytest.mark.parametrize(
    ("ratio", "d", "width", "hadamard", "bound"),
    [(4, 16, 16, False, 1e-5), (128, 16, 16, False, 1e-5), (4, 512, 584, False, 4e-2), (4, 128, 132, True, 4e-2)],
)
def test_prefill_decode_and_rejected_drafts_store_the_same_entries(device, ratio, d, width, hadamard, bound):
    both = Requests(device, ratio, d, width, hadamard)
    length, count = both.length, both.length // ratio
    start = 1 if ratio == 4 else ratio - 3  # Where decoding begins.
    expected = torch.stack([both.entry(request, index) for request in range(2) for index in range(count)])
    for kernel in each_kernel(both.call(*both.empty_caches(), [(0, 0, 1)])):
        if ratio == 128 and device == CPU and kernel != "reference":
            continue  # The interpreter takes a row at a time. The next test has its long windows.
        state, prefilled = both.empty_caches()
        run(both.call(state, prefilled, [(1, 0, length), (0, 0, length)], keeps_all=False))
        found = entries.loaded(prefilled, both.entry_slots[:, :count].flatten(), d, FN)
        assert relative_error(found, expected) < bound, kernel

        state, cache = both.empty_caches()
        run(both.call(state, cache, [(0, 0, start), (1, 0, start + 1)], keeps_all=False))
        for position in range(start, start + 7):  # A token of one request; one and two wrong drafts of the other.
            drafted = both.call(state, cache, [(0, position, position + 1), (1, position + 1, position + 4)])
            drafted.values["kv"][2:] += 1
            run(drafted)
        run(both.call(state, cache, [(0, start + 7, length), (1, start + 8, length)]))
        if kernel == "reference":  # Only under "batch" does it promise the same bits.
            assert relative_error(entries.loaded(cache, both.entry_slots[:, :count].flatten(), d, FN), expected) < bound
        else:
            assert same_bits((cache,), (prefilled,)), kernel


def test_a_long_window_has_the_same_bits_wherever_a_call_cuts_it(device):
    both = Requests(device, 128, *((16, 16) if device == CPU else (512, 584)))
    state, cache = both.empty_caches()
    run(both.call(state, cache, [(0, 0, 128)]))
    with hal.policy(determinism="batch"):
        for kernel in each_kernel(both.call(state, cache, [(0, 127, 128)])):
            found = [results(both.call(state, cache.zero_(), [(0, first, 128)]))[1] for first in (127, 110)]
            assert same_bits(found[:1], found[1:]), kernel
            entry = entries.loaded(found[0], both.entry_slots[0, :1], both.d, FN)
            assert relative_error(entry[0], both.entry(0, 0)) < (1e-5 if both.d == 16 else 4e-2), kernel


def test_rows_of_padding_may_hold_anything_and_write_nothing(device):
    call = sample("compress_kv", device, M=4, d=128, cache_kind="indexer")
    given = call.values
    given["slots"][:], given["state_slots"][:], given["requests"][:], given["kv"][:] = -1, -1, 99, math.nan
    given["positions"][:2] = -1
    for kernel in each_kernel(call):
        assert same_bits(results(call), (given["state"], given["cache"])), kernel


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda given: {"kv": given["kv"].roll(128, 1)}, id="the halves swapped"),
        pytest.param(lambda given: {"cos_sin": given["cos_sin"].roll(-3, 0)}, id="turned at the last token"),
        pytest.param(lambda given: {"hadamard": True}, id="a Hadamard too many"),
        pytest.param(lambda given: {"eps": 0.01}, id="a scale that is a little off"),
    ],
)
def test_a_wrong_entry_is_caught(fault):
    call = sample("compress_kv", M=2, d=128, cache_kind="indexer")
    expected = Judge(call).expected
    found = expected[0], results(call.op.checked(call.values | fault(call.values)))[1]
    assert error_of(call, found, expected) > tolerance_of(call, found)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("positions", lambda positions: positions + 400, "positions: expected tokens within cos_sin and state_table"),
        ("requests", lambda requests: requests + 1, "requests: expected rows of state_table, from 0 to 1, got 2"),
        ("state_table", lambda table: table - 99, "state_table: expected pages from 0 to"),
        ("positions", lambda positions: positions[[1, 0, 2, 3, 4, 5]], "state_slots: .* rows must be adjacent"),
        ("kv", lambda kv: kv[:, :100], "kv: expected d or 2d columns, where norm_weight has d=512"),
        ("cache", lambda cache: cache[..., :576], "cache: expected 516 or 584 bytes a token"),
        ("state", lambda state: state[..., :1024], r"state: expected shape \[any, state_page_size=4, 2048\]"),
    ],
)
def test_what_is_wrong_is_named(name, change, message):
    given = sample("compress_kv", M=6, B=2).values
    given["slots"][:] = torch.arange(6)
    with pytest.raises(hal.ArgumentError, match=message):
        ops.compress_kv(**given | {name: change(given[name])})
