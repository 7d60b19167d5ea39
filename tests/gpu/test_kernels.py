"""Every kernel that this GPU and its libraries offer, forced."""

import pytest
import torch

import hal
import ops
from hal.backend import discovery
from hal.backend.comparison import Judge, expected_results, relative_error, same_bits
from hal.op.registry import registry
from tests.backends.test_conformance import failures_of
from tests.support.helpers import assert_meets_contract, each_kernel, explain, present, run, sample

pytestmark = pytest.mark.gpu
MHC_OPS = ["hc_combine", "mhc_post", "mhc_pre", "mhc_post_pre", "hc_head"]
DELAYED_OPS = ["mhc_pre_delayed", "mhc_post_pre_delayed"]


def declared(names):
    return [(op, kernel.id) for op in names for kernel in discovery.kernels_of(registry[op])]


@pytest.mark.parametrize(("op", "kernel_id"), [pair for pair in declared(ops.names()) if "portable" not in pair[1]])
def test_conformance(device, op, kernel_id):
    assert failures_of(present(op, kernel_id, device), device) == []


def at_model_sizes(v4_ops, v41_ops):
    v4 = [(*pair, hidden) for pair in declared(v4_ops) for hidden in (4096, 7168)]
    return pytest.mark.parametrize(("op", "kernel_id", "hidden"), v4 + [(*pair, 5120) for pair in declared(v41_ops)])


@at_model_sizes(MHC_OPS, DELAYED_OPS)
def test_mhc_at_model_sizes_eagerly_and_replayed(device, op, kernel_id, hidden):
    present(op, kernel_id, device)
    hal.configure(force={op: kernel_id})
    for tokens in (0, 1, 16, 32, 33, 36, 64, 128, 4096):
        call = sample(op, device, M=tokens, H=hidden)
        assert_meets_contract(call)
        if tokens == 0:
            continue
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = run(call)
        reserved = torch.cuda.memory_reserved()
        for _ in range(50):
            graph.replay()
        assert torch.cuda.memory_reserved() == reserved
        for name, tensor in sample(op, device, seed=1, M=tokens, H=hidden).tensors.items():
            call.values[name].copy_(tensor)
        graph.replay()
        assert Judge(call)(explain(call).eligible[0].declared, lambda *_, results=results: results)[1] is None


@at_model_sizes(["mhc_post_pre"], ["mhc_post_pre_delayed"])
def test_eight_chained_layers(device, op, kernel_id, hidden):
    present(op, kernel_id, device)
    hal.configure(force={op: kernel_id})

    def after(layer, results):
        return layer.with_tensors(dict(zip(("residual", "x", "post", "comb", "pre"), results, strict=False)))

    for tokens in (1, 16, 32, 33, 36, 64, 128, 4096):
        first, *layers = (sample(op, device, seed, M=tokens, H=hidden) for seed in range(8))
        calls, results = [first], [run(first)]
        for layer in layers:  # Back to back, so that a kernel that starts too early would show.
            calls.append(after(layer, results[-1]))
            results.append(run(calls[-1]))
        exact = expected_results(first)
        for layer in layers:
            exact = expected_results(after(layer, exact))
        for call, result in zip(calls, results, strict=True):
            assert max(map(relative_error, result, expected_results(call))) <= 5e-3
        assert max(map(relative_error, results[-1], exact)) <= 8**0.5 * 5e-3


def test_a_9_gb_cache_with_the_request_at_its_end(device):
    call = sample("mla_decode", device, B=2, tokens=1000)
    small, page_table = call.values["kv_cache"], call.values["page_table"]
    large = small.new_empty(9 * 10**9 // small[0].nbytes, *small.shape[1:])
    large[-len(small) :] = small
    moved = call.with_tensors({"kv_cache": large, "page_table": page_table + len(large) - len(small)})
    for _ in each_kernel(moved):
        assert same_bits((run(moved),), (run(call),))


@pytest.mark.parametrize(
    ("op", "case"),
    [
        *((op, {"M": 76000, "H": 7168}) for op in MHC_OPS),
        ("gemm_bf16_fp32", {"M": 530000, "N": 64}),
        ("topk_transform", {"M": 2100, "L": 2**20}),
        ("markov_greedy_step", {"B": 17000, "R": 16}),
    ],
)
@pytest.mark.xdist_group("much memory")
def test_offsets_past_2_to_the_31(device, op, case):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GB")
    call = sample(op, device, **case)
    assert max(tensor.numel() for tensor in call.tensors.values()) > 2**31
    last = call.rows(slice(-3, None))
    with hal.policy(disable={"reference"}):
        for _ in each_kernel(call):
            tail = call.op.as_result([result[-3:].clone() for result in call.op.as_tuple(run(call))])
            assert (
                Judge(last, watch_large_inputs=False)(explain(call).eligible[0].declared, lambda *_, tail=tail: tail)[1]
                is None
            )
    del call, last
    torch.cuda.empty_cache()


def test_a_split_point_past_int32_is_minus_one(device):
    call = registry["grouped_splits"].call(torch.tensor([2**31 - 1, 1], device=device), last_dim=2)
    for _ in each_kernel(call):
        assert [part.tolist() for part in run(call)[1:3]] == [[0, 2**31 - 1, 2**31], [2**31 - 1, -1]]
