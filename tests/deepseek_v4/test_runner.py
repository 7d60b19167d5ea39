"""Decoding, drafts and batches against one prefill, and the ranks' shares against the whole."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import hal
from hal.op.packed import find_format
from ops.deepseek_v4 import OPS, Runner, layer, load, write_random_checkpoint
from ops.deepseek_v4.runner import MOST_DRAFTS, Row
from tests.deepseek_v4.sublayers import row_errors

pytestmark = pytest.mark.xdist_group("v4 runner")
TOKENS = torch.randint(1024, (262,), generator=torch.Generator().manual_seed(1)).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "moe_intermediate_size": 256, "index_n_heads": 2}
    sizes |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "index_topk": 16}
    return load(write_random_checkpoint(tmp_path_factory.mktemp("v4"), (4, 128), **sizes), max_length=300)


@pytest.fixture(scope="module")
def prefilled(model):
    with hal.policy(determinism="batch"):
        return Runner(model).feed({0: TOKENS}, every_token=True)


def poisoned(runner):
    """A read of a slot that nothing has written gives NaN."""
    for caches in runner.caches:
        for cache in (caches.window, *(caches.compressor or ()), *(caches.indexer or ())):
            cache.view(torch.uint8).fill_(0xFF)
    return runner


def test_decoding_gives_the_bits_of_a_prefill_across_every_boundary(model, prefilled):
    """Single tokens cross the first entries, a page, the top k, the window, and the first two entries at ratio 128."""
    hal.configure(determinism="batch")
    runner, logits = poisoned(Runner(model, page_size=2, state_page_size=4)), []
    for alone in (range(9), range(62, 69), range(126, 131), range(254, 262)):
        if skipped := TOKENS[runner.lengths[0] : alone[0]]:
            logits.append(runner.feed({0: skipped}, every_token=True))
        logits += [runner.feed({0: [TOKENS[position]]}) for position in alone]
    assert torch.cat(logits).equal(prefilled)


def test_requests_in_any_state_share_a_step_and_rejected_drafts_leave_no_trace(model, prefilled):
    hal.configure(determinism="batch")
    runner = poisoned(Runner(model, 3, chunk=50))
    assert runner.feed({2: TOKENS[:125], 0: TOKENS[:3]}).equal(prefilled[[124, 2]])
    drafts = runner.feed({0: TOKENS[3:4], 1: TOKENS[:9], 2: [TOKENS[125], *range(MOST_DRAFTS)]}, every_token=True)
    assert drafts[:11].equal(prefilled[[3, *range(9), 125]])
    runner.rewind(2, 126)
    runner.rewind(1, 0)
    again = runner.feed({2: TOKENS[126:133], 1: TOKENS[:5]}, every_token=True)
    assert again.equal(prefilled[[*range(126, 133), *range(5)]])


def test_the_indexers_keys_may_be_kept_in_a_kernels_format(model, prefilled):
    hal.configure(determinism="batch")
    runner = Runner(model)
    plain = runner.caches[0].indexer
    keys = find_format("rocm.shuffled_pages").packed(plain.entries)
    runner.caches[0] = replace(runner.caches[0], indexer=plain._replace(entries=keys))
    runner.feed({0: TOKENS[:100]})
    assert runner.feed({0: TOKENS[100:101]}).equal(prefilled[100:101])
    assert keys.data.any() and not keys.data.equal(keys.unpack())


def test_padding_stores_nothing(model):
    runner = Runner(model)
    runner.feed({0: TOKENS[:3]})
    caches = [c for own in runner.caches for c in (own.window, *own.compressor, *(own.indexer or ()))]
    before = [cache.clone() for cache in caches]
    hidden = model(runner.batch(torch.tensor([[7, 7], [0, 3], [-1, -1]], dtype=torch.int32)), runner.caches)
    assert hidden.isfinite().all() and all(map(torch.equal, caches, before))


def test_caches_must_be_those_of_the_layer_and_of_the_tables(model):
    runner = Runner(model)
    batch = runner.batch(runner.reserve([Row(5, 0, 0)]))
    for caches, got in ((runner.caches[::-1], "64, 8, 64"), (Runner(model, page_size=2).caches, "2, 8, 2, 8, 2")):
        with pytest.raises(hal.ArgumentError, match=rf"ratio 4: .* sizes \[64, 8, 64, 8, 64\], got \[{got}\]"):
            model(batch, caches)


def test_a_step_reads_no_value_on_the_host_and_calls_the_ops_that_it_lists(model, caplog):
    runner = Runner(model)
    inputs = runner.reserve([Row(5, 0, 0), Row(9, 1, 0)])
    with caplog.at_level("INFO", "hal"):
        model.logits(model(runner.batch(inputs), runner.caches))
    assert {message.split()[0] for message in caplog.messages if " runs " in message} == set(OPS)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:  # Its tensors have no values to read.
        assert model(runner.batch(mode.from_tensor(inputs)), runner.caches).shape == (2, 128)


def test_the_ranks_shares_sum_to_the_whole(folder):
    x = torch.randn(9, 512, generator=torch.Generator().manual_seed(0)).bfloat16()

    def outputs(**share):
        runner = Runner(load(folder, max_length=9, **share))
        batch, layer = runner.batch(runner.reserve([Row(i, i, 0) for i in range(9)])), runner.model.layers[1]
        return torch.cat([layer.attention(x, batch, runner.caches[1]), layer.experts(x, batch)]).float()

    assert row_errors(outputs(rank=0, ranks=2) + outputs(rank=1, ranks=2), outputs()).max() < 0.01
    reduced = []
    Runner(load(folder, ranks=2, all_reduce=lambda part: reduced.append(part.shape) or part)).feed({0: [5]})
    assert reduced == [(1, 512)] * 6


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda runner: runner.feed({0: [1], 1: [1024]}), "request 1: expected tokens from 0 to 1023, got 1024"),
        (lambda runner: runner.feed({0: []}), "at least one token"),
        (lambda runner: runner.feed({2: [1]}), "request: expected 0 to 1, got 2"),
        (lambda runner: runner.feed({0: [1] * 281}), "at most max_length=300 tokens, got 301"),
        (lambda runner: runner.rewind(0, 3), "expected 0, or 4 to 20, got 3"),
    ],
)
def test_a_refused_step_changes_nothing(model, act, message):
    runner = Runner(model, 2)
    runner.feed({0: TOKENS[:20]})
    with pytest.raises(hal.ArgumentError, match=message):
        act(runner)
    assert runner.lengths == [20, 0]


def test_a_prefill_whose_scores_would_be_too_large_is_scored_in_parts(model, prefilled, monkeypatch):
    hal.configure(determinism="batch")
    monkeypatch.setattr(layer, "_MOST_SCORES", 30 * 64)
    assert Runner(model).feed({0: TOKENS[:100]}, every_token=True).equal(prefilled[:100])
