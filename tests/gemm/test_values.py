"""The gemm ops against values worked out here, and in situations that broke other libraries."""

import pytest
import torch

import hal
from hal.op.registry import registry
from tests.support.helpers import each_kernel, explain, run, sample
from tests.support.values import FN, FNUZ, from_each_kernel


@pytest.mark.parametrize("dtype", [FN, FNUZ])
def test_each_block_has_its_own_scales(tensor, dtype):
    a, b = tensor(torch.ones(2, 130), dtype), tensor(torch.ones(129, 130), FN)
    a_scale, b_scale = tensor([[1, 2], [3, 4]]), tensor([[5, 6], [7, 8]])
    # A full block of 128, then one of 2.
    expected = [[128 * 5 + 2 * 12] * 128 + [128 * 7 + 2 * 16], [128 * 15 + 2 * 24] * 128 + [128 * 21 + 2 * 32]]
    for result in from_each_kernel("gemm_fp8_block", a, a_scale, b, b_scale, out_dtype=torch.float32):
        assert result.tolist() == expected


def test_gemm_does_not_round(device):
    ones = torch.ones(2, 257, dtype=torch.bfloat16, device=device)
    call = registry["gemm_bf16_fp32"].call(ones, ones)
    for _ in each_kernel(call):
        assert run(call).tolist() == [[257.0] * 2] * 2


@pytest.mark.parametrize("as_e8m0", [("a_scale",), ("b_scale",), ("a_scale", "b_scale")])
def test_either_scale_may_be_e8m0(tensor, as_e8m0):
    scales = {"a_scale": tensor([[1, 4], [0.5, 2]]), "b_scale": tensor([[2, 0.25]])}
    scales |= {name: scales[name].to(torch.float8_e8m0fnu) for name in as_e8m0}
    a, b = tensor(torch.ones(2, 256), FN), tensor(torch.ones(8, 256), FN)
    for result in from_each_kernel("gemm_fp8_block", a=a, b=b, **scales):
        assert result.tolist() == [[128 * (2 + 1)] * 8, [128 * (1 + 0.5)] * 8]


def test_a_kernel_from_before_e8m0_never_gets_it():
    backend, seen = hal.Backend("test", {"cpu"}), set()

    @backend.kernel("gemm_fp8_block", "older")
    def older(lib, a, a_scale, b, b_scale, **options):
        seen.add(b_scale.dtype)
        return registry["gemm_fp8_block"].reference(a, a_scale, b, b_scale, **options)

    hal.register(backend)
    plain, e8m0 = (sample("gemm_fp8_block", M=2, N=8, K=16, b_scale_dtype=name) for name in ("f32", "float8_e8m0fnu"))
    run(plain), run(e8m0)
    assert seen == {torch.float32} and "b_scale_dtype" not in plain.case
    assert "does not take e8m0" in str(explain(e8m0))
