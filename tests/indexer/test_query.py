"""`indexer_query` against values worked out here, and against the scores that it is for."""

import pytest
import torch

import hal
import ops
from hal.backend.comparison import Judge, error_of, relative_error, tolerance_of
from tests.support.helpers import each_kernel, results, sample
from tests.support.values import FN, from_each_kernel, ints, sylvester


@pytest.mark.parametrize(
    ("hadamard", "values", "amax"), [(False, [112, 224, -448, 112], 4), (True, [0, -448, 448, 288], 3)]
)
def test_the_weights_take_the_scales(device, tensor, hadamard, values, amax):
    """Turned, q is (1, 2, -4, 1). Sylvester's matrix over 2 makes (0, -3, 3, 2) of that, and 2 is 298.7 in 448."""
    q, weights = tensor([1, 2, 1, 4]).expand(1, 9, 4), tensor([range(9)])
    rotary = ints([1], device), tensor([[1, 0], [0, 1]])
    for result in from_each_kernel("indexer_query", q, weights, *rotary, hadamard=hadamard, fp8_dtype=FN):
        assert result.q.float().tolist() == [[values] * 9]
        torch.testing.assert_close(result.weights, weights * amax / 448 / 2 / 3)


def test_slices_of_a_projection_give_the_models_scores(device):
    call = sample("indexer_query", device, M=2, heads=4, hadamard=True)
    q, weights, positions, cos_sin = call.tensors.values()
    views = {"q": torch.cat([q, q], 1)[:, 4:], "weights": torch.cat([weights, weights], 1)[:, 3:7].copy_(weights)}
    keys = sample("rms_norm", device, M=64, H=128, dtype="float32").values["x"]
    turned = ops.rope(q.float(), positions, cos_sin, interleaved=True, offset=64)
    expected = ((turned @ keys.T).relu() * weights[..., None]).sum(1) / (128 * 4) ** 0.5
    cache = torch.zeros(1, 64, 132, dtype=torch.uint8, device=device)
    ops.indexer_cache_write(*ops.quant_fp8(keys @ sylvester(128).to(keys)), cache, ints(range(64), device))
    for kernel in each_kernel(call):
        query = results(call.with_tensors(views))
        scores = ops.indexer_logits(*query, cache, ints([[0], [0]], device), ints([64, 64], device))
        assert relative_error(scores, expected) < 6e-2, kernel


def test_a_value_one_step_off_is_caught_and_so_is_a_weight():
    call = sample("indexer_query", M=1, heads=2)
    expected, (q, weights) = Judge(call).expected, results(call)
    wrong = q.clone()
    wrong.view(torch.uint8)[0, 0, q[0, 0].float().abs().argmax()] -= 1
    errors = [error_of(call, found, expected) for found in [(q, weights), (wrong, weights), (q, weights * 1.01)]]
    assert [error > tolerance_of(call, expected) for error in errors] == [False, True, True]


def test_a_hadamard_needs_a_power_of_two():
    with pytest.raises(hal.ArgumentError, match="hadamard: expected False, since D is 96 and not a power of two"):
        sample("indexer_query", D=96, hadamard=True)
