import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import hal
import ops
from hal.backend.comparison import same_bits
from hal.base import memo
from hal.op.registry import registry
from hal.selection import lifecycle, ranking
from tests.support.helpers import combine, combine_backend, combine_inputs, explain, reasons, run, sample


@pytest.fixture(autouse=True, params=[True, False], ids=["guards", "keys only"])
def either_look_up(request, monkeypatch):
    monkeypatch.setattr(hal.compat, "HAS_TENSOR_GUARDS", request.param and hal.compat.HAS_TENSOR_GUARDS)


def failing(error, when=lambda residual: len(residual) == 5):
    def before(residual):
        if when(residual):
            raise error

    return {"before": before, "determinism": "batch"}


def test_a_warm_call_neither_checks_nor_selects(monkeypatch):
    inputs = combine_inputs()
    with hal.policy(determinism="run"):
        ops.call("hc_combine", *inputs)
    monkeypatch.setattr(ranking, "rank", None)
    with hal.policy(determinism="run"):
        torch.testing.assert_close(ops.call("hc_combine", *combine_inputs()), combine(*inputs))


def test_kernels_get_dense_aligned_tensors_after_any_warm_call():
    layouts = []
    combine_backend(only={"before": lambda r: layouts.append((r.stride(), r.data_ptr() % 16))})
    residual, pre = combine_inputs(1, 8)
    shifted = torch.empty(33)[1:].view(1, 4, 8).copy_(residual)
    transposed = residual.mT.contiguous().mT
    layouts.clear()
    for variant in (residual, shifted, transposed, residual.as_strided((1, 4, 8), (999, 8, 1))) * 2:
        torch.testing.assert_close(ops.hc_combine(variant, pre), combine(residual, pre))
    assert layouts == [((32, 8, 1), 0)] * 8


def test_a_large_operand_is_never_copied():
    backend, pointers = hal.Backend("test", {"cpu"}), []

    def product(lib, a, b, lossy):
        pointers.append(b.data_ptr())
        return a.float() @ b.float().T

    backend.kernel("gemm_bf16_fp32", "dense")(product)
    backend.kernel("gemm_bf16_fp32", "strided", strided={"b"}, priority=1)(product)
    hal.register(backend)
    call = sample("gemm_bf16_fp32", N=8, K=16)
    call = call.with_tensors({"b": call.values["b"].T.contiguous().T})
    assert "b is never copied" in reasons(explain(call))["test.dense"]
    run(call)
    assert pointers[-1] == call.values["b"].data_ptr()


@pytest.mark.parametrize(
    ("op", "case", "names"),
    [
        ("rms_norm", {"M": 2, "H": 8}, ["weight"]),
        ("swiglu", {"M": 2, "D": 8, "separate": True}, ["up"]),
        ("mhc_pre", {"H": 8, "norm_dtype": "bfloat16"}, ["norm_weight"]),
        ("sparse_mla_decode", {"heads": 2, "W": 3, "C": 3}, ["sinks"]),
        ("sparse_mla_decode", {"heads": 2, "W": 3, "C": 3}, ["compressed_cache", "compressed_slots"]),
    ],
)
def test_optional_tensors_come_and_go_between_warm_calls(op, case, names):
    backend, reference = hal.Backend("test", {"cpu"}), registry[op].reference

    @backend.kernel(op, "planned", planned=True, extras=registry[op].contract.extras)
    def plan(lib, *args, **kwargs):
        """Like a real plan, it is right only for tensors like those that it was made for."""
        first = registry[op].call(*args, **kwargs)

        def planned(*tensors):
            call = first.with_tensors(dict(zip(first.op.tensors, tensors, strict=True)))
            assert call.layout == first.layout and call.tensors.keys() == first.tensors.keys()
            return reference(**call.values)

        return planned

    hal.register(backend)
    hal.configure(force={op: "test.planned"})
    given, last = sample(op, **case), names[-1]
    tensor = given.values[last]
    shifted = tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    gapped = torch.stack([tensor, tensor], dim=-1)[..., 0]
    others = [given.with_tensors(change) for change in (dict.fromkeys(names), {last: shifted}, {last: gapped})]
    for other in others * 2:
        for call in (given, other):
            assert same_bits(call.op.as_tuple(run(call)), call.op.as_tuple(reference(**call.values)))


