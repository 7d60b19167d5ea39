"""`v_dim` and the 656-byte cache, against values worked out here."""

import math
import struct

import pytest
import torch

import hal
import ops
from hal.backend.comparison import same_bits
from hal.op.registry import registry
from ops.attention.sparse import V32
from tests.support.helpers import each_kernel, explain, reasons, run, sample
from tests.support.values import FN, FNUZ, from_each_kernel

SPARSE = "sparse_mla_decode"


def token(groups, scales, rotary):
    """Each group's first codes, the four scales, and the first rotary values' bytes. The rest is 0."""
    values = [code for group in groups for code in group + [0] * (128 - len(group))]
    return values + list(struct.pack("<4f", *scales)) + rotary + [0] * (128 - len(rotary))


# 200 / 448 and 200 / 240 round up to scales of 1/2 and 1. Then 400 and 200 are ties, which go to 384 and 192.
# The codes are alike, since e4m3fnuz reads each as half of what e4m3fn does.
@pytest.mark.parametrize(("fp8_dtype", "scale"), [(FN, 0.5), (FNUZ, 1.0)])
def test_the_bytes_that_are_written(tensor, fp8_dtype, scale):
    row = [value * 4.0**group for group in range(4) for value in [200, -1] + [0] * 126] + [1.5, -2] * 32
    expected = token([[0x7C, 0xC0]] * 4, [scale * 4**group for group in range(4)], [0xC0, 0x3F, 0x00, 0xC0] * 32)
    memory = tensor(torch.full((2, 2 * 656 + 16), 9), torch.uint8)  # The pages lie apart.
    cache, slots = memory[:, :-16].unflatten(1, (2, 656)), tensor([4, 3, -1], torch.int32)
    call = registry["sparse_cache_write"].call(tensor([row] * 3, torch.bfloat16), cache, slots, fp8_dtype=fp8_dtype)
    for _ in each_kernel(call):
        memory.fill_(9)
        run(call)
        assert memory.tolist() == [[9] * 1328, [9] * 656 + expected + [9] * 16]


def test_the_bytes_that_are_read(tensor):
    """The codes are 1, 2 and -4, and the scales no powers of two. The second key's rotary part starts with 1."""
    first = token([[0x38], [0x40], [0x38], [0xC8]], [3, 0.75, 5, 384], [])
    second = token([[0x40], [0x38], [], [0x38]], [1.5, 7, 1, 0.25], [0x80, 0x3F])
    cache = tensor([[[0xFF] * 656, first], [second, [0xFF] * 656]], torch.uint8)
    q = torch.zeros(2, 3, 576)
    q[:, 1, 512], q[:, 2, 128] = 2, 4 / 11  # Scores of 0 and 2, and of 1.5 and 7 times 4/11.
    expected = torch.zeros(2, 3, 512)
    for head, lead in enumerate([0, 2, 2]):
        share = 1 / (1 + 3 ** -(lead / 2))
        expected[0, head, ::128] = torch.tensor([3, 1.5, 5, -1536]).lerp(torch.tensor([3, 7, 0, 0.25]), share)
    arguments = tensor(q, torch.bfloat16), cache, tensor([[1, -1, 2], [-1] * 3], torch.int32)
    for result in from_each_kernel(SPARSE, *arguments, softmax_scale=math.log(3) / 2, v_dim=512):
        torch.testing.assert_close(result.float().cpu(), expected, rtol=2e-2, atol=0)


def test_columns_past_v_dim_score_and_are_no_part_of_the_value(tensor):
    cache, q = tensor([[[4, 0, 0], [0, 8, 1]]]), tensor([[[0, 0, math.log(3)]]])
    for result in from_each_kernel(SPARSE, q, cache, tensor([[0, 1]], torch.int32), softmax_scale=1.0, v_dim=2):
        torch.testing.assert_close(result, tensor([[[1, 6]]]), rtol=1e-4, atol=1e-4)


def test_bits_depend_neither_on_neighbours_nor_on_how_a_list_ends(device):
    """A request that is shorter than the list ends it with holes, or with a length."""
    on_gpu = device.type == "cuda"
    call = sample(SPARSE, device, **V32 | ({"M": 40} if on_gpu else {"M": 3, "heads": 2, "W": 90}))
    slots, used = call.values["window_slots"], 700 if on_gpu else 40
    short = call.op.checked(call.values | {"window_slots": slots[:, :used]})
    ended = call.op.checked(call.values | {"window_lens": torch.full_like(slots[:, 0], used)})
    padded = call.with_tensors({"window_slots": slots.index_fill(1, torch.arange(used, len(slots.T)).to(device), -1)})
    with hal.policy(determinism="batch"):
        for candidate in explain(ended).eligible:
            with hal.policy(force={SPARSE: candidate.kernel}):
                alone = run(short.rows(slice(-1, None)))
                assert same_bits((run(ended)[-1:], run(padded)[-1:]), (alone, alone)), candidate.kernel


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v_dim": 577}, "v_dim: expected an int from 1 to 576, got 577"),
        ({"v_dim": 0}, "v_dim: expected an int from 1 to 576"),
        ({"power_of_two": 1}, "power_of_two: expected True or False"),
        ({"power_of_two": True}, "window_slots: expected tokens whose scales are powers of two"),
        ({"window_cache": torch.zeros(1, 64, 584, dtype=torch.uint8)}, r"656\], since D is 576, got shape"),
        ({"q": torch.zeros(1, 2, 512).bfloat16()}, r"584\], since D is 512"),
        ({"q": torch.zeros(1, 2, 640).bfloat16()}, "D is 640 and not 512 or 576"),
        ({"window_cache": torch.full((2, 64, 656), 0xBF, dtype=torch.uint8)}, "tokens without a negative scale"),
    ],
)
def test_a_wrong_call_is_told_why(changes, message):
    with pytest.raises(hal.ArgumentError, match=message):
        ops.sparse_mla_decode(**sample(SPARSE, **V32 | {"heads": 2, "W": 4}).values | changes)


def test_v4s_fused_writer_does_not_take_this_cache():
    with pytest.raises(hal.ArgumentError, match=r"D is 576 and not 512, got"):
        run(sample("qkv_prepare", D=576))


def test_kernels_from_before_these_calls_never_get_them():
    def decode(lib, q, window_cache, window_slots, compressed_cache, compressed_slots, *, softmax_scale, sinks):
        lists = window_cache, window_slots, compressed_cache, compressed_slots
        return registry[SPARSE].reference(q, *lists, softmax_scale=softmax_scale, sinks=sinks)

    def write(lib, kv, cache, slots):
        registry["sparse_cache_write"].reference(kv, cache, slots)

    older = hal.Backend("older", {"cpu"})
    older.kernel(SPARSE, "decode")(decode)
    older.kernel("sparse_cache_write", "write")(write)
    hal.register(older)
    assert "older.decode" in [candidate.kernel for candidate in explain(sample(SPARSE, heads=2, W=4, C=4)).eligible]
    for call, reason in [
        (sample(SPARSE, heads=2, W=4, C=4, v_dim=100), "needs v_dim=None"),
        (sample(SPARSE, heads=2, W=4, C=4, D=576), "does not take 656_bytes"),
        (sample("sparse_cache_write", D=576), "does not take 656_bytes"),
    ]:
        assert reason in reasons(explain(call)).values()
