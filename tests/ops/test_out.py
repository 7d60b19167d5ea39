"""`out=`, on every op with results."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

import hal
import ops
from hal.backend.comparison import same_bits
from hal.base.layout import Footprint, overlap
from hal.op.registry import registry
from hal.probe.conformance import with_gaps
from tests.support.helpers import combine, combine_inputs, each_kernel, explain, run, run_into, sample, smallest

WITH_RESULTS = [op for op in ops.names() if registry[op].results]
IN_PLACE = [("add_rms_norm", 1), ("mhc_post", 0), ("mhc_post_pre", 0), ("mhc_post_pre_delayed", 0)]


def results(call):
    """Without the caches that it writes."""
    return call.op.as_tuple(run(call))


def buffers_like(tensors, layout=lambda tensor: tensor):
    return tuple(layout(torch.zeros_like(tensor)) for tensor in tensors)


class Recorded(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.__name__, args))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("op", WITH_RESULTS)
def test_the_same_buffers_come_back_filled_whatever_their_strides(device, op):
    call = smallest(op, device)
    hal.configure(determinism="run")
    for kernel in each_kernel(call):
        expected = results(call)
        for layout in (with_gaps, torch.clone, torch.clone):
            out = buffers_like(expected, layout)
            returned = run_into(call, out)
            assert all(a is b for a, b in zip(call.op.as_tuple(returned), out, strict=True))
            assert same_bits(out, expected) and type(returned) is (call.op.result_type or torch.Tensor), kernel


@pytest.mark.parametrize("op", WITH_RESULTS)
def test_our_kernels_are_handed_the_buffers_themselves(device, op, monkeypatch):
    call, launched = smallest(op, device), []
    ours = [c.declared for c in explain(call).eligible if c.kernel.split(".")[-1].startswith(("triton", "cuda"))]
    assert ours and all(kernel.writes_out for kernel in ours)
    out = buffers_like(results(call))
    monkeypatch.setattr("backends.portable.runtime.launch.Launch.__call__", lambda _, *given: launched.extend(given))
    with hal.policy(force={op: "portable.triton"}), Recorded() as recorded:
        run_into(call, out)
    assert all(any(buffer is tensor for tensor in launched) for buffer in out)
    assert not any(name == "copy_" and any(args[0] is buffer for buffer in out) for name, args in recorded.calls)


def test_none_allocates_that_result():
    call = smallest("mhc_post_pre")
    expected = results(call)
    for chosen in [*itertools.product([False, True], repeat=4)] * 2:
        out = tuple(
            buffer if is_given else None for buffer, is_given in zip(buffers_like(expected), chosen, strict=True)
        )
        returned = run_into(call, out)
        assert same_bits(returned, expected) and [a is b for a, b in zip(returned, out, strict=True)] == list(chosen)


@pytest.mark.parametrize("layout", [torch.clone, with_gaps])
@pytest.mark.parametrize(("op", "index"), IN_PLACE)
def test_the_new_residual_may_overwrite_the_old(device, op, index, layout):
    call = sample(op, device, M=19, H=512)
    hal.configure(determinism="run")
    for kernel in each_kernel(call):
        expected = results(call)
        run_into(call, buffers_like(expected))  # The same layout, not in place.
        for _ in range(2):
            residual, out = layout(call.values["residual"]), list(buffers_like(expected))
            out[index] = residual
            run_into(call.with_tensors({"residual": residual}), tuple(out))
            assert same_bits(tuple(out), expected), kernel


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (lambda x: (x.new_zeros(2, 4), None), r"out\[0\] \(normed\): expected shape \[2, 8\], got shape \[2, 4\]"),
        (lambda x: (None, x.half()), r"out\[1\] \(new_residual\): expected dtype float32"),
        (lambda x: (x.to("meta"), None), "expected device cpu"),
        (lambda x: x.clone(), "out: expected a tuple of 2 tensors or Nones, for normed, new_residual, got Tensor"),
        (lambda x: (None,), "got 1 values"),
        (lambda x: (3, None), "expected a tensor, got int"),
        (lambda x: (x, None), r"out\[0\] \(normed\) overlaps x"),
        (lambda x: (None, x), "overlaps x; it must not"),
        (lambda x: (x.clone(),) * 2, r"overlaps out\[0\]"),
        (lambda x: (x.new_zeros(8).expand(2, 8), None), "elements that do not share memory"),
        (lambda x: (x.clone().requires_grad_(), None), "while autograd is recording"),
        (lambda x: (torch.inference_mode()(x.clone)(), None), "an inference tensor"),
    ],
)
def test_a_wrong_buffer_is_named_even_after_a_warm_call_and_nothing_is_written(out, message, caplog):
    x, residual = torch.ones(2, 8), torch.ones(2, 8)
    for good in itertools.product([None, x.clone()], [None, x.clone()]):
        ops.add_rms_norm(x, residual, out=good)
    with pytest.raises(hal.ArgumentError, match=message):
        ops.add_rms_norm(x, residual, out=out(x))
    assert x.unique().item() == residual.unique().item() == 1 and caplog.text == ""


def test_a_shifted_residual_is_refused_and_interleaved_views_are_not():
    memory = torch.ones(3, 16)
    x, residual = torch.ones(2, 8), memory[:2, :8]
    ops.add_rms_norm(x, residual, out=(None, memory[:2, 8:]))
    assert memory[:, ::8].tolist() == [[1, 2], [1, 2], [1, 1]]
    with pytest.raises(hal.ArgumentError, match="overlaps residual; it may be that tensor itself"):
        ops.add_rms_norm(x, residual, out=(None, memory[1:, :8]))


VIEWS = st.tuples(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3), st.integers(0, 30))


@settings(max_examples=300)
@given(VIEWS, VIEWS)
def test_overlap_agrees_with_counting_bytes(first, second):
    memory, views, covered = torch.arange(512, dtype=torch.int16), [], []
    for (dims, offset), dtype in ((first, torch.int16), (second, torch.int32)):
        shape, strides = [size for size, _ in dims], [stride for _, stride in dims]
        views.append(memory.view(dtype).as_strided(shape, strides, offset))
        places = torch.arange(512).as_strided(shape, strides, offset).flatten().tolist()
        covered.append([place * dtype.itemsize + byte for place in places for byte in range(dtype.itemsize)])
    prints = [Footprint.of(view) for view in views]
    assert overlap(*prints, 4 * second[1] - 2 * first[1]) == bool(set(covered[0]) & set(covered[1]))
    assert prints[0].overlaps_itself() == (len(set(covered[0])) < len(covered[0]))


def test_a_plugin_that_returns_its_own_tensor_gets_a_copy():
    backend = hal.Backend("old", {"cpu"})
    backend.kernel("hc_combine", "own")(lambda lib, residual, pre: combine(residual, pre))
    hal.register(backend)
    inputs, out = combine_inputs(), torch.zeros(16, 2).T
    assert hal.explain("hc_combine", *inputs, out=out).chosen == "old.own"
    assert ops.hc_combine(*inputs, out=out) is out and torch.equal(out, combine(*inputs))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_kernel_that_fails_after_overwriting_the_residual_is_not_followed_by_another(in_place):
    backend = hal.Backend("test", {"cpu"})

    @backend.kernel("add_rms_norm", "halfway", writes_out=True, in_place=in_place)
    def halfway(lib, x, residual, weight, *, eps, out):
        torch.add(x, residual, out=out[1])
        if len(x) == 5:
            raise RuntimeError("midway")
        out[0].copy_(registry["rms_norm"].reference(out[1], weight, eps=eps))

    hal.register(backend)
    x, residual = torch.ones(5, 8), torch.ones(5, 8)
    if in_place:
        with pytest.raises(RuntimeError, match="midway"):
            ops.add_rms_norm(x, residual, out=(None, residual))
    else:  # It wrote a temporary, so the reference can still start from the old residual.
        ops.add_rms_norm(x, residual, out=(None, residual))
    assert residual.unique().item() == 2


def test_the_probe_tries_a_claim_to_work_in_place():
    backend = hal.Backend("test", {"cpu"})

    @backend.kernel("add_rms_norm", "clobbering", writes_out=True, in_place=True)
    def clobbering(lib, x, residual, weight, *, eps, out):
        out[0].copy_(registry["rms_norm"].reference(out[1].copy_(x).add_(residual), weight, eps=eps))

    hal.register(backend)
    assert explain(smallest("add_rms_norm")).chosen == "reference"


@pytest.mark.parametrize("op", ["rms_norm", "sparse_cache_write"])
def test_autograd_learns_that_a_kernel_overwrote_what_it_saved(device, op):
    call = sample(op, device, M=3, dtype="float32", **{"H": 64} if op == "rms_norm" else {"packed": False})
    for _ in each_kernel(call):
        target = call.values["cache"] if call.written else torch.ones(3, 64, device=device)
        loss = (torch.ones(1, device=device, requires_grad=True) * target).sum()
        run_into(call, None if call.written else (target,))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_tuning_and_zero_rows_leave_an_in_place_residual_right():
    x, residual = torch.ones(5, 8), torch.ones(5, 8)
    with hal.tuning():
        ops.add_rms_norm(x, residual, out=(None, residual))
    assert residual.unique().item() == 2
    empty = torch.ones(0, 8)
    assert ops.rms_norm(x[:0], out=empty) is empty


@pytest.mark.parametrize("op", WITH_RESULTS)
def test_compiled_code_fills_the_buffers(op):
    call = smallest(op)
    expected = results(call)
    out = buffers_like(expected[:1]) + (None,) * (len(expected) - 1)
    torch.compiler.reset()
    compiled = torch.compile(lambda out, values: ops.call(op, **values, out=out), backend="aot_eager", fullgraph=True)
    returned = call.op.as_tuple(compiled(out, call.values))
    assert returned[0] is out[0] and same_bits(returned, expected)


def test_one_compiled_or_exported_graph_works_in_place_at_every_size():
    class Layers(torch.nn.Module):
        def forward(self, x, residual):
            for _ in range(2):
                x, _ = ops.add_rms_norm(x, residual, eps=0.0, out=(None, residual))
            return x

    graphs, rows = [], {0: torch.export.Dim("rows")}
    torch.compiler.reset()
    compiled = torch.compile(
        Layers(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    exported = torch.export.export(Layers(), (torch.ones(3, 8), torch.ones(3, 8)), dynamic_shapes=(rows, rows)).module()
    functional = torch.compile(Layers(), backend="aot_eager", fullgraph=True)
    for function, count in [(compiled, 3), (compiled, 5), (exported, 7), (functional, 2)]:
        residual = torch.ones(count, 8)
        assert function(torch.full((count, 8), 3.0), residual).unique().item() == 1
        assert residual.unique().item() == 5
    assert len(graphs) == 1
