"""What an op is, and one call of it."""

import difflib
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args, get_type_hints

import torch

from hal.arguments import Arguments, Case
from hal.errors import ArgumentError, UnknownOp
from hal.inputs import Inputs

Built = tuple[tuple[Any, ...], dict[str, Any]]
Results = tuple[torch.Tensor, ...]
META = torch.device("meta")


@dataclass(frozen=True, kw_only=True)
class Contract:
    """All that hangs off an op's reference function. Callables take the op's arguments, except as noted."""

    check: Callable[..., None]
    """Gets an `Arguments` first."""
    allocate: Callable[..., Any] = lambda *args, **kwargs: None
    """Uninitialised results: for tracing, and for zero rows."""
    build: Callable[..., Built]
    """Gets an `Inputs` and a case's fields, all with defaults; returns (args, kwargs)."""
    tolerance: Callable[["Call"], float]
    samples: Sequence[Case]
    """What the probe may try, smallest first."""
    edge_cases: Sequence[Case]
    batch_dims: tuple[str, ...]
    """The first one counts rows."""
    per_row: tuple[str, ...] | Callable[..., tuple[str, ...]]
    """The arguments whose first dimension counts rows; empty where rows depend on each other."""
    select: Callable[["Call", torch.Tensor], dict[str, Any]] | None = None
    """Where other arguments say which row is which: gets some rows, ascending, and returns those arguments."""
    large: tuple[str, ...] = ()
    """Operands that are never copied."""
    encodings: tuple[str, ...] = ()
    """Operands whose dtype also says how to read or write packed bytes, so the yardstick gets them as they are."""
    writes: str | None = None
    """The operand that the op changes in place. It then returns None."""
    extras: tuple[str, ...] = ()
    """Optional tensors, last in the signature, that only the kernels which declare them know of."""
    error: Callable[["Call", Results, Results], float] | None = None
    """For results that relative L2 cannot judge. Gets the call, its results and the expected ones."""
    canonical: bool = False
    """Whether a deterministic kernel must return exactly the reference's results."""
    batch_invariant: Callable[..., Any] | None = None
    """The reference under "batch"; by default it is run a row at a time."""
    stage: Callable[..., torch.Tensor] | None = None
    """Runs on every call and replaces the first argument: for values that come from the host."""
    models: Mapping[str, Sequence[Case]] = field(default_factory=dict)
    """Shapes for `hal tune`, each with the most rows that it goes up to."""
    benchmarks: Sequence[Case] = ()
    eager: Callable[..., Any] | None = None
    """What an engine would write in torch, where the reference is slower for the sake of exactness."""
    reference_competes: bool = True
    """False where on a GPU it does many times a kernel's work. Tuning then times it only for lack of a kernel."""
    traffic: Callable[["Call"], int] | None = None
    """The fewest bytes to move, where that is not every input and result once."""


