"""`linear_fp8` and `output_projection` against values worked out here. Rounding to fp8 changes none of them."""

import math

import pytest
import torch

import hal
import ops
from hal.backend.comparison import same_bits
from ops.gemm import E8M0
from tests.support.helpers import each_kernel, run, sample
from tests.support.values import FN, from_each_kernel, ints

BF16 = torch.bfloat16
either_precision = pytest.mark.parametrize("fp8_activations", [False, True])


def exponents(values, device):
    return (ints(values, device) + 127).to(torch.uint8).view(E8M0)


def picking(tensor, columns, K):
    """A weight whose row i reads `columns[i]` of the input."""
    return tensor(torch.eye(K)[columns], FN)


@either_precision
def test_each_block_of_the_weight_has_its_scale_and_a_slice_is_read_in_place(tensor, device, fp8_activations):
    wide = tensor([[math.nan] * 8 + [row] * 128 + [-2 * row] * 128 for row in (1, 4)], BF16)
    weight, scale = tensor(torch.ones(136, 256), FN), exponents([[0, -3], [2, 1]], device)
    expected = [[128 * row * (1 - 2 / 8)] * 128 + [128 * row * (4 - 2 * 2)] * 8 for row in (1, 4)]
    for result in from_each_kernel("linear_fp8", wide[:, 8:], weight, scale, fp8_activations=fp8_activations):
        assert result.float().tolist() == [pytest.approx(row, abs=1e-3) for row in expected]


@either_precision
def test_the_norm_spans_the_whole_row(tensor, fp8_activations):
    x, gain = tensor([[1] * 128 + [-7] * 128], BF16), tensor([2] * 64 + [8] * 192)  # The mean square is 25.
    weights = picking(tensor, [0, 64, 128, 255] * 2, 256), tensor([[1, 3]])
    options = {"norm_weight": gain, "eps": 39.0, "fp8_activations": fp8_activations}
    for result in from_each_kernel("linear_fp8", x, *weights, **options):
        assert result.tolist() == [[0.25, 1, -21, -21] * 2]


@either_precision
def test_the_gate_comes_first_and_only_its_top_is_limited(tensor, fp8_activations):
    x = torch.zeros(2, 256)
    x[:, 0], x[:, 128] = torch.tensor([5, -3]), torch.tensor([-9, 1])
    weights, options = (picking(tensor, [0] * 8, 128), tensor([[1]])), {"swiglu": True, "limit": 2.0}
    for result in from_each_kernel("linear_fp8", tensor(x, BF16), *weights, **options, fp8_activations=fp8_activations):
        assert result[:, 0].tolist() == pytest.approx([2 / (1 + math.exp(-2)) * -2, -3 / (1 + math.exp(3))], rel=5e-3)


@either_precision
def test_the_projection_turns_each_heads_last_pairs_back_and_keeps_its_groups_apart(tensor, device, fp8_activations):
    o = tensor([1, 2] * 32, BF16) * tensor([[1], [2], [4], [8]], BF16)
    cos_sin = tensor([[1] * 4 + [0] * 4, [0] * 4 + [1] * 4])  # No turn, and a quarter.
    weight = picking(tensor, [54, 55, 56, 57, 118, 119, 126, 127] * 32, 128).expand(2, -1, -1).contiguous()
    arguments = (
        o.expand(2, -1, -1),
        ints([1, 0], device),
        cos_sin,
        weight,
        exponents([[[0], [0]], [[-1], [-1]]], device),
    )
    first_groups = [1, 2, 2, -1, 2, 4, 4, -2], [1, 2, 1, 2, 2, 4, 2, 4]
    for result in from_each_kernel("output_projection", *arguments, fp8_activations=fp8_activations):
        assert result.tolist() == [[row * 32, [2 * value for value in row] * 32] for row in first_groups]


def test_e8m0s_ends_are_the_least_power_and_nan(tensor, device):
    x, weight = tensor([[2.0**100] * 128], BF16), tensor(torch.ones(256, 128), FN)
    for result in from_each_kernel("linear_fp8", x, weight, exponents([[-127], [128]], device)):
        assert result[0, :128].unique().tolist() == [2.0**-20] and result[0, 128:].isnan().all()


@pytest.mark.parametrize(
    ("op", "name", "case"),
    [
        ("linear_fp8", "x", {"N": 64, "K": 128, "norm_dtype": "bfloat16"}),
        ("output_projection", "o", {"heads": 1, "D": 128, "G": 1, "N": 64}),
    ],
)
def test_a_row_of_nan_changes_no_other(device, op, name, case):
    call = sample(op, device, M=3, fp8_activations=True, **case)
    poisoned = call.with_tensors({name: call.values[name].index_fill(0, ints([1], device, torch.int64), math.nan)})
    for kernel in each_kernel(call):
        clean, spoilt = run(call), run(poisoned)
        assert same_bits([clean[::2]], [spoilt[::2]]) and spoilt[1].isnan().all(), kernel


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"swiglu": True}, r"x: expected shape \[M=2, 256\]"),
        ({"limit": 1.0}, "limit: expected None without swiglu=True"),
        ({"x": torch.ones(2, 256), "swiglu": True, "limit": 0}, "limit: expected a positive number"),
        ({"x": torch.ones(2, 256), "swiglu": True, "norm_weight": torch.ones(128)}, "norm_weight: expected None with"),
        ({"norm_weight": torch.ones(127)}, r"norm_weight: expected shape \[K=128\]"),
        ({"scale": torch.ones(1, 2)}, r"scale: expected shape \[1, 1\]"),
    ],
)
def test_a_linear_layer_that_does_not_fit_together(change, message):
    with pytest.raises(hal.ArgumentError, match=message):
        ops.linear_fp8(**sample("linear_fp8", M=2, N=8, K=128).values | change)


def test_groups_must_share_whole_heads():
    values = sample("output_projection", M=1, heads=2, D=64, G=2, N=8).values
    with pytest.raises(hal.ArgumentError, match="G dividing heads=1"):
        ops.output_projection(**values | {"o": values["o"].view(1, 1, 128)})
