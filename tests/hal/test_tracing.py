import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import ops
from hal.backend.comparison import results_of, same_bits
from hal.op.registry import registry
from tests.support.helpers import combine_backend, combine_inputs, results, run, sample, smallest


@pytest.fixture(autouse=True)
def no_compiled_code():
    torch.compiler.reset()


class Calling(torch.nn.Module):
    """The call as a function of its tensors."""

    def __init__(self, call):
        super().__init__()
        self.name, self.tensors = call.op.name, list(call.tensors)
        self.others = {name: value for name, value in call.values.items() if name not in self.tensors}

    def forward(self, *tensors):
        return ops.call(self.name, **dict(zip(self.tensors, tensors, strict=True)), **self.others)


# Each op, and those with optional tensors the other way too.
VARIANTS = [
    *(pytest.param(op, {}, id=op) for op in ops.names()),
    ("mhc_post_pre", {"norm_dtype": "bfloat16"}),
    ("rms_norm", {"weight_dtype": "none"}),
    ("swiglu", {"separate": True}),
    ("grouped_gemm", {"dtype": "fp8", "out_dtype": "float32"}),
    ("sparse_mla_decode", {"compressed": False, "has_sinks": False}),
    ("sparse_mla_decode", {"D": 576, "v_dim": 512, "compressed": False}),
]


def with_rows(op, count, case):
    contract = registry[op].contract
    if not contract.per_row:
        return sample(op, **{registry[op].batch_dims[0]: count})
    return sample(op, **{**contract.samples[0], **case, registry[op].batch_dims[0]: 33}).rows(torch.arange(count))


def results_through(function, call):
    return results_of(call, lambda: function(*call.tensors.values()))


@pytest.mark.parametrize(("op", "case"), VARIANTS)
def test_one_compiled_graph_serves_every_size(op, case):
    graphs = []
    calls = [with_rows(op, count, case) for count in (11, 33, 7)]  # The first is no other size, or torch ties them.
    compiled = torch.compile(
        Calling(calls[0]), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for call in calls:
        assert same_bits(results_through(compiled, call), results(call))
    assert type(compiled(*call.tensors.values())) is type(run(call))
    assert len(graphs) == 1
    assert f"torch.ops.hal.{op}" in graphs[0].code


@pytest.mark.parametrize(("op", "case"), VARIANTS)
def test_export_keeps_the_rows_dynamic(op, case):
    first, other, rows = with_rows(op, 11, case), with_rows(op, 9, case), torch.export.Dim("rows")
    shapes = tuple({0: rows} if name in first.per_row else None for name in first.tensors)
    others = (name for name in first.tensors if name not in first.per_row)
    if not first.per_row or any(first.values[name].shape != other.values[name].shape for name in others):
        shapes = tuple([torch.export.Dim.AUTO] * tensor.dim() for tensor in first.tensors.values())
    program = torch.export.export(Calling(first), tuple(first.tensors.values()), dynamic_shapes=(shapes,))
    assert same_bits(results_through(program.module(), other), results(other))


@pytest.mark.parametrize("op", ops.names())
def test_opcheck(op, monkeypatch):
    def allclose(*tensors, compare=torch.allclose, **options):  # opcheck looks for changed inputs so, even in fp8.
        return compare(*(t.float() if t.element_size() == 1 else t for t in tensors), **options)

    monkeypatch.setattr(torch, "allclose", allclose)
    outcomes = torch.library.opcheck(getattr(torch.ops.hal, op).default, tuple(smallest(op).values.values()))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("padding", [0, 576])
def test_compiled_code_keeps_a_write_between_the_reads_around_it(padding):
    def step(q, kv, cache, slots):
        before = ops.sparse_mla_decode(q, cache, slots[:, None], softmax_scale=1.0)
        ops.sparse_cache_write(kv, cache, slots)
        return before, ops.sparse_mla_decode(q, cache, slots[:, None], softmax_scale=1.0)

    memory = torch.zeros(3, 2 * 584 + padding, dtype=torch.uint8)
    cache, slots = memory[:, : 2 * 584].unflatten(1, (2, 584)), torch.tensor([3, 4], dtype=torch.int32)
    compiled, kv = torch.compile(step, backend="aot_eager", fullgraph=True), torch.ones(2, 512)
    for old, new in ((0, 2), (2, 5)):
        before, after = compiled(torch.ones(2, 1, 512), kv * new, cache, slots)
        assert (before.unique().tolist(), after.unique().tolist()) == ([old], [new])


def test_a_graph_from_before_norm_weight_still_runs():
    call = smallest("mhc_pre")
    assert same_bits(torch.ops.hal.mhc_pre.default(*call.tensors.values(), 1e-6, 1e-6, 20), run(call))


def test_compiled_code_still_routes_by_size():
    calls = combine_backend(small={"priority": lambda _, residual, pre: 110 if len(residual) <= 32 else 90}, large={})
    compiled = torch.compile(
        lambda *tensors: ops.hc_combine(*tensors), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for tokens in (8, 40):
        compiled(*combine_inputs(tokens))
    assert calls == ["small", "large"]


def test_gradients_through_compiled_code_are_the_references():
    call = sample("mhc_post_pre", M=3, H=8, dtype="float32", sinkhorn_iters=2)
    weight = call.values["weight"].requires_grad_()
    compiled = torch.compile(Calling(call), backend="aot_eager", fullgraph=True)
    gradients = [
        torch.autograd.grad(result.layer_input.square().sum() + result.comb.square().sum(), weight)[0]
        for result in (compiled(*call.tensors.values()), call.pass_to(call.op.reference))
    ]
    assert gradients[1].abs().sum() > 0
    torch.testing.assert_close(*gradients)


def test_fake_tensors_reach_no_kernel():
    calls = combine_backend(only={})
    ops.hc_combine(*combine_inputs())
    with FakeTensorMode():
        assert ops.hc_combine(torch.empty(2, 4, 16), torch.empty(2, 4)).shape == (2, 16)
    assert calls == ["only"]


def test_numpy_scalars_are_options_in_compiled_and_traced_code():
    call = smallest("topk_transform")
    tensors, k = list(call.tensors.values()), np.int64(call.values["k"])

    def select(*tensors):
        return ops.topk_transform(*tensors, k=k, page_size=call.values["page_size"])

    for function in (torch.compile(select, backend="aot_eager"), make_fx(select)(*tensors)):
        assert same_bits(function(*tensors), run(call))