class Op:
    def __init__(self, reference: Callable[..., Any], contract: Contract) -> None:
        self.name = reference.__name__
        self.reference = reference
        self.contract = contract
        self.signature = inspect.signature(reference)
        self.types = get_type_hints(reference)
        returned = self.types.pop("return")
        self.result_type: Any = None if returned in (torch.Tensor, type(None)) else returned
        parameters = self.signature.parameters
        self.keywords = tuple(name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY)
        self.positional = tuple(name for name in parameters if name not in self.keywords)
        self.tensors = tuple(n for n in parameters if torch.Tensor in (self.types[n], *get_args(self.types[n])))
        self.optional = tuple(name for name in self.tensors if type(None) in get_args(self.types[name]))
        self.options = tuple(name for name in parameters if name not in self.tensors)

    def call(self, *args: Any, **kwargs: Any) -> "Call":
        """Bind and check arguments."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return self.checked(dict(bound.arguments))

    def checked(self, values: dict[str, Any]) -> "Call":
        arguments = Arguments(self.name)
        self.contract.check(arguments, **values)
        assert arguments.device is not None
        return Call(self, values, arguments.case, arguments.device)

    def checked_in_order(self, values: Sequence[Any]) -> "Call":
        """Every argument by position, keywords too."""
        return self.checked(dict(zip(self.signature.parameters, values, strict=True)))

    def build(self, case: Case, device: torch.device, seed: int = 0) -> "Call":
        """A call with random inputs. Options that the op's `build` does not name are passed on as given."""
        fields = self.case_defaults
        unknown = sorted(set(case) - set(fields) - set(self.options))
        if unknown:
            valid = ", ".join(dict.fromkeys((*fields, *self.options)))
            raise ArgumentError(f"{self.name}: unknown size or option {unknown[0]!r}; valid: {valid}")
        args, kwargs = self.contract.build(Inputs(device, seed), **{k: v for k, v in case.items() if k in fields})
        return self.call(*args, **kwargs, **{k: v for k, v in case.items() if k not in fields})

    def size_of(self, case: Case) -> int:
        """The bytes that its inputs take."""
        return sum(tensor.nbytes for tensor in self.build(case, META).tensors.values())

    @functools.cached_property
    def case_defaults(self) -> Case:
        _, *fields = inspect.signature(self.contract.build).parameters.values()
        return {parameter.name: parameter.default for parameter in fields}

    def bucket_of(self, case: Case) -> Case:
        """The case with sizes rounded up to a power of two, less the floats, which cannot change speed."""
        sizes = {name for name, value in case.items() if type(value) is int and value and name not in self.options}
        return {
            name: 1 << (value - 1).bit_length() if name in sizes else value
            for name, value in case.items()
            if not isinstance(value, float)
        }

    def as_tuple(self, result: Any) -> Results:
        return () if self.contract.writes else tuple(result) if self.result_type else (result,)

    def as_result(self, results: Sequence[torch.Tensor]) -> Any:
        return None if self.contract.writes else self.result_type(*results) if self.result_type else results[0]

    def keywords_with(self, extras: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in self.keywords if name in extras or name not in self.contract.extras)


@dataclass(frozen=True, eq=False)
class Call:
    """Checked arguments of an op, by name and in the order of its signature."""

    op: Op
    values: dict[str, Any]
    case: Case
    device: torch.device

    def pass_to(self, function: Callable[..., Any], *leading: Any) -> Any:
        values, op = self.values, self.op
        keywords = {name: values[name] for name in op.keywords_with(self.extras)}
        return function(*leading, *(values[name] for name in op.positional), **keywords)

    def pass_tensors_to(self, function: Callable[..., Any]) -> Any:
        """Call a bound kernel, which knows the options already."""
        return function(*(self.values[name] for name in self.op.tensors))

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.values[name] for name in self.op.tensors if self.values[name] is not None}

    @property
    def extras(self) -> tuple[str, ...]:
        """Those of the op's that were given. The others are passed to nobody."""
        return tuple(name for name in self.op.contract.extras if self.values[name] is not None)

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> "Call":
        """The same call on other tensors of the same shapes; they are not checked."""
        return replace(self, values={**self.values, **tensors})

    @property
    def per_row(self) -> dict[str, torch.Tensor]:
        names = self.op.contract.per_row
        return {name: self.values[name] for name in (self.pass_to(names) if callable(names) else names)}

    def rows(self, selection: torch.Tensor) -> "Call":
        select = self.op.contract.select
        chosen = {name: tensor[selection] for name, tensor in self.per_row.items()}
        return self.op.checked({**self.values, **chosen, **(select(self, selection) if select else {})})

    @property
    def row_count(self) -> int:
        return self.case[self.op.contract.batch_dims[0]]

    @property
    def is_empty(self) -> bool:
        return bool(self.op.contract.per_row) and self.row_count == 0

    @property
    def records_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors.values())

    @functools.cached_property
    def bucket(self) -> Case:
        return self.op.bucket_of(self.case)

    @functools.cached_property
    def layout(self) -> Hashable:
        """Equal for calls that differ only in their tensors' values and addresses."""
        tensors = tuple((t.shape, t.stride(), t.dtype, t.data_ptr() % 16) for t in self.tensors.values())
        return self.op.name, self.device, tensors, tuple(self.case.items())


def label(case: Case) -> str:
    return " ".join(f"{name}={value}" for name, value in case.items())


registry: dict[str, Op] = {}


def find_op(name: object) -> Op:
    if isinstance(name, str) and name in registry:
        return registry[name]
    if not registry:
        raise UnknownOp(f"unknown op {name!r}: no op is defined yet, so import ops first")
    nearest = difflib.get_close_matches(str(name).lower(), registry, n=1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    raise UnknownOp(f"unknown op {name!r}; {hint}valid: {', '.join(sorted(registry))}")
