"""`out=` and the PDL switch under CUDA graphs and Inductor."""

import pytest
import torch

import hal
import ops
from hal.backend.comparison import same_bits
from tests.gpu.test_serving import typical
from tests.ops.test_out import IN_PLACE, WITH_RESULTS, buffers_like, results
from tests.support.helpers import assert_meets_contract, each_kernel, explain, run, run_into

pytestmark = pytest.mark.gpu


def gpu_work(action):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        action()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


@pytest.mark.parametrize("op", WITH_RESULTS)
def test_a_replay_fills_the_buffers_and_our_kernels_copy_nothing(device, op):
    hal.configure(determinism="run")
    call = typical(op, device, 5)
    for kernel in each_kernel(call):
        expected, graph = results(call), torch.cuda.CUDAGraph()
        out = buffers_like(expected)
        with torch.cuda.graph(graph):
            run_into(call, out)
        assert not any(buffer.view(torch.uint8).any() for buffer in out)
        graph.replay()
        assert same_bits(out, expected), kernel
        if kernel.split(".")[-1].startswith(("triton", "cuda")):
            names = gpu_work(lambda out=out: run_into(call, out))
            assert names and all(name.startswith("hal_") for name in names), (kernel, names)


@pytest.mark.parametrize("rows", [1, 33, 4100])
@pytest.mark.parametrize(("op", "index"), IN_PLACE)
def test_layers_chained_in_place_have_the_bits_of_fresh_results(device, op, index, rows):
    hal.configure(determinism="run", disable={"reference"})
    call = typical(op, device, rows, H=7168)
    for kernel in each_kernel(call):
        fresh, residual = call.values["residual"], call.values["residual"].clone()
        out = tuple(residual if place == index else None for place in range(len(call.op.results)))
        for _ in range(4):
            expected = results(call.with_tensors({"residual": fresh}))
            fresh = expected[index]
        for _ in range(4):
            found = call.op.as_tuple(run_into(call.with_tensors({"residual": residual}), out))
        assert same_bits(found, expected), kernel


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_inductor_writes_into_the_buffers_without_a_copy(device, mode):
    def layer(x, residual, out):
        ops.swiglu(ops.add_rms_norm(x, residual, out=(None, residual)).normed, out=out)

    compiled = torch.compile(layer, fullgraph=True, mode=mode)
    x, residual = typical("add_rms_norm", device, 512, weight_dtype="none").tensors.values()
    mine, twins = ((residual.clone(), x.new_zeros(512, 2048)) for _ in range(2))
    for tensor in mine:
        torch._dynamo.mark_static_address(tensor)
    for _ in range(4):
        compiled(x, *mine)
        layer(x, *twins)
        assert same_bits(mine, twins)
    if mode is None:
        assert gpu_work(lambda: compiled(x, *mine)) == ["hal_rms_norm", "hal_swiglu"]


def test_a_first_call_with_a_buffer_allocates_no_result(device):
    call = typical("swiglu", device, 30001)
    hal.prepare(["swiglu"])
    out, before = call.values["x"].new_empty(30001, 2048), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run_into(call, out)
    assert torch.cuda.max_memory_allocated() - before < out.nbytes / 100


def programmatic_edges(call):
    driver = pytest.importorskip("cuda.bindings.driver")
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        run(call), run(call)
    handle = driver.CUgraph(graph.raw_cuda_graph())
    count = driver.cuGraphGetEdges(handle, 0)[-1]
    assert count
    return sum(bool(edge.type) for edge in driver.cuGraphGetEdges(handle, count)[3])


@pytest.mark.parametrize("op", ops.names())
def test_without_pdl_no_launch_overlaps_the_one_before(device, op):
    call = typical(op, device, 5)
    if not explain(call).chosen.startswith(("nvidia.cuda", "nvidia.triton_pdl")):
        pytest.skip("no kernel of ours with PDL serves it here")
    run(call)
    assert programmatic_edges(call) > 0
    hal.configure(pdl=False)
    assert_meets_contract(call)
    assert programmatic_edges(call) == 0
