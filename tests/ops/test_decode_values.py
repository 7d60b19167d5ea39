"""The norms, the GEMMs, the caches and sparse attention against values that are worked out here, on every kernel."""

import math
import struct

import pytest
import torch

import hal
import ops
from hal.comparison import relative_error
from hal.definition import registry
from tests.support.helpers import each_kernel, run, sample

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From NumPy, in the interpreter.


@pytest.fixture
def tensor(device):
    return lambda values, dtype=torch.float32: torch.as_tensor(values).to(dtype).to(device)


def from_each_kernel(op, *args, **kwargs):
    call = registry[op].call(*args, **kwargs)
    return [run(call) for _ in each_kernel(call)]


def codes(fp8):
    return fp8.view(torch.uint8).tolist()


def test_norms(tensor):
    x, residual, weight = tensor([[1, -1, 5, 1]]), tensor([[0, 2, 0, -2]]), tensor([1, 2, 3, 4])
    for normed in from_each_kernel("rms_norm", x, weight, eps=9.0):  # The mean square is 7, so the divisor is 4.
        assert normed[0].tolist() == pytest.approx([0.25, -0.5, 3.75, 1.0])
    for normed, total in from_each_kernel("add_rms_norm", x, residual, eps=9.0):
        assert total.tolist() == [[1, 1, 5, -1]]
        assert normed[0].tolist() == pytest.approx([0.25, 0.25, 1.25, -0.25])


def test_an_fp32_weight_is_not_rounded_before_it_is_used(tensor):
    # 1.5 * 1.003 is nearest to the bf16 after 1.5, but 1.003 itself is nearest to 1.
    x, weight = tensor([[3, -3, 3, -1, 1, 1, 1, 1]], torch.bfloat16), tensor([1.003] * 8)
    for normed in from_each_kernel("rms_norm", x, weight, eps=0.0):
        assert normed.dtype == torch.bfloat16
        assert normed[0, :2].tolist() == [1.5 + 2**-7, -1.5 - 2**-7]


def test_a_norm_squares_fp16_in_fp32(tensor):
    for normed in from_each_kernel(
        "rms_norm", tensor([[6e4] * 8, [0] * 8], torch.float16), tensor([1] * 8, torch.half)
    ):
        assert normed.tolist() == [[1] * 8, [0] * 8]


@pytest.mark.parametrize("op", ["mhc_pre", "mhc_post_pre"])
def test_norm_weight_norms_the_layer_input_alone(device, op):
    call = sample(op, device, M=3, H=64, norm_dtype="float32", rms_eps=0.5, sinkhorn_iters=2)
    *_, plain, post, comb = call.with_tensors({"norm_weight": None}).pass_to(call.op.reference)
    expected = plain / (plain.float().square().mean(1, keepdim=True) + 0.5).sqrt() * call.values["norm_weight"]
    for _ in each_kernel(call):
        assert max(map(relative_error, run(call)[-3:], (expected, post, comb))) < 5e-3


def test_swiglu_clamps_the_gate_above_and_the_other_half_both_ways(tensor):
    gate, up = [9, -9, 1, 1], [1, 1, 9, -9]

    def expected(gate, up):
        return pytest.approx([g / (1 + math.exp(-g)) * u for g, u in zip(gate, up, strict=True)], rel=1e-4)

    for halves in ([tensor(gate + up)], [tensor(gate), tensor(up)]):
        for result in from_each_kernel("swiglu", *halves):
            assert result.tolist() == expected(gate, up)
        for result in from_each_kernel("swiglu", *halves, limit=2):
            assert result.tolist() == expected([2, -9, 1, 1], [1, 1, 2, -2])


def test_swiglu_of_a_very_negative_gate_is_zero(tensor):
    for result in from_each_kernel("swiglu", tensor([-200, 200, 3, 3])):
        assert result.tolist() == pytest.approx([0, 600])


@pytest.mark.parametrize(
    ("dtype", "largest", "expected"),
    [(FN, 448, [0x7E, 0xB8, 0x39, 0x01, 0x00, 0xFE]), (FNUZ, 240, [0x7F, 0xC0, 0x41, 0x02, 0x00, 0xFF])],
)
def test_quant_bytes_with_a_short_last_group(tensor, dtype, largest, expected):
    x = tensor([[2 * largest, -2, 2.2, 2**-8, 0, -3]])
    for values, scales in from_each_kernel("quant_fp8", x, group_size=4, fp8_dtype=dtype):
        assert codes(values) == [expected]
        assert scales[0].tolist() == pytest.approx([2, 3 / largest])


