"""The CUDA kernel that loads a tile of keys once for all the neighbouring rows that have it."""

import pytest
import torch

import hal
import ops
from tests.support.helpers import assert_meets_contract, present, run, sample

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def forced(device):
    names = "indexer_logits", "indexer_prefill_logits"
    hal.configure(force={op: present(op, "nvidia.cuda", device).id for op in names})


@pytest.mark.parametrize("case", [{}, {"heads": 20}, {"heads": 3, "page_size": 192}], ids=str)
def test_rows_that_share_some_of_their_pages_have_the_bits_that_they_have_alone(device, case):
    call = sample("indexer_logits", device, M=1203, tokens=1500, **case)
    table, lengths = call.values["page_table"], call.values["seq_lens"]
    table.copy_(table.where(torch.rand(table.shape, device=device) < 0.3, table[0]))
    lengths.random_(-5, 1600)
    assert_meets_contract(call)
    few = torch.arange(2, 1203, 100, device=device)
    assert torch.equal(run(call)[few], run(call.rows(few)))


@pytest.mark.parametrize("width", [None, 100, 4097])
def test_rows_may_have_any_range_of_the_gathered_keys(device, width):
    q, weights, keys, scales, starts, ends = sample("indexer_prefill_logits", device, M=1203, N=1999).tensors.values()
    starts.random_(-1, 4).mul_(333), ends.random_(-9, 2100)
    call = sample("indexer_prefill_logits", device).op.call(q, weights, keys, scales, starts, ends, width=width)
    assert_meets_contract(call)
    alone = ops.indexer_prefill_logits(q[9:10], weights[9:10], keys, scales, starts[9:10], ends[9:10], width=width)
    assert torch.equal(run(call)[9:10], alone)
