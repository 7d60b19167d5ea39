"""Paths of our CUDA kernels that only some sizes take."""

import pytest
import torch

import hal
from hal.backend.comparison import same_bits
from tests.support.helpers import assert_meets_contract, present, run, sample

pytestmark = pytest.mark.gpu


def forced(op, device, kernel="nvidia.cuda", **case):
    present(op, kernel, device)
    hal.configure(force={op: kernel})
    return sample(op, device, **case)


@pytest.mark.parametrize(("requests", "tokens"), [(128, 4096), (88, 6100)])
def test_mla_runs_folded_by_one_block_have_the_bits_of_a_request_alone(device, requests, tokens):
    call = forced("mla_decode", device, B=requests, tokens=tokens)
    call.values["seq_lens"][[3, 40]] = torch.tensor([0, 1500], dtype=torch.int32, device=device)
    assert_meets_contract(call)
    alone = torch.cat([run(call.rows(slice(row, row + 1))) for row in range(requests)])
    assert same_bits((run(call),), (alone,))


@pytest.mark.parametrize(("columns", "depth"), [(4096, 8192), (520, 3088), (20000, 1024), (128, 16528)])
def test_the_block_gemm_at_every_tiling(device, columns, depth):
    whole = forced("gemm_fp8_block", device, "nvidia.cuda_invariant", M=1100, N=columns, K=depth)
    expected = run(whole)
    for rows in (1, 9, 31, 50, 100, 250, 500):
        call = whole.rows(slice(rows))
        assert same_bits((run(call),), (expected[:rows],))
        with hal.policy(force={"gemm_fp8_block": "nvidia.cuda"}):
            assert_meets_contract(call)


@pytest.mark.parametrize("case", [{"dtype": "fp8"}, {"dtype": "fp8", "K": 640}, {"dtype": "float16"}])
def test_experts_tiles_drawn_from_a_counter_are_all_done_at_every_replay(device, case):
    call = forced("grouped_gemm", device, M=9000, G=20, ragged=True, **case)
    assert_meets_contract(call)
    expected, graph = run(call), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(call)
    for _ in range(3):
        result.fill_(torch.nan)
        graph.replay()
        assert same_bits((result,), (expected,))


@pytest.mark.parametrize("case", [{"heads": 20, "page_size": 128}, {"heads": 3}, {"P": 1000}])
def test_the_indexer_with_many_tiles_to_a_block(device, case):
    assert_meets_contract(forced("indexer_logits", device, M=900, tokens=5000, ragged=True, **case))
