"""Our CUDA kernels of the dense GEMMs, across the row counts at which their launches change."""

import pytest
import torch

import hal
import ops
from hal.backend.comparison import same_bits
from ops.gemm.linear import AS_SERVED, QUANTISING
from tests.support.helpers import assert_meets_contract, explain, present, run, sample

pytestmark = pytest.mark.gpu
NORMED, GATED = {"norm_dtype": "bfloat16", "gap": 512}, {"swiglu": True, "limit": 3.0}
LINEAR = [
    ("linear_fp8", {"N": 1536, "K": 4096}),
    ("linear_fp8", {"N": 40960, "K": 1024, **NORMED}),
    ("linear_fp8", {"N": 4096, "K": 8192}),
    ("linear_fp8", {"N": 4096, "K": 512, **GATED}),
    ("linear_fp8", {"N": 1000, "K": 1408, "dtype": "float16", "scale_dtype": "float32", **NORMED}),
    ("linear_fp8", {"N": 9000, "K": 384, **GATED}),
    ("output_projection", {}),
    ("output_projection", {"heads": 16, "G": 2, "position_dtype": "int32"}),
]


@pytest.mark.parametrize(
    ("op", "kernel", "case"),
    [
        *((op, "nvidia.cuda_invariant", case | AS_SERVED) for op, case in LINEAR),
        ("linear_fp8", "nvidia.cuda_invariant", {"N": 4096, "K": 4096, **QUANTISING}),
        *(
            ("gemm_bf16_fp32", "nvidia.cuda_cluster_invariant", {"N": N, "K": K})
            for N, K in ((256, 4096), (1024, 4096), (2624, 4096), (388, 7176))
        ),
    ],
)
def test_a_row_has_the_same_bits_in_a_decode_and_in_a_prefill(device, op, kernel, case):
    present(op, kernel, device)
    hal.configure(force={op: kernel}, determinism="batch")
    whole = sample(op, device, M=1100, **case)
    assert_meets_contract(whole)
    expected = run(whole)
    for rows in (1, 7, 16, 29, 100):
        assert same_bits((run(whole.rows(slice(-rows, None))),), (expected[-rows:],)), rows


@pytest.mark.parametrize("constant_weight", [False, True])
@pytest.mark.parametrize(("op", "case"), [*LINEAR, ("linear_fp8", {"N": 8, "K": 128})])
def test_one_row_needs_no_rounding_to_fp8(device, op, case, constant_weight):
    present(op, "nvidia.cuda_thin", device)
    call = sample(op, device, M=1, constant_weight=constant_weight, **case)
    assert explain(call).chosen == "nvidia.cuda_thin"
    assert_meets_contract(call)


def test_a_position_that_the_launch_before_writes_is_the_one_that_counts(device):
    """That launch is a slow GEMM, whose result of zero is position 0."""
    present("output_projection", "nvidia.cuda_thin", device)
    call = sample("output_projection", device, M=1, heads=8, G=1, position_dtype="int32", constant_weight=True)
    a, b = (torch.zeros(rows, 2**20, dtype=torch.bfloat16, device=device) for rows in (1, 4))
    written = torch.zeros(1, 4, device=device)
    call = call.with_tensors({"positions": written.view(torch.int32)[0, :1]})
    with hal.policy(force={"gemm_bf16_fp32": "nvidia.cuda"}):
        ops.gemm_bf16_fp32(a, b, out=written)
        expected, graph = run(call), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            written.view(torch.int32).fill_(77)
            ops.gemm_bf16_fp32(a, b, out=written)
            result = run(call)
    graph.replay()
    assert same_bits((result,), (expected,))
