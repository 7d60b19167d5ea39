"""The moe ops against values worked out here, and in situations that broke other libraries."""

import math

import pytest
import torch

from hal.op.registry import registry
from tests.support.helpers import each_kernel, run, sample
from tests.support.values import FN, from_each_kernel, ints


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, FN])
@pytest.mark.parametrize(
    ("offsets", "factors"),
    [([1, 3, 3, 4], [0, 1, 1, 3, 0]), ([-7, 1, 1, 2**40], [1, 3, 3, 3, 3]), ([2, 2, 2, 2], [0] * 5)],
)
def test_rows_meet_their_groups_weight_and_rows_of_no_group_give_zero(tensor, dtype, offsets, factors):
    rows = [[row + 1 if factor else math.nan] * 128 for row, factor in enumerate(factors)]
    a, b = tensor(rows, dtype), tensor([[[weight] * 128] * 8 for weight in (1, math.nan, 3)], dtype)
    scales = {"a_scale": tensor([[0.5]] * 5), "b_scale": tensor([[[2]]] * 3)} if dtype == FN else {}
    for result in from_each_kernel("grouped_gemm", a, b, tensor(offsets, torch.int64), **scales):
        assert result.tolist() == [[128 * (row + 1) * factor] * 8 for row, factor in enumerate(factors)]


def test_the_grouped_reference_needs_no_values_on_the_host(monkeypatch):
    call = sample("grouped_gemm", M=9, G=4, N=8, K=16, dtype="float32", ragged=True)
    expected = run(call)
    monkeypatch.setattr("ops.moe.grouped.is_readable", lambda tensor: False)  # As on a GPU.
    torch.testing.assert_close(run(call), expected)


@pytest.mark.parametrize(
    ("sizes", "step", "offsets"), [([3, 9, 0, 9, 5, 9], 2, [0, 3, 3, 8]), ([0, 0], 1, [0, 0, 0]), ([], 1, [0])]
)
def test_grouped_splits(device, sizes, step, offsets):
    call = registry["grouped_splits"].call(ints(sizes, device, torch.int64)[::step], last_dim=10)
    for _ in each_kernel(call):
        assert [part.tolist() for part in run(call)] == [sizes[::step], offsets, offsets[1:], [10 * o for o in offsets]]