def test_fnuz_has_no_negative_zero(tensor):
    for values, _ in from_each_kernel("quant_fp8", tensor([240, -0.0, -1e-6]), fp8_dtype=FNUZ):
        assert codes(values) == [0x7F, 0, 0]  # 0x80 would be NaN.


def test_quant_floor(tensor):
    x = tensor([[0] * 128, [2**-34] * 128], torch.bfloat16)  # 2^-34 / 1e-10 * 448 is 261.
    for values, scales in from_each_kernel("quant_fp8", x, fp8_dtype=FN):
        assert scales[:, 0].tolist() == pytest.approx([1e-10 / 448] * 2, rel=1e-5, abs=0)
        assert values.float().tolist() == [[0] * 128, [256] * 128]


def test_a_power_of_two_scale_is_the_least_that_fits(tensor):
    x = tensor([[448], [448 + 2**-15], [-224], [223], [225], [0]])
    for values, scales in from_each_kernel("quant_fp8", x, power_of_two=True, fp8_dtype=FN):
        assert scales[:, 0].tolist() == [1, 2, 0.5, 0.5, 1, 2**-42]
        assert values.float()[:, 0].tolist() == [448, 224, -448, 448, 224, 0]


@pytest.mark.parametrize(("platform", "dtype"), [("rocm:gfx942", FNUZ), ("rocm:gfx950", FN), ("hcu:gfx946", FN)])
def test_quant_gives_the_platforms_kind(monkeypatch, platform, dtype):
    monkeypatch.setenv("HAL_SIMULATE", platform)
    with hal.policy(force={"quant_fp8": "reference"}):
        values, scales = ops.quant_fp8(torch.ones(1, 128))
    assert (values.dtype, scales.item()) == (dtype, pytest.approx(1 / torch.finfo(dtype).max))


@pytest.mark.parametrize("dtype", [FN, FNUZ])
def test_each_block_has_its_own_scales(tensor, dtype):
    a, b = tensor(torch.ones(2, 130), dtype), tensor(torch.ones(129, 130), FN)
    a_scale, b_scale = tensor([[1, 2], [3, 4]]), tensor([[5, 6], [7, 8]])
    # A full block of 128, then one of 2.
    expected = [[128 * 5 + 2 * 12] * 128 + [128 * 7 + 2 * 16], [128 * 15 + 2 * 24] * 128 + [128 * 21 + 2 * 32]]
    for result in from_each_kernel("gemm_fp8_block", a, a_scale, b, b_scale, out_dtype=torch.float32):
        assert result.tolist() == expected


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
    monkeypatch.setattr("ops.grouped.is_readable", lambda tensor: False)  # As on a GPU.
    torch.testing.assert_close(run(call), expected)


def test_the_indexer_caches_bytes(tensor):
    keys, scales = tensor([[1, 2, -1, 0], [4, 4, 4, 4], [0.5] * 4], FN), tensor([[1.5], [7], [-2]])
    cache = tensor(torch.full((2, 2, 8), 9), torch.uint8)
    call = registry["indexer_cache_write"].call(keys, scales, cache, tensor([3, -1, 0], torch.int64))
    first = [0x30] * 4 + [9] * 4 + [*struct.pack("<f", -2)] + [9] * 4
    second = [9] * 4 + [0x38, 0x40, 0xB8, 0] + [9] * 4 + [*struct.pack("<f", 1.5)]
    for _ in each_kernel(call):
        cache.fill_(9)
        assert run(call) is None
        assert cache.flatten(1).tolist() == [first, second]


def test_the_attention_caches_bytes(tensor):
    # Group g starts with 448 * 2^(g - 3), then -2^(g - 3). The last 64 values stay bf16.
    row = [value * 2.0 ** (group - 3) for group in range(7) for value in [448, -1] + [0] * 62] + [1.5] * 64
    token = ([0x7E, 0xB8] + [0] * 62) * 7 + [0xC0, 0x3F] * 64
    memory = tensor(torch.full((2, 2 * 584 + 16), 9), torch.uint8)  # The pages lie apart.
    cache, slots = memory[:, :-16].unflatten(1, (2, 584)), tensor([4, 3, -1], torch.int32)
    call = registry["sparse_cache_write"].call(tensor([row] * 3, torch.bfloat16), cache, slots)
    for _ in each_kernel(call):
        memory.fill_(9)
        run(call)
        assert memory.tolist() == [[9] * 1184, [9] * 576 + token + [9] * 8 + [*range(124, 131), 0] + [9] * 16]


