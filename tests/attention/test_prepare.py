"""`qkv_prepare` against the ops that it fuses, and the judging of the caches that it writes."""

import pytest
import torch

import ops
from hal.backend.comparison import Judge, error_of, relative_error, same_bits, tolerance_of
from ops import _pages
from ops.attention.cache import gathered
from tests.support.helpers import each_kernel, results, sample, with_padded_pages
from tests.support.values import FN, FNUZ, from_each_kernel, ints


def test_q_is_normed_by_head_and_kv_only_if_it_has_a_weight(device, tensor):
    q, kv = tensor([[[2, -2, 2, -2], [0, 0, 6, 8]]]), tensor([[0, 0, 3, 4]])
    rotary = ints([1], device), tensor([[1, 0], [0, 1]])  # A right angle, for the last pair.
    for weight, key in [(None, [0, 0, -4, 3]), (tensor([9, 9, 10, 5]), [0, 0, -8, 12])]:
        cache = tensor([[[7] * 4] * 2] * 2)
        for result in from_each_kernel(
            "qkv_prepare", q, kv, *rotary, cache, ints([2], device), kv_weight=weight, eps=0.0
        ):
            torch.testing.assert_close(result, tensor([[[1, -1, 1, 1], [0, 0, -1.6, 1.2]]]))
        torch.testing.assert_close(cache, tensor([[[7] * 4] * 2, [key, [7] * 4]]))


@pytest.mark.parametrize("fp8_dtype", [FN, FNUZ])
def test_slices_of_a_projection_give_what_the_separate_ops_do(device, fp8_dtype):
    call = sample("qkv_prepare", device, M=5, heads=2, page_size=4, dtype="float32")
    q, kv, positions, cos_sin, cache, slots, weight = call.tensors.values()
    wide = torch.cat([q.flatten(1), kv], 1)
    views = {"q": wide[:, :1024].unflatten(1, (2, 512)), "kv": wide[:, 1024:], "cache": with_padded_pages(cache)}
    call = call.op.checked(call.values | views | {"fp8_dtype": fp8_dtype})

    def turned(x):
        return ops.rope(x, positions, cos_sin, interleaved=True, offset=448)

    ops.sparse_cache_write(turned(ops.rms_norm(kv, weight)[:, None])[:, 0], cache, slots, fp8_dtype=fp8_dtype)
    for kernel in each_kernel(call):
        new_q, written = results(call)
        assert relative_error(new_q, turned(ops.rms_norm(q))) < 1e-6, kernel
        assert (written != cache).sum() <= 2, kernel  # Ties.


def _next_code(values, place):
    values[place][5] ^= 1


def _double_a_scale(scales, place):
    scales[place][3] += 1


def _touch_a_neighbour(values, place):
    values[place[0], (place[1] + 1) % 8, 0] ^= 1


def _next_rotary_values(values, place):
    values[place][448::2] ^= 4


@pytest.mark.parametrize(
    ("part", "fault"), [(0, _next_code), (1, _double_a_scale), (0, _touch_a_neighbour), (0, _next_rotary_values)]
)
def test_a_small_fault_in_a_packed_cache_is_caught(part, fault):
    call = sample("qkv_prepare", M=1, heads=1, page_size=8, dtype="float32")
    expected = Judge(call).expected
    found = results(call)
    assert error_of(call, found, expected) <= tolerance_of(call, found)
    fault(_pages.packed_parts(found[1], 576)[part], divmod(call.values["slots"].item(), 8))
    assert error_of(call, found, expected) > tolerance_of(call, found)


def test_a_tie_may_go_either_way():
    call = sample("qkv_prepare", M=1, heads=1, page_size=8, dtype="float32", weight_dtype="none")
    kv, slots = call.values["kv"], call.values["slots"]
    kv[0, :2] = torch.tensor([256, 17])
    expected, down = Judge(call).expected, results(call)
    kv[0, 1] = 17.001
    up = results(call)
    kv[0, 1] = 17
    assert [gathered(cache, slots, torch.float32)[0, 1] for _, cache in (down, up)] == [16, 18]
    assert not same_bits(down, up) and error_of(call, up, expected) <= tolerance_of(call, up)
