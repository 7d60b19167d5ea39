"""Users' own ops, in every shape that an op can have."""

from typing import Annotated, Literal, NamedTuple

import pytest
import torch
from torch import Tensor

import hal
import ops
from hal import cli
from hal.op.dry_run import dry_run
from hal.op.registry import registry
from tests.support.helpers import install_plugins, reasons, script, write_files


def two_matrices(make, M=4, H=8):
    return make.normal(M, H), make.normal(M, H)


def one_matrix(make, M=4, H=8):
    return make.normal(M, H)


def with_kernels(op, **kernels):
    """Each is a function, or one with its keywords. The first has the highest priority."""
    backend = hal.Backend("test", {"cpu"})
    for rank, (name, kernel) in enumerate(kernels.items()):
        function, traits = kernel if isinstance(kernel, tuple) else (kernel, {})
        backend.kernel(op, name, priority=100 - rank, **traits)(function)
    hal.register(backend)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def test_inputs_alone_are_enough_for_a_call_out_a_kernel_tuning_and_compile():
    @hal.define_op(inputs=lambda make, M=4, H=64: (make.normal(M, H), make.normal(M, H)))
    def scale_add(x: Tensor, y: Tensor, *, alpha: float = 1.0) -> Tensor:
        return x + alpha * y

    with_kernels(
        "scale_add",
        wrong=lambda lib, x, y, alpha: x - alpha * y,
        right=(lambda lib, x, y, alpha, out: torch.add(x, y, alpha=alpha, out=out), {"writes_out": True}),
    )
    x, y, out = torch.ones(3, 5), torch.full((3, 5), 2.0), torch.zeros(3, 5)
    assert "scale_add" in ops.names() and ops.scale_add is scale_add
    assert ops.call("scale_add", x, y, alpha=3, out=out) is out and out.unique().item() == 7
    why = hal.explain("scale_add", x, y)
    assert (why.chosen, why.sizes) == ("test.right", "M=3 H=5 alpha=1.0")
    assert "wrong answer" in reasons(why)["test.wrong"]
    assert compiled(lambda x, y: ops.call("scale_add", x, y, alpha=0.5) * 2)(x, y).unique().item() == 4
    with hal.tuning():
        scale_add(x, y)
    assert hal.explain("scale_add", torch.ones(4, 7), torch.ones(4, 7)).basis == "plan"
    assert cli.main(["verify", "--op", "scale_add", "--kernel", "test.right", "--require", "test.right"]) == 0


