"""Our CUDA kernels for attention share the work out differently as the batch grows."""

import pytest
import torch

import hal
import ops
from hal.backend.comparison import same_bits
from ops.attention.cache import gathered
from ops.attention.sparse import V32
from tests.support.helpers import assert_meets_contract, present, run, sample

pytestmark = pytest.mark.gpu
SPARSE = "sparse_mla_decode"
LENGTHS = {"has_window_lens": True, "has_compressed_lens": True}


def forced(op, kernel, device, **case):
    hal.configure(force={op: present(op, f"nvidia.{kernel}", device).id})
    return sample(op, device, **case)


@pytest.mark.parametrize("kernel", ["cuda", "cuda_wgmma"])
@pytest.mark.parametrize("rows", [1, 3, 12, 40, 200])
@pytest.mark.parametrize("case", [{}, {"packed": False, "dtype": "float16"}], ids=str)
def test_a_long_list_at_every_number_of_splits(device, kernel, rows, case):
    sizes = {"heads": 20, "W": 30, "C": 1500, "compressed_page_size": 2}
    assert_meets_contract(forced(SPARSE, kernel, device, M=rows, ragged=True, **sizes, **case))


@pytest.mark.parametrize("kernel", ["cuda", "cuda_wgmma"])
@pytest.mark.parametrize("rows", [1, 12, 40, 140])
@pytest.mark.parametrize("case", [{}, {"packed": False, "dtype": "float16"}], ids=str)
def test_keys_with_a_tail_at_every_number_of_splits(device, kernel, rows, case):
    assert_meets_contract(forced(SPARSE, kernel, device, **V32, M=rows, heads=20, ragged=True, page_size=5, **case))


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        ("cuda_invariant", {"heads": 16}),
        ("cuda_wgmma_invariant", {}),
        ("cuda_wgmma_invariant", {"heads": 128, "C": 1024, "window_slot_dtype": "int64", **LENGTHS}),
        ("cuda_wgmma_invariant", {"heads": 20, "packed": False, "dtype": "float16"}),
        ("cuda_invariant", V32 | {"heads": 8}),
        ("cuda_wgmma_invariant", V32),
        ("cuda_wgmma_invariant", V32 | {"heads": 128, "has_window_lens": True}),
        ("cuda_wgmma_invariant", V32 | {"heads": 20, "packed": False}),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_alone_among_others_and_in_a_prefill(device, kernel, case):
    call = forced(SPARSE, kernel, device, M=1100, prefill=True, ragged=True, **case)
    expected = run(call)
    assert_meets_contract(call.rows(slice(32)))
    for rows in (1, 2, 7, 16, 32, 60, 140):
        for some in (slice(rows), slice(-rows, None)):
            assert same_bits((run(call.rows(some)),), (expected[some],)), some


@pytest.mark.parametrize("kernel", ["cuda", "cuda_wgmma", "cuda_wgmma_invariant"])
@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.parametrize("fp8_dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
@pytest.mark.parametrize(("head_dim", "token_bytes"), [(512, 584), (576, 656)])
def test_a_lone_key_comes_back_exactly_whatever_its_scales(device, kernel, rows, fp8_dtype, head_dim, token_bytes):
    q = forced(SPARSE, kernel, device, M=rows, D=head_dim).values["q"].zero_()
    magnitudes = torch.logspace(-25, 25, head_dim // 64, device=device).repeat_interleave(64)
    cache = torch.zeros(4, 64, token_bytes, dtype=torch.uint8, device=device)
    written = torch.arange(rows, dtype=torch.int32, device=device)
    kv = torch.randn(rows, head_dim, device=device) * magnitudes
    ops.sparse_cache_write(kv.bfloat16(), cache, written, fp8_dtype=fp8_dtype)
    slots = torch.full((rows, 300), -1, dtype=torch.int32, device=device)
    slots[:, 200] = written
    result = ops.sparse_mla_decode(q, cache, slots, softmax_scale=1.0, window_fp8_dtype=fp8_dtype, v_dim=512)
    expected = gathered(cache, written, torch.float32, fp8_dtype)[:, None, :512]
    assert torch.equal(result.float(), expected.expand_as(result))


@pytest.mark.parametrize("case", [{"heads": 128}, {"S": 3, "heads": 30, "page_size": 5, "dtype": "float16"}], ids=str)
def test_a_request_has_the_bits_that_it_has_alone(device, case):
    call = forced("mla_decode", "cuda_wgmma", device, B=70, tokens=3000, ragged=True, **case)
    assert_meets_contract(call)
    alone = torch.cat([run(call.rows(slice(row, row + 1))) for row in range(70)])
    assert same_bits((run(call),), (alone,))


@pytest.mark.parametrize(
    "case",
    [{"heads": 64}, {"heads": 128}, {"heads": 128, "max_splits": 2}, {"S": 2, "heads": 20, "page_size": 5}],
    ids=str,
)
def test_a_few_long_requests_have_the_bits_that_they_have_in_a_large_batch(device, case):
    """Whether their values are mixed apart, by 64 or by 128 columns, depends on their lengths."""
    call = forced("mla_decode", "cuda_wgmma", device, B=24, tokens=9000, ragged=True, **case)
    expected = run(call)
    assert_meets_contract(call.rows(slice(6)))
    for rows in (1, 2, 3, 5, 8, 16):
        for some in (slice(rows), slice(1, 1 + rows), slice(-rows, None)):
            assert same_bits((run(call.rows(some)),), (expected[some],)), some