@pytest.mark.parametrize("op", ["indexer_cache_write", "sparse_cache_write"])
def test_a_batch_of_padding_writes_nothing(device, op):
    call = sample(op, device, M=3)
    call.values["slots"].fill_(-1)
    cache = call.values[call.op.contract.writes]
    before = cache.clone()
    for _ in each_kernel(call):
        run(call)
        assert torch.equal(cache, before)


def test_indexer_logits(tensor):
    def page(keys, scales):
        return [code for key in keys for code in key] + [*struct.pack("<2f", *scales)]

    one, two, minus_one, nan = 0x38, 0x40, 0xB8, 0xFF
    pages = [
        page([[two, two, 0, 0], [nan] * 4], [0.5, math.nan]),
        page([[one, 0, 0, 0], [minus_one, two, 0, 0]], [2, 3]),
    ]
    q, weights = tensor([[[1, 0, 0, 0], [1, 1, 0, 0]]], FN), tensor([[10, -1]])
    paging = tensor(pages, torch.uint8).view(2, 2, 8), tensor([[1, 0, -5]], torch.int32), tensor([3], torch.int32)
    for scores in from_each_kernel("indexer_logits", q, weights, *paging):
        assert scores.tolist() == [[2 * (10 - 1), 3 * (0 - 1), 0.5 * (20 - 4), *[-math.inf] * 3]]


@pytest.mark.parametrize("sinks", [None, [math.log(4), -math.inf]])
def test_holes_repeats_and_sinks(tensor, sinks):
    window, compressed = tensor([[[math.nan] * 2, [2, 0]]]), tensor([[[math.nan] * 2], [[0, 6]]])
    lists = window, tensor([[1, -1, 1], [-1] * 3], torch.int32), compressed, tensor([[-1, 1], [-1, -1]], torch.int32)
    q = tensor([[[math.log(3), 0], [0, 0]]] * 2)
    # The first head weighs the window's key 3, twice, and the other key 1. The second weighs all three alike.
    total = 7 + 4 * bool(sinks)
    expected = tensor([[[12 / total, 6 / total], [4 / 3, 2]], [[0, 0], [0, 0]]])
    for result in from_each_kernel("sparse_mla_decode", q, *lists, softmax_scale=0.5, sinks=sinks and tensor(sinks)):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


def test_the_indexers_choice_is_what_attention_reads(tensor):
    """Key t matches the query by t % 50, and its row of the attention cache is 1 at t and 0 elsewhere."""
    table, lengths = tensor([[2, 0], [1, 3]], torch.int32), tensor([100, 3], torch.int32)
    slots = (table[:, :, None] * 64 + tensor(range(64), torch.int32)).flatten()
    index_cache, cache = (tensor(torch.full((4, 64, width), 0xFF), torch.uint8) for width in (132, 584))
    keys = tensor(torch.arange(128).repeat(2)[:, None].expand(-1, 128) % 50, torch.bfloat16)
    ops.indexer_cache_write(*ops.quant_fp8(keys), index_cache, slots)
    ops.sparse_cache_write(tensor(torch.eye(128, 512).repeat(2, 1), torch.bfloat16), cache, slots)

    q, scales = ops.quant_fp8(tensor(torch.ones(2, 32, 128), torch.bfloat16))
    chosen = ops.topk_transform(ops.indexer_logits(q, scales[..., 0], index_cache, table, lengths), lengths, table, k=4)
    q = tensor(torch.zeros(2, 16, 512), torch.bfloat16)
    for result in from_each_kernel("sparse_mla_decode", q, cache, chosen.slots, softmax_scale=1.0):
        assert [row[0].nonzero().flatten().tolist() for row in result] == [[48, 49, 98, 99], [0, 1, 2]]
        assert result.float().amax((1, 2)).tolist() == pytest.approx([1 / 4, 1 / 3], rel=1e-2)
