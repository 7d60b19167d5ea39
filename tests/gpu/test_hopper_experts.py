"""Our CUDA kernels of `fused_moe` on MXFP4, on each of their ways."""

import pytest
import torch

import hal
import ops
from hal.backend.comparison import relative_error, same_bits
from tests.support.helpers import assert_meets_contract, present, run, sample

pytestmark = pytest.mark.gpu
OP, W4A16, W4A8 = "fused_moe", "nvidia.cuda_w4a16", "nvidia.cuda_w4a8"
PLAIN = W4A16, W4A8, f"{W4A8}_invariant"


@pytest.fixture(params=[*PLAIN, f"{W4A16}_tiled", f"{W4A8}_tiled", f"{W4A8}_tiled_invariant"])
def experts(request, device):
    """Forces a kernel, and makes calls for it."""
    kernel = present(OP, request.param, device)
    hal.configure(force={OP: kernel.id})
    fixed = {"w_dtype": "uint8", "fp8_activations": W4A8 in kernel.id, **kernel.format_fields}
    return lambda **case: sample(OP, device, **fixed, **case)


@pytest.mark.parametrize(
    "sizes",
    [
        {"E": 16, "H": 4096, "I": 2048, "k": 6, "limit": 10.0, "has_addend": True},
        {"E": 16, "H": 4096, "I": 512, "k": 6, "limit": 1.0, "share": 0.5},
        {"E": 9, "H": 768, "I": 256, "k": 3},
        {"E": 70, "H": 768, "I": 256, "k": 16, "id_dtype": "int64"},
    ],
)
def test_any_batch_meets_the_contract_and_an_invariant_kernel_gives_a_row_the_same_bits(experts, sizes):
    whole = experts(M=700, ragged=True, **sizes)
    assert_meets_contract(whole)
    expected = run(whole)
    for rows in (1, 3, 8, 9, 16, 200):
        part = whole.rows(slice(rows))
        if hal.explain(OP, **part.values).chosen in (W4A8, f"{W4A8}_tiled") and rows <= 8:
            assert relative_error(run(part), expected[:rows]) < 6e-2, rows
        else:
            assert same_bits((run(part),), (expected[:rows],)), rows


@pytest.mark.parametrize("kernel", PLAIN)
@pytest.mark.parametrize("rows", [3, 300])
def test_widths_that_are_odd_multiples_of_128(device, kernel, rows):
    present(OP, kernel, device)
    hal.configure(force={OP: kernel})
    sizes = {"M": rows, "E": 5, "H": 384, "I": 640, "k": 2, "ragged": True}
    assert_meets_contract(sample(OP, device, **sizes, w_dtype="int8", fp8_activations=W4A8 in kernel))


@pytest.mark.parametrize("rows", [2, 300])
def test_scales_may_drift_along_a_row_and_blocks_may_be_empty(experts, rows):
    call = experts(M=rows, E=4, H=1024, I=512, k=2)
    for name in ("w13_scale", "w2_scale"):
        codes = call.values[name].view(torch.uint8)
        codes -= torch.randint_like(codes[..., ::4], 30).repeat_interleave(4, 2) // 10 * 15
        codes[:, ::3, 4:9] = 0
    assert_meets_contract(call)
    if hal.explain(OP, **call.values).chosen.endswith("_invariant"):
        assert torch.equal(run(call.rows(slice(1))), run(call)[:1])


@pytest.mark.parametrize("rows", [3, 300])
def test_nan_in_a_scale_or_a_token_reaches_only_the_rows_that_use_it(experts, rows):
    call = experts(M=rows, E=8, H=768, I=256, k=2, limit=10.0)
    expected, ids = run(call), call.values["ids"]
    call.values["w13_scale"].view(torch.uint8)[ids[0, 0], 7, 5] = 255
    call.values["x"][1, 300] = torch.nan
    is_spoilt = (ids == ids[0, 0]).any(1)
    is_spoilt[1] = True
    result = run(call)
    assert result[is_spoilt].isnan().all()
    assert torch.equal(result[~is_spoilt], expected[~is_spoilt])


def test_without_pdl_the_launches_give_the_same_bits(experts):
    for call in (experts(M=rows, E=8, H=768, I=256, k=2) for rows in (3, 20)):
        expected = run(call)
        with hal.policy(pdl=False):
            assert torch.equal(run(call), expected)


@pytest.mark.parametrize(("determinism", "suffix"), [("none", ""), ("batch", "_invariant")])
def test_weights_are_packed_in_tiles_and_activations_rounded(device, determinism, suffix):
    expected = [W4A8 + suffix, f"{W4A8}_tiled{suffix}"]
    present(OP, expected[1], device)
    hal.configure(determinism=determinism)
    values = sample(OP, device, M=20, E=8, H=768, I=256, w_dtype="uint8", fp8_activations=True).values
    packed = values | hal.pack(OP, [1, 32, 8192], **values)
    assert [hal.explain(OP, **given).chosen for given in (values, packed)] == expected
    assert torch.equal(ops.fused_moe(**packed), ops.fused_moe(**values))
