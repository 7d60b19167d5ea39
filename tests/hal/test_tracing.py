import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import ops
from hal.comparison import same_bits
from hal.definition import registry
from tests.support.helpers import combine_backend, combine_inputs, run, sample, smallest


@pytest.fixture(autouse=True)
def no_compiled_code():
    torch.compiler.reset()


class Calling(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.name, self.keywords = call.op.name, {name: call.values[name] for name in call.op.keywords}

    def forward(self, *tensors):
        return ops.call(self.name, *tensors, **self.keywords)


def with_rows(op, count):
    contract = registry[op].contract
    if not contract.per_row:
        return sample(op, **{contract.batch_dims[0]: count})
    return sample(op, **{**contract.samples[0], contract.batch_dims[0]: 33}).rows(torch.arange(count))


@pytest.mark.parametrize("op", ops.names())
def test_one_compiled_graph_serves_every_size(op):
    graphs = []
    compiled = torch.compile(
        Calling(with_rows(op, 5)), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for count in (5, 33, 7):
        call = with_rows(op, count)
        result, expected = compiled(*call.tensors.values()), run(call)
        assert type(result) is type(expected)
        assert same_bits(call.op.as_tuple(result), call.op.as_tuple(expected))
    assert len(graphs) == 1
    assert f"torch.ops.hal.{op}" in graphs[0].code


@pytest.mark.parametrize("op", ops.names())
def test_export_keeps_the_rows_dynamic(op):
    first, other, rows = with_rows(op, 5), with_rows(op, 9), torch.export.Dim("rows")
    shapes = tuple({0: rows} if name in first.per_row or not first.per_row else None for name in first.tensors)
    program = torch.export.export(Calling(first), tuple(first.tensors.values()), dynamic_shapes=(shapes,))
    assert same_bits(other.op.as_tuple(program.module()(*other.tensors.values())), other.op.as_tuple(run(other)))


@pytest.mark.parametrize("op", ops.names())
def test_opcheck(op):
    outcomes = torch.library.opcheck(getattr(torch.ops.hal, op).default, tuple(smallest(op).values.values()))
    assert set(outcomes.values()) == {"SUCCESS"}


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