@pytest.mark.parametrize("determinism", ["none", "batch"])
@pytest.mark.parametrize("planned", [False, True])
def test_a_kernel_from_before_norm_weight_serves_only_the_calls_without_one(planned, determinism):
    backend, served = hal.Backend("old", {"cpu"}), []

    def fits(platform, residual, weight, scale, base, *, rms_eps, hc_eps, sinkhorn_iters):
        return None

    def function(lib, residual, weight, scale, base, *, rms_eps, hc_eps, sinkhorn_iters):
        def compute(residual, weight, scale, base):
            served.append(True)
            return registry["mhc_pre"].reference(residual, weight, scale, base)

        return compute if planned else compute(residual, weight, scale, base)

    backend.kernel("mhc_pre", "pre", accepts=fits, planned=planned, determinism="batch")(function)
    hal.register(backend)
    hal.prepare(["mhc_pre"], "cpu")
    hal.configure(determinism=determinism)
    normed = sample("mhc_pre", H=8, norm_dtype="float32")
    for _ in range(2):
        served.clear()
        plain = run(normed.with_tensors({"norm_weight": None})).layer_input
        assert torch.equal(run(normed).layer_input, ops.rms_norm(plain, normed.values["norm_weight"]))
        assert served == [True]
    assert reasons(explain(normed))["old.pre"] == "needs norm_weight=None"


def test_a_cache_is_written_in_place_or_not_by_that_kernel():
    backend, op = hal.Backend("test", {"cpu"}), registry["sparse_cache_write"]
    backend.kernel(op.name, "dense")(lambda lib, *tensors: op.reference(*tensors))
    hal.register(backend)
    kv, slots, memory = torch.ones(1, 4), torch.tensor([3]), torch.zeros(2, 2, 8)
    assert ops.sparse_cache_write(kv, memory[..., :4], slots) is None
    assert memory.flatten().tolist() == [0] * 24 + [1] * 4 + [0] * 4
    assert "cache is never copied" in reasons(hal.explain(op.name, kv, memory[..., :4], slots))["test.dense"]


def test_an_equal_option_of_another_type_is_still_checked():
    call = sample("mhc_pre", H=8)
    ops.mhc_pre(*call.tensors.values(), sinkhorn_iters=1)
    for value in (1.0, True, [1]):
        with pytest.raises(hal.ArgumentError, match="sinkhorn_iters"):
            ops.mhc_pre(*call.tensors.values(), sinkhorn_iters=value)


@pytest.mark.parametrize("good_calls", [0, 2])
def test_a_kernel_that_raises_is_set_aside_for_those_arguments(caplog, good_calls):
    is_failing = []
    calls = combine_backend(
        first=failing(RuntimeError("bad size"), lambda r: is_failing and len(r) == 5), second={"priority": 1}
    )
    inputs = combine_inputs(5)
    for _ in range(good_calls):
        ops.hc_combine(*inputs)
    is_failing.append(True)
    for _ in range(2):
        torch.testing.assert_close(ops.hc_combine(*inputs), combine(*inputs))
    ops.hc_combine(*combine_inputs(6))
    assert calls[good_calls:] == ["first", "second", "second", "first"]
    assert caplog.text.count("bad size") == 1
    assert "bad size" in reasons(hal.explain("hc_combine", *inputs))["test.first"]


def test_a_kernel_that_raised_once_comes_back_and_one_that_always_does_is_asked_ever_less():
    errors = [RuntimeError("passing")] * 3

    def before(residual):
        if len(residual) == 5 and errors:
            raise errors.pop()

    calls = combine_backend(first={"before": before}, second={"priority": 1})
    for _ in range(130):
        ops.hc_combine(*combine_inputs(5))
    runs = [(name, len(list(same))) for name, same in itertools.groupby(calls)]
    assert [count for name, count in runs if name == "second"] == [17, 33, 65] and runs[-1] == ("first", 15)


@pytest.mark.parametrize("is_mended", [True, False])
@pytest.mark.parametrize("step", [lambda: hal.prepare(["hc_combine"], "cpu"), hal.freeze], ids=["prepare", "freeze"])
def test_prepare_and_freeze_give_it_another_call_which_can_still_fall_back(step, is_mended):
    is_failing = [True]
    calls = combine_backend(
        first=failing(RuntimeError("bad"), lambda r: is_failing and len(r) == 5), second={"priority": 1}
    )
    ops.hc_combine(*combine_inputs(5))
    step()
    is_failing[:], calls[:] = [True] * (not is_mended), []
    for _ in range(2):
        ops.hc_combine(*combine_inputs(5))
    assert calls == (["first"] * 2 if is_mended else ["first", "second", "second"])


