"""A call leaves alone what its caller has set up: streams, graph pools and contexts."""

import pytest
import torch

import hal
import ops
from hal.backend.comparison import Judge
from hal.op.registry import registry
from tests.gpu.test_serving import problem_with, typical
from tests.support.helpers import each_kernel, explain, present, python, run, sample

pytestmark = pytest.mark.gpu

LONG_TOP_K = "topk_transform", {"M": 2, "L": 524288, "k": 2048}


@pytest.mark.parametrize(
    ("op", "case"),
    [LONG_TOP_K, *((op, {registry[op].batch_dims[0]: 5}) for op in ops.names() if not registry[op].written)],
)
def test_every_kernel_is_right_on_two_streams_at_once(device, op, case):
    hal.configure(disable={"reference"})
    calls, streams = [sample(op, device, seed, **case) for seed in (0, 1)], [torch.cuda.Stream() for _ in range(2)]
    judges = [Judge(call, watch_large_inputs=False) for call in calls]
    for kernel in each_kernel(calls[0]):
        declared, gate, found = explain(calls[0]).eligible[0].declared, torch.cuda.Event(), []
        for call, stream in zip(calls, streams, strict=True):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                run(call)
        torch.cuda._sleep(20_000_000)  # So that both streams have all their work queued when they start.
        gate.record()
        for call, stream in zip(calls, streams, strict=True):
            with torch.cuda.stream(stream):
                gate.wait()
                found.append([run(call) for _ in range(8)])
        torch.cuda.synchronize()
        for judge, returned in zip(judges, found, strict=True):
            assert [judge(declared, lambda *_, one=one: one)[1] for one in returned] == [None] * 8, kernel


def assert_right_with_reduce_overhead(call):
    """Its first call is in the warm-up, whose allocations go to the graph's pool. Then a capture and a replay."""
    op, options = call.op.name, {name: value for name, value in call.values.items() if name not in call.tensors}
    torch.compiler.reset()
    hal.prepare([op])
    for tensor in call.tensors.values():
        torch._dynamo.mark_static_address(tensor)
    compiled = torch.compile(lambda given: ops.call(op, **given, **options), fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert problem_with(call, lambda: compiled(call.tensors)) is None


@pytest.mark.parametrize("op", ops.names())
def test_every_op_works_with_reduce_overhead(device, op):
    assert_right_with_reduce_overhead(typical(op, device, 37))


def test_a_kept_flash_mla_schedule_lies_outside_the_graphs_pool(device):
    present("sparse_mla_decode", "nvidia.flash_mla_scheduled", device)
    from backends.nvidia.attention.flash_mla_sparse import _kept

    hal.configure(force={"sparse_mla_decode": "nvidia.flash_mla_scheduled"})
    before = set(_kept)
    assert_right_with_reduce_overhead(typical("sparse_mla_decode", device, 43))
    assert 43 in {rows for _, rows, *_ in _kept.keys() - before}  # `prepare` may have kept another.


def test_deep_gemms_workspace_lies_outside_the_graphs_pool(device):
    present("gemm_bf16_fp32", "nvidia.deep_gemm", device)
    source = """
import torch
from tests.gpu.test_callers_state import assert_right_with_reduce_overhead, typical
assert_right_with_reduce_overhead(typical("gemm_bf16_fp32", torch.device("cuda", 0), 37))
"""
    python("-c", source, CUDA_VISIBLE_DEVICES=None, HAL_FORCE="gemm_bf16_fp32=nvidia.deep_gemm")


def test_a_first_call_in_a_green_context_leaves_it_current(device):
    present("grouped_gemm", "nvidia.cuda", device)
    source = """
import torch, hal
from cuda.bindings import driver
from torch.cuda.green_contexts import GreenContext
from tests.support.helpers import assert_meets_contract, run, sample

device, green = torch.device("cuda", 0), []
calls = [
    sample("grouped_gemm", device, M=300, G=4, N=256, K=512),  # With tensor maps.
    sample("mhc_post_pre", device, M=5),
    sample("topk_transform", device, M=2),  # In clusters.
    sample("rms_norm", device, M=5),  # Through Triton's launcher.
]
hal.configure(force={call.op.name: "nvidia.cuda" for call in calls[:3]} | {"rms_norm": "nvidia.triton_pdl"})
hal.prepare([call.op.name for call in calls])
torch.cuda.synchronize()
context = GreenContext.create(num_sms=64, device_id=0)
context.set_context()
pushed = int(driver.cuCtxGetCurrent()[1])
for call in calls:
    green.append(run(call))
    assert int(driver.cuCtxGetCurrent()[1]) == pushed, call.op.name
context.pop_context()
torch.cuda.synchronize()
assert int(driver.cuCtxGetCurrent()[1]) != pushed
for call, found in zip(calls, green):  # The same binaries again, in the primary context.
    assert_meets_contract(call)
    assert all(map(torch.equal, call.op.as_tuple(found), call.op.as_tuple(run(call)))), call.op.name
"""
    python("-c", source, CUDA_VISIBLE_DEVICES=None)
