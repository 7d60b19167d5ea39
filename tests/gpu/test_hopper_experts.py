"""Our CUDA kernels of `fused_moe` on MXFP4, on each of their ways."""

import pytest
import torch

import hal
from hal.backend.comparison import same_bits
from tests.support.helpers import assert_meets_contract, explain, present, run, sample

pytestmark = pytest.mark.gpu
OP, W4A16, W4A8 = "fused_moe", "nvidia.cuda_w4a16", "nvidia.cuda_w4a8"


@pytest.fixture(params=[W4A16, W4A8])
def experts(request, device):
    """Forces a kernel, and makes calls for it."""
    present(OP, request.param, device)
    hal.configure(force={OP: request.param})
    return lambda **case: sample(OP, device, w_dtype="uint8", fp8_activations=request.param == W4A8, **case)


@pytest.mark.parametrize(
    "sizes",
    [
        {"E": 16, "H": 4096, "I": 2048, "k": 6, "limit": 10.0, "has_addend": True},
        {"E": 16, "H": 4096, "I": 512, "k": 6, "limit": 1.0, "share": 0.5},
        {"E": 70, "H": 384, "I": 640, "k": 16, "id_dtype": "int64"},
    ],
)
def test_a_row_has_the_same_bits_in_any_batch(experts, sizes):
    whole = experts(M=700, ragged=True, **sizes)
    assert_meets_contract(whole)
    expected = run(whole)
    for rows in (1, 3, 4, 5, 16, 33, 200):
        assert same_bits((run(whole.rows(slice(rows))),), (expected[:rows],)), rows


@pytest.mark.parametrize("rows", [2, 300])
def test_scales_may_drift_along_a_row_and_blocks_may_be_empty(experts, rows):
    call = experts(M=rows, E=4, H=1024, I=512, k=2)
    for name in ("w13_scale", "w2_scale"):
        codes = call.values[name].view(torch.uint8)
        codes -= torch.randint_like(codes[..., ::4], 30).repeat_interleave(4, 2) // 10 * 15
        codes[:, ::3, 4:9] = 0
    assert_meets_contract(call)


@pytest.mark.parametrize("rows", [3, 300])
def test_nan_in_a_scale_or_a_token_reaches_only_the_rows_that_use_it(experts, rows):
    call = experts(M=rows, E=8, H=512, I=256, k=2, limit=10.0)
    expected, ids = run(call), call.values["ids"]
    call.values["w13_scale"].view(torch.uint8)[ids[0, 0], 7, 5] = 255
    call.values["x"][1, 300] = torch.nan
    is_spoilt = (ids == ids[0, 0]).any(1)
    is_spoilt[1] = True
    result = run(call)
    assert result[is_spoilt].isnan().all()
    assert torch.equal(result[~is_spoilt], expected[~is_spoilt])


def test_fp8_serves_a_prefill_unless_a_row_must_keep_its_bits(device):
    present(OP, W4A8, device)
    calls = [sample(OP, device, M=M, E=8, H=256, I=256, w_dtype="uint8", fp8_activations=True) for M in (1, 4096)]
    assert [explain(call).chosen for call in calls] == [W4A16, W4A8]
    with hal.policy(determinism="batch"):
        assert [explain(call).chosen for call in calls] == [W4A16, W4A16]