def test_when_every_kernel_fails_as_in_a_spoilt_capture_none_is_set_aside(monkeypatch):
    is_spoilt = []
    error = RuntimeError("operation failed due to a previous error during capture")
    calls = combine_backend(first=failing(error, lambda residual: is_spoilt))
    inputs = combine_inputs(5)
    ops.hc_combine(*inputs)
    is_spoilt.append(True)
    with monkeypatch.context() as spoilt, pytest.raises(RuntimeError, match="during capture"):
        spoilt.setattr(registry["hc_combine"], "reference", mock.Mock(side_effect=error))
        ops.hc_combine(*inputs)
    is_spoilt.clear(), calls.clear()
    ops.hc_combine(*inputs)
    assert calls == ["first"]


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), {}),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), {}),
        (ValueError("any"), {"force": {"hc_combine": "test.first"}}),
        (ValueError("any"), {"determinism": "run"}),
        (ValueError("any"), {"determinism": "batch"}),
        (ValueError("any"), None),
    ],
)
def test_some_errors_are_not_hidden_by_a_fallback(error, fields):
    combine_backend(first=failing(error))
    if fields is None:
        hal.freeze()
    with hal.policy(**fields or {}), pytest.raises(type(error)) as caught:
        ops.hc_combine(*combine_inputs(5))
    assert caught.value is error


def test_a_planned_kernel_is_planned_once_a_layout_and_tried_twice():
    backend, planned = hal.Backend("test", {"cpu"}), []

    @backend.kernel("hc_combine", "right_once", planned=True, priority=200)
    def right_once(lib, residual, pre):
        factors = iter([1, 2])
        return lambda *tensors: combine(*tensors) * next(factors)

    @backend.kernel("hc_combine", "right", planned=True)
    def right(lib, residual, pre):
        planned.append(len(residual))
        return combine

    hal.register(backend)
    hal.prepare(["hc_combine"], "cpu")
    planned.clear()
    for tokens in (5, 5, 6, 5):
        ops.hc_combine(*combine_inputs(tokens))
    assert planned == [5, 6]
    assert "wrong answer" in reasons(hal.explain("hc_combine", *combine_inputs()))["test.right_once"]


def test_zero_rows_reach_no_kernel():
    calls = combine_backend(only={})
    assert ops.hc_combine(*combine_inputs(0)).shape == (0, 16)
    assert calls == []


def test_autograd_takes_the_reference_even_after_a_warm_call(caplog):
    caplog.set_level("INFO", "hal")
    calls = combine_backend(only={})
    residual, pre = combine_inputs()
    pre.requires_grad_()
    ops.hc_combine(residual, pre.detach())
    with torch.no_grad():
        ops.hc_combine(residual, pre)
    ops.hc_combine(residual, pre).sum().backward()
    torch.testing.assert_close(pre.grad, residual.sum(2))
    assert calls == ["only"] * 2
    assert "runs reference" in caplog.text and "by autograd" in caplog.text


