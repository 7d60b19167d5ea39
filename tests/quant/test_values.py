"""The quant ops against values worked out here, and in situations that broke other libraries."""

import pytest
import torch

import hal
import ops
from hal.backend.comparison import error_of, same_bits
from tests.support.helpers import each_kernel, run, sample
from tests.support.values import FN, FNUZ, codes, from_each_kernel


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


@pytest.mark.parametrize("power_of_two", [False, True])
def test_infinity_spoils_only_its_own_fp8_group(device, power_of_two):
    call = sample("quant_fp8", device, M=1, K=384, power_of_two=power_of_two)
    poisoned = call.with_tensors({"x": call.values["x"].clone()})
    poisoned.values["x"][0, 130] = float("inf")
    for kernel in each_kernel(call):
        assert same_bits(*([result.view(3, -1)[::2] for result in run(one)] for one in (call, poisoned))), kernel


def test_the_norm_is_of_the_row_and_the_scales_of_its_groups(tensor):
    x, weight = tensor([[1, -1, 7, -7]]), tensor([2, 8, 1, 4])  # The mean square is 25.
    for values, scales in from_each_kernel("rms_norm_quant", x, weight, eps=39.0, group_size=2, fp8_dtype=FN):
        assert values.float().tolist() == [[112, -448, 112, -448]]
        assert scales[0].tolist() == pytest.approx([1 / 448, 3.5 / 448])


@pytest.mark.parametrize("separate", [False, True])
def test_swiglu_is_limited_and_then_quantised(tensor, separate):
    gate, up = [50, 20, -200], [-90, 7, 1]  # silu(32) and silu(20) are those numbers in fp32.
    arguments = (tensor([gate]), tensor([up])) if separate else (tensor([gate + up]),)
    for values, scales in from_each_kernel("swiglu_quant", *arguments, limit=32.0, power_of_two=True, fp8_dtype=FN):
        assert (values.float().tolist(), scales.tolist()) == ([[-256, 36, 0]], [[4]])  # 35 rounds to 36.


@pytest.mark.parametrize("power_of_two", [False, True])
def test_the_fused_ops_are_judged_on_values_and_on_scales(power_of_two):
    call = sample("swiglu_quant", M=2, D=256, power_of_two=power_of_two)
    values, scales = right = run(call)
    halved, shifted = (values.float() / 2).to(values.dtype), values.roll(1, 1)
    assert error_of(call, right, right) < 1e-5
    assert min(error_of(call, wrong, right) for wrong in [(halved, 2 * scales), (shifted, scales)]) > 2e-2