def test_such_an_op_takes_whatever_its_reference_takes_and_can_be_tuned_there():
    @hal.define_op(inputs=two_matrices)
    def any_sum(x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
        return x + y + (0 if bias is None else bias)

    with_kernels("any_sum", same=lambda lib, x, y, bias: x + y + (0 if bias is None else bias))
    x = torch.zeros(2, 3, 4, dtype=torch.bfloat16)  # Zeros, so that the tuner makes inputs of its own.
    for arguments in [(x, x[0, 0]), (x, x[0, 0, 0], x[0]), (x[0].double(), x[1].double())]:
        for determinism in ("none", "batch"):
            with hal.tuning(), hal.policy(determinism=determinism):
                assert torch.equal(any_sum(*arguments), sum(arguments))
        call = registry["any_sum"].call(*arguments)
        assert registry["any_sum"].build(call.case, x.device).case == call.case
        assert hal.explain("any_sum", *arguments).basis == "plan"
    with pytest.raises(hal.ArgumentError, match="y: expected a tensor, got float"):
        any_sum(x, 1.0)


def test_an_op_that_writes_a_cache_returns_its_tensor_on_every_call():
    def inputs(make, M=2, H=4):
        return make.normal(M, H), make.normal(9, H), make.permutation(9)[:M].long()

    @hal.define_op(inputs=inputs)
    def store_and_sum(rows: Tensor, cache: hal.Cache, slots: Tensor) -> Tensor:
        cache[slots] = rows
        return cache.sum(0)

    for function in (store_and_sum, store_and_sum, compiled(lambda *tensors: store_and_sum(*tensors))):
        cache = torch.zeros(3, 2)
        assert function(torch.ones(2, 2), cache, torch.tensor([0, 2])).tolist() == [2, 2]
        assert cache[:, 0].tolist() == [1, 0, 1]
    assert "Tensor(a1!) cache" in str(torch.ops.hal.store_and_sum.default._schema)


def test_the_probe_judges_both_the_result_and_what_is_written():
    @hal.define_op(inputs=two_matrices)
    def add_and_total(x: Tensor, total: hal.Mutated) -> Tensor:
        return total.add_(x).sum(1)

    with_kernels(
        "add_and_total",
        forgets=lambda lib, x, total: (total + x).sum(1),
        miscounts=lambda lib, x, total: total.add_(x).mean(1),
        right=lambda lib, x, total: total.add_(x).sum(1),
    )
    x, total = torch.ones(2, 3), torch.ones(2, 3)
    assert hal.explain("add_and_total", x, total).chosen == "test.right"
    with hal.tuning():
        assert add_and_total(x, total).tolist() == [6, 6]
    with hal.policy(determinism="batch"):
        assert add_and_total(x, total).tolist() == [9, 9]
    assert total.unique().item() == 3


def test_a_sliced_output_buffer_is_written():
    @hal.define_op(inputs=two_matrices)
    def double_into(x: Tensor, out: hal.Output) -> None:
        out.copy_(2 * x)

    with_kernels("double_into", dense=lambda lib, x, out: out.view(-1).copy_(2 * x.view(-1)))
    memory = torch.zeros(2, 4)
    for _ in range(2):
        assert double_into(torch.ones(2, 2), memory[:, 1:3]) is None
        assert double_into(torch.ones(2, 2), torch.zeros(2, 2)) is None
    assert memory.tolist() == [[0, 2, 2, 0]] * 2
    assert "out is never copied" in reasons(hal.explain("double_into", memory[:, :2], memory[:, 2:]))["test.dense"]


@pytest.mark.parametrize("good_calls", [0, 2])
def test_an_update_that_failed_midway_is_not_applied_again(good_calls):
    def accumulate(x: Tensor, total: hal.Mutated) -> None:
        total += x

    def half_done(lib, x, total):
        total[:1] += x[:1]
        if is_failing:
            raise RuntimeError("midway")
        total[1:] += x[1:]

    is_failing, name = [], f"accumulate{good_calls}"
    function = hal.define_op(inputs=two_matrices, name=name)(accumulate)
    with_kernels(name, first=half_done)
    hal.prepare([name], "cpu")
    x, total = torch.ones(2, 1), torch.zeros(2, 1)
    for _ in range(good_calls):
        function(x, torch.zeros(2, 1))
    is_failing.append(True)
    with pytest.raises(RuntimeError, match="midway"):
        function(x, total)
    assert total.tolist() == [[1], [0]]
    function(x, total)  # The kernel is set aside all the same.
    assert total.tolist() == [[2], [1]]


def test_no_name_of_an_argument_meets_one_of_the_generated_code():
    def inputs(make, M=4):
        return tuple(make.normal(M) for _ in range(4))

    @hal.define_op(inputs=inputs)
    def odd_names(
        key: Tensor,
        choice: Tensor,
        function: Tensor,
        self: Tensor,
        *,
        scope: int = 1,
        type: Literal["Add", "Sub"] = "Add",
        torch: str = "it's",
        args: float = float("inf"),
    ) -> Tensor:
        return (key + choice + function + self).clamp(max=args) * (scope if type == "Add" else -scope)

    planned = []

    def launcher(lib, *tensors, **options):
        planned.append(options["type"])
        return lambda *tensors: registry["odd_names"].reference(*tensors, **options)

    with_kernels("odd_names", planned=(launcher, {"planned": True}))
    hal.prepare(["odd_names"], "cpu")
    planned.clear()
    tensors = [torch.ones(2)] * 4
    for _ in range(3):
        assert odd_names(*tensors, scope=2).tolist() == [8, 8]
        assert odd_names(*tensors, type="Sub").tolist() == [-4, -4]
    assert planned == ["Add", "Sub"]
    assert compiled(lambda *tensors: odd_names(*tensors, type="Sub"))(*tensors).tolist() == [-4, -4]
    with pytest.raises(hal.ArgumentError, match="type: expected 'Add' or 'Sub', got 'add'"):
        odd_names(*tensors, type="add")
    assert cli.main(["explain", "odd_names", "type=Sub"]) == 0


def test_a_second_op_of_one_name_leaves_the_first_as_it_was():
    def swiglu(x: Tensor) -> Tensor:
        return x * 0

    first = registry["swiglu"]
    with pytest.raises(hal.ArgumentError, match=r"cannot define swiglu: ops\.activation has already"):
        hal.define_op(inputs=one_matrix)(swiglu)
    assert registry["swiglu"] is first
    assert ops.call("swiglu", torch.tensor([50.0, 2.0])).item() == 100


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


def test_several_results_are_tensors_of_their_own_even_if_the_reference_returns_views():
    @hal.define_op(inputs=one_matrix)
    def named_halves(x: Tensor) -> Pair:
        return Pair(*x.chunk(2, 1))

    @hal.define_op(inputs=one_matrix)
    def twice(x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x

    x = torch.arange(4.0).view(1, 4)
    for function in (named_halves, twice, compiled(lambda x: twice(x)), compiled(lambda x: named_halves(x))):
        for result in function(x):
            result.zero_()
    assert named_halves(x).high.tolist() == [[2, 3]] and type(twice(x)) is tuple


def test_rows_go_alone_under_batch_only_where_they_are_independent():
    @hal.define_op(inputs=lambda make, M=4, H=8: (make.normal(M, H), make.normal(H, H)))
    def project(x: Tensor, weight: hal.Weight) -> Tensor:
        return x @ weight

    @hal.define_op(inputs=one_matrix)
    def running(x: Tensor) -> Tensor:
        return x.cumsum(0)

    assert (registry["project"].per_row, registry["running"].per_row) == (("x",), ())
    x, weight = torch.randn(70, 300), torch.randn(300, 300)
    with hal.policy(determinism="batch"):
        assert torch.equal(project(x, weight)[5:6], project(x[5:6], weight))
        assert running(torch.ones(3, 1)).tolist() == [[1], [2], [3]]


def test_a_reference_that_reads_values_or_fixes_a_dtype_still_serves():
    @hal.define_op(inputs=one_matrix)
    def peeking(x: Tensor) -> Tensor:
        return (x @ torch.eye(x.shape[1])) * int(x.isfinite().all())

    with_kernels("peeking", copy=lambda lib, x: x.clone())
    out = torch.zeros(2, 2)
    assert peeking(torch.ones(2, 2), out=out).sum() == 4
    assert hal.explain("peeking", out).chosen == "test.copy"


def unannotated(x): ...
def no_return(x: Tensor): ...
def list_option(x: Tensor, dims: list[int] | None = None) -> Tensor: ...
def two_roles(x: Annotated[hal.Weight, hal.Cache.__metadata__[0]]) -> Tensor: ...
def role_on_option(x: Tensor, k: Annotated[int, hal.Weight.__metadata__[0]] = 1) -> Tensor: ...
def starred(*x: Tensor) -> Tensor: ...
def reserved(hal_key: Tensor) -> Tensor: ...
def own_out(x: Tensor, out: Tensor | None = None) -> Tensor: ...
def no_effect(x: Tensor) -> None: ...
def returns_nothing(x: Tensor) -> Tensor: ...


def secretly_in_place(x: Tensor) -> Tensor:
    return x.mul_(2)


def counting_cache(x: hal.Cache) -> None:
    x += 1


def fine(x: Tensor) -> Tensor:
    return x * 2


@pytest.mark.parametrize(
    ("reference", "keywords", "message"),
    [
        (unannotated, {}, "x: expected an annotation of Tensor"),
        (no_return, {}, "expected a return annotation"),
        (list_option, {}, "dims: expected an annotation"),
        (two_roles, {}, "x: a tensor has one role"),
        (role_on_option, {}, "k: expected an annotation"),
        (starred, {}, "one that a keyword can name"),
        (reserved, {}, "are reserved"),
        (own_out, {}, "hal adds that keyword"),
        (no_effect, {}, "returns nothing and writes nothing"),
        (returns_nothing, {}, "but returned NoneType"),
        (secretly_in_place, {}, "its reference changes x"),
        (counting_cache, {}, "must be annotated as hal.Mutated"),
        (lambda x: x, {}, "give name="),
        (fine, {"inputs": lambda make, M: make.normal(M)}, "M needs a default"),
        (fine, {"inputs": two_matrices}, "too many positional arguments"),
        (fine, {"inputs": lambda make: make.gaussian(3)}, "raised AttributeError"),
        (fine, {"outputs": lambda x: x.new_empty(1)}, "which the reference does not return"),
        (fine, {"per_row": ("y",)}, "per_row names 'y'; valid: x"),
        (fine, {"may_overwrite": {"result": "y"}}, "may_overwrite names 'y'"),
        (fine, {"samples": [{"N": 1}]}, "a case names 'N'; valid: M, H"),
    ],
)
def test_a_bad_op_is_refused_as_it_is_defined_and_leaves_nothing(reference, keywords, message):
    before = ops.names()
    with pytest.raises(hal.ArgumentError, match=message):
        hal.define_op(**{"inputs": one_matrix, **keywords})(reference)
    assert ops.names() == before and not hasattr(torch.ops.hal, reference.__name__)


@pytest.mark.parametrize("op", ops.names())
def test_the_built_in_ops_pass_the_dry_run_that_their_import_leaves_out(op):
    dry_run(registry[op])
    assert registry[op].has_fp64_reference


@pytest.mark.parametrize(
    ("op", "function", "traits", "message"),
    [
        ("hc_combine", lambda lib, residual: None, {}, r"its function must take \(lib, residual, pre\)"),
        ("rms_norm", lambda lib, x, weight: None, {}, r"must take \(lib, x, weight, \*, eps\)"),
        ("hc_combine", lambda lib, r, p: None, {"writes_out": True}, r"\*, out\)"),
        ("hc_combine", lambda lib, r, p: None, {"strided": {"nope"}}, "strided names 'nope'; valid for hc_combine"),
        ("hc_combine", lambda lib, r, p: None, {"extras": {"norm_weight"}}, "extras names 'norm_weight'"),
        ("hc_combine", lambda lib, r, p: None, {"may_refuse": [{"k": 1}]}, "may_refuse names 'k'"),
        ("hc_combine", lambda lib, r, p: None, {"accepts": lambda r, p: None}, r"accepts must take \(platform, "),
        ("hc_combine", lambda lib, r, p: None, {"priority": lambda: 1}, "priority must take"),
        ("hc_combine", lambda lib, r, p, out: None, {"writes_out": True, "in_place": True}, "in_place needs"),
        ("sparse_cache_write", lambda *_, **__: None, {"writes_out": True}, "has no results"),
    ],
)
def test_a_bad_kernel_is_refused_as_it_is_declared(op, function, traits, message):
    backend = hal.Backend("test", {"cpu"})
    with pytest.raises(hal.ArgumentError, match=message):
        backend.kernel(op, "bad", **traits)(function)
    assert backend.kernels == []


def test_a_kernel_declared_before_its_op_is_checked_when_it_is_probed():
    with_kernels("later", early=(lambda lib, x: x * 2, {"strided": {"nope"}}))
    hal.define_op(inputs=one_matrix, name="later")(fine)
    assert "strided names 'nope'" in reasons(hal.explain("later", torch.ones(1, 1)))["test.early"]


PLUGIN = """
    import hal
    from torch import Tensor

    backend = hal.Backend("plug", {"cpu"})
    backend.kernel("halve", "fast", needs={"m": "math"}, determinism="batch")(lambda lib, x: x * 0.5)
"""
HALVE = """
    @hal.define_op(inputs=lambda make, M=4, H=8: make.normal(M, H))
    def halve(x: Tensor) -> Tensor:
        return x / 2
"""


def test_a_plugins_op_is_found_without_an_import_by_every_command(tmp_path):
    install_plugins(write_files(tmp_path, plug=PLUGIN + HALVE), plug="plug:backend")
    source = """
        import contextlib, io, json, ops
        from hal import cli
        found = {"listed": "halve" in ops.names()}
        for words in ("report --op", "verify --op", "explain", "tune --max-rows 2", "bench"):
            with contextlib.redirect_stdout(io.StringIO()) as text:
                status = cli.main([*words.split(), "halve", "--json"])
            found[words.split()[0]] = status == 0 and "plug.fast" in text.getvalue()
        print(json.dumps(found))
    """
    assert script(source, path=[tmp_path], forked=True) == dict.fromkeys(
        ("listed", "report", "verify", "explain", "tune", "bench"), True
    )


def test_an_op_of_the_main_script_gets_a_plugins_kernel(tmp_path):
    install_plugins(write_files(tmp_path, plug=PLUGIN), plug="plug:backend")
    head = "    import json, torch, hal\n    from torch import Tensor\n"
    tail = "    print(json.dumps([halve(torch.ones(1, 1)).item(), hal.explain('halve', torch.ones(1, 1)).chosen]))"
    assert script(head + HALVE + tail, path=[tmp_path]) == [0.5, "plug.fast"]
