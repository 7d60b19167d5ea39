"""`rope` against values worked out here."""

import pytest
import torch

import hal
import ops
from tests.support.helpers import each_kernel, results, run_into, sample
from tests.support.values import from_each_kernel, ints

# Position 0 turns nothing. Position 1 turns the first pair by a right angle, and the second by that of (0.6, 0.8).
_TABLE = [[1, 1, 0, 0], [0, 0.6, 1, 0.8]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [-3, -2, 1, 4, 5, 6]),
        ({"inverse": True}, [3, 4.4, -1, 0.8, 5, 6]),
        ({"interleaved": True}, [-2, 1, -1.4, 4.8, 5, 6]),
        ({"interleaved": True, "offset": 1}, [1, -3, 2, -1.6, 6.2, 6]),
        ({"offset": 2}, [1, 2, -5, -2.4, 3, 6.8]),
    ],
)
def test_which_channels_pair_up_and_which_way_they_turn(device, tensor, options, expected):
    x = tensor([1, 2, 3, 4, 5, 6]).expand(2, 3, 6)
    for result in from_each_kernel("rope", x, ints([1, 0], device), tensor(_TABLE), **options):
        assert result[0].tolist() == [pytest.approx(expected, abs=1e-6)] * 3
        assert torch.equal(result[1], x[1])


def test_it_works_in_place(device):
    call = sample("rope", device, M=3, heads=2, D=24, R=8, offset=4)
    for kernel in each_kernel(call):
        x = call.values["x"].clone()
        run_into(call.with_tensors({"x": x}), x)
        assert torch.equal(x, results(call)[0]), kernel


@pytest.mark.parametrize(
    ("position", "width", "offset", "message"),
    [
        (2, 4, 0, r"positions: expected rows of cos_sin, from 0 to 1, got 2 at \[0\]"),
        (-1, 4, 0, "positions: expected rows of cos_sin"),
        (0, 3, 0, "cos_sin: expected an even R"),
        (0, 4, 3, "cos_sin: expected an even R of at most 3"),
        (0, 2, -1, "offset: expected an int from 0 to 4"),
    ],
)
def test_what_is_wrong_is_named(position, width, offset, message):
    with pytest.raises(hal.ArgumentError, match=message):
        ops.rope(torch.ones(1, 1, 6), torch.tensor([position]), torch.ones(2, width), offset=offset)
