"""examples/decode_step.py on a CPU."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import hal
import ops
from examples import decode_step
from examples.decode_step import Model, Source
from tests.support.helpers import CPU


def written(cache, value_bytes):
    """The slots of a packed cache that hold anything but 0xFF."""
    values = cache.flatten(1)[:, : 64 * value_bytes].reshape(-1, value_bytes)
    return set((values != 0xFF).any(1).nonzero()[:, 0].tolist())


@pytest.fixture
def nan_in_new_pages(monkeypatch):
    make = decode_step.Pages.cache
    monkeypatch.setattr(decode_step.Pages, "cache", lambda *args: make(*args).fill_(0xFF))


def test_the_command_prepares_just_the_ops_that_it_calls(monkeypatch, capsys, caplog):
    monkeypatch.setattr("sys.argv", ["decode_step", "--cpu", "--steps", "2", "--layers", "1", "--lengths", "3", "9"])
    with caplog.at_level("INFO", "hal"):
        decode_step.main()
    assert [line[:15] for line in capsys.readouterr().out.splitlines()] == ["step 0: tokens ", "step 1: tokens "]
    called = {message.split()[0] for message in caplog.messages if " runs " in message}
    assert called == set(decode_step.OPS) == set(ops.names()) - {"mla_decode"}


def test_a_step_reads_no_value_on_the_host():
    model = Model(Source(CPU, 0), [5, 300], steps=1, layers=1)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:  # Its tensors have no values to read.
        output = model.step(*(mode.from_tensor(model.lengths) for _ in range(2)))
    assert [tensor.shape for tensor in output] == [(2, 1024), (2,), (2, 3)]


@pytest.mark.usefixtures("nan_in_new_pages")
def test_growing_requests_fill_their_own_slots_and_read_no_others():
    lengths = [2, 63, 258]  # They complete an entry, start a page of the window, and start a compressed page.
    model = Model(Source(CPU, 0), lengths, steps=2, layers=1)
    attention = model.blocks[0]

    def slots(pages, counts):
        table = pages.table.tolist()
        return {table[row][place // 64] * 64 + place % 64 for row, count in enumerate(counts) for place in range(count)}

    outputs = decode_step.decode(model.step, model.lengths, 2)
    for output, window, entries in zip(outputs, ([3, 64, 128], [4, 65, 128]), ([0, 16, 64], [1, 16, 65]), strict=True):
        assert output.logits.isfinite().all()
        assert written(attention.window_cache, 576) == slots(model.window, window)
        assert written(attention.compressed_cache, 576) == slots(model.compressed, entries)
        assert written(attention.index_cache, 128) == slots(model.compressed, entries)


def test_a_token_reaches_its_own_requests_next_step_and_no_other_request():
    hal.configure(determinism="batch")
    model = Model(Source(CPU, 0), [5, 7, 2100], steps=2, layers=1)

    def logits_after(*tokens):
        model.step(torch.tensor(tokens), model.lengths)
        return model.step(torch.tensor([1, 2, 3]), model.lengths + 1).logits

    assert (logits_after(4, 5, 6) == logits_after(4, 9, 6)).all(1).tolist() == [True, False, True]


def test_each_token_gets_the_experts_that_it_chose():
    source = Source(CPU, 0)
    experts, x = decode_step.Experts(source, 512), source.normal(7, 512)

    def dense(linear):
        return linear.weight.float() * linear.scale.repeat_interleave(128, -1).repeat_interleave(128, -2)

    def mlp(row, up, down):
        gate, other = (up @ row).chunk(2)
        return down @ (gate * gate.sigmoid() * other)

    up, down, shared = dense(experts.up), dense(experts.down), (dense(experts.shared_up), dense(experts.shared_down))
    for row, result in zip(x.float(), experts(x, None), strict=True):
        gates, chosen = (experts.router.float() @ row).exp().log1p().sqrt().topk(2)
        routed = sum(gate / gates.sum() * mlp(row, up[e], down[e]) for gate, e in zip(gates, chosen, strict=True))
        expected = routed + mlp(row, *shared)
        assert (result - expected).norm() < 0.08 * expected.norm()  # Roundings to fp8.