def test_autocast_does_not_reach_the_reference():
    ones = torch.ones(2, 257, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert ops.gemm_bf16_fp32(ones, ones).unique().item() == 257.0


def test_after_freeze_new_shapes_resolve_and_unprepared_ops_say_so():
    calls = combine_backend(only={})
    hal.freeze()
    ops.hc_combine(*combine_inputs(77))
    assert calls == ["only"]
    with pytest.raises(hal.NoKernel, match=r"call hal.prepare\(\['mhc_pre'\]\)"):
        run(sample("mhc_pre", H=8))
    with pytest.raises(hal.HalError, match="cannot prepare mhc_pre"):
        hal.prepare(["mhc_pre"], "cpu")


def test_after_freeze_the_reference_does_not_stand_in_for_an_unprobed_kernel():
    hal.configure(disable={"test"})
    combine_backend(only={})
    hal.freeze()
    with hal.policy(disable=set()), pytest.raises(hal.NoKernel, match="prepare"):
        ops.hc_combine(*combine_inputs())


def test_nothing_is_probed_during_capture(monkeypatch):
    combine_backend(only={})
    monkeypatch.setattr(lifecycle, "is_capturing", lambda device: True)
    assert hal.explain("hc_combine", *combine_inputs(9)).chosen == "test.only"
    with pytest.raises(hal.NoKernel, match="during graph capture"):
        run(sample("mhc_pre", H=8))


def test_the_cache_is_bounded_and_keeps_no_tensor_alive():
    residual, pre = torch.ones(5000, 4, 1), torch.ones(5000, 4)
    for tokens in range(1, 4200):
        ops.hc_combine(residual[:tokens], pre[:tokens])
    assert 0 < max(map(len, memo._choice_tables)) <= 4096
    ops.hc_combine(residual, pre)
    alive = weakref.ref(residual)
    del residual
    gc.collect()
    assert alive() is None


def test_a_new_row_count_in_a_known_bucket_is_ranked_only_where_a_kernel_answers_otherwise(monkeypatch):
    calls = combine_backend(
        few={"priority": lambda _, residual, pre: 120 if len(residual) <= 40 else 80},
        even={"accepts": lambda _, residual, pre: "odd" if len(residual) % 2 else None, "priority": 110},
        rest={},
    )
    counts = range(33, 65)
    expected = [hal.explain("hc_combine", *combine_inputs(count)).chosen.removeprefix("test.") for count in counts]
    calls.clear()
    monkeypatch.setattr(ranking, "rank", mock.Mock(wraps=ranking.rank))
    for count in counts:
        ops.hc_combine(*combine_inputs(count))
    assert calls == expected and set(calls) == {"few", "even", "rest"}
    assert ranking.rank.call_count == 3
    with hal.policy(disable={"test.few"}):
        ops.hc_combine(*combine_inputs(35))
    assert calls[-1] == "rest"


def test_a_new_row_count_skips_the_check_only_where_nothing_else_has_changed(monkeypatch):
    combine_backend(only={})
    op = registry["hc_combine"]
    residual, pre = combine_inputs(64, 16)
    ops.hc_combine(residual[:40, :, :8], pre[:40])
    monkeypatch.setattr(op, "checked", mock.Mock(wraps=op.checked))
    for rows in (33, 41, 64):
        inputs = residual[:rows, :, :8], pre[:rows]
        torch.testing.assert_close(ops.hc_combine(*inputs), combine(*inputs))
    assert op.checked.call_count == 0
    for wrong in (pre[:43], pre[:42, :3], pre[:42].int()):
        with pytest.raises(hal.ArgumentError, match="pre: expected"):
            ops.hc_combine(residual[:42, :, :8], wrong)


def test_a_check_that_limits_the_rows_sees_every_count(request):
    def check(args, x):
        args.tensor("x", x, "M", None)
        if len(x) > 50:
            args.fail("x", "at most 50 rows", len(x))

    name = f"limited_{request.node.callspec.id[0]}"

    @hal.define_op(name=name, inputs=lambda make, M=4: (make.normal(M),), check=check)
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    assert doubled(torch.ones(40)).sum() == 80
    with pytest.raises(hal.ArgumentError, match="at most 50 rows"):
        doubled(torch.ones(51))


def test_a_shape_in_use_outlasts_any_number_of_others():
    backend, planned = hal.Backend("test", {"cpu"}), []
    backend.kernel("hc_combine", "planned", planned=True)(lambda lib, r, pre: planned.append(len(r)) or combine)
    hal.register(backend)
    residual, pre = torch.ones(5000, 4, 1), torch.ones(5000, 4)
    for tokens in (*range(4, 4400), 4):
        ops.hc_combine(residual[:tokens], pre[:tokens])
        if tokens % 100 == 4:
            assert ops.hc_combine(residual[:1], pre[:1]).item() == 4
    assert (planned.count(1), planned.count(4)) == (1, 2)


def test_threads_share_one_trial_and_keep_their_own_policies():
    backend, trials = hal.Backend("test", {"cpu"}), []

    @backend.kernel("hc_combine", "marked")
    def marked(lib, residual, pre):
        trials.extend([1] * (len(residual) == 130))  # One trial has that many rows.
        return combine(residual, pre) + (residual.shape[2] == 16)

    hal.register(backend)

    def work(number):
        inputs = combine_inputs(1 + number % 7)
        with hal.policy(determinism="run" if number % 2 else "none"):
            return round((ops.hc_combine(*inputs) - combine(*inputs)).mean().item())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(200))) == [1, 0] * 100
    assert trials == [1]
