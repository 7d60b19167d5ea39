"""An op: its reference, its contract, and the way from arguments or sizes to a checked call."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hal.errors import ArgumentError
from hal.op import sizes
from hal.op.arguments import Arguments, Case, plain_value
from hal.op.call import Call
from hal.op.contract import Contract, Results
from hal.op.inputs import META, Inputs, dtype_named
from hal.op.outputs import checked_out
from hal.op.packed import FORMAT_SUFFIX, PackedWeight, find_format
from hal.op.roles import Role
from hal.op.signature import Signature


class Op(Signature):
    def __init__(self, reference: Callable[..., Any], contract: Contract) -> None:
        name = getattr(reference, "__name__", repr(reference)).removesuffix("_reference")
        super().__init__(contract.name or name, reference)
        self.reference, self.contract = reference, contract
        self.weights = tuple(name for name, operand in self.operands.items() if operand.role is Role.WEIGHT)
        self.caches = tuple(name for name, operand in self.operands.items() if operand.is_cache)
        self.packable = (*self.weights, *self.caches)
        self.is_repeatable = all(operand.role is not Role.MUTATED for operand in self.operands.values())
        self.case_defaults = self._fields_of_inputs()
        counts = tuple(name for name, value in self.case_defaults.items() if type(value) is int)
        self.sizes = tuple(name for name in counts if name not in self.options)
        self.batch_dims = self.sizes[:1] if contract.batch_dims is None else contract.batch_dims
        # A dry run may correct these two.
        self.per_row = contract.per_row or ()
        self.has_fp64_reference = True
        self._keywords_with: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._check_names()
        self.extras = {name: self.signature.parameters[name].default for name in contract.extras}

    def _fields_of_inputs(self) -> Case:
        try:
            _, *fields = inspect.signature(self.contract.inputs).parameters.values()
        except (TypeError, ValueError):
            self.refuse(f"inputs: expected a function of `make` and sizes, got {self.contract.inputs!r}")
        for field in fields:
            if field.default is field.empty:
                self.refuse(f"inputs: {field.name} needs a default")
        return {field.name: field.default for field in fields}

    def _check_names(self) -> None:
        contract = self.contract
        readable = [name for name, operand in self.operands.items() if operand.role is Role.INPUT]
        with_default = [n for n in self.options if self.signature.parameters[n].default is not inspect.Parameter.empty]
        cases = (*contract.samples, *contract.edge_cases, *contract.benchmarks)
        for keyword, names, valid in [
            ("batch_dims", self.batch_dims, self.case_defaults),
            ("per_row", () if callable(self.per_row) else self.per_row, self.tensors),
            ("may_overwrite", contract.may_overwrite, self.results),
            ("may_overwrite", contract.may_overwrite.values(), readable),
            ("as_stored", contract.as_stored, self.tensors),
            ("extras", contract.extras, (*self.optional, *with_default)),
            ("a case", [name for case in cases for name in case], self.fields),
        ]:
            for name in names:
                if name not in valid:
                    self.refuse(f"{keyword} names {name!r}; valid: {', '.join(valid) or 'nothing'}")
        if not contract.samples:
            self.refuse("samples: the probe needs at least one")

    @functools.cached_property
    def fields(self) -> tuple[str, ...]:
        """What a case may name."""
        formats = (name + FORMAT_SUFFIX for name in self.packable)
        return tuple(dict.fromkeys((*self.case_defaults, *self.options, *formats)))

    @functools.cached_property
    def field_kinds(self) -> dict[str, type]:
        """The types of the fields of `inputs`, by annotation or else by default, where either tells."""
        declared, kinds = inspect.signature(self.contract.inputs).parameters, {}
        for name, default in self.case_defaults.items():
            named = re.findall(r"\w+", str(declared[name].annotation))  # It may be text, or a union.
            fitting = [kind for kind in (torch.dtype, str, float, int, bool) if kind.__name__ in named]
            if len(fitting) == 1 or isinstance(default, torch.dtype | str | float | int):
                kinds[name] = fitting[0] if len(fitting) == 1 else type(default)
        return kinds

    @functools.cached_property
    def size_map(self) -> sizes.SizeMap:
        return sizes.SizeMap(self)

    def bound(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def call(self, /, *args: Any, **kwargs: Any) -> Call:
        """Bind and check arguments."""
        out = kwargs.pop("out", None) if self.results else None
        return self.checked(self.bound(*args, **kwargs), out)

    def checked(self, values: dict[str, Any], out: Any = None) -> Call:
        arguments = Arguments(self.name)
        values = values | {name: plain_value(values[name]) for name in self.options}
        packed = {name: values[name] for name in self.packable if isinstance(values[name], PackedWeight)}
        seen = {**values, **{name: self._to_check(arguments, name, operand) for name, operand in packed.items()}}
        (self.contract.check or self.size_map.check)(arguments, **seen)
        if arguments.device is None:
            self.refuse("its `check` passed no tensor to `tensor`, so the device is unknown")
        formats = {name + FORMAT_SUFFIX: weight.format for name, weight in packed.items()}
        call = Call(self, values, arguments.case | formats, arguments.device)
        return call if out is None else call.with_out(checked_out(call, out))

    def _to_check(self, arguments: Arguments, name: str, packed: PackedWeight) -> torch.Tensor:
        """A cache's format only reorders it, so its data has the strides to check."""
        if name not in self.caches:
            return packed.placeholder()
        if (packed.data.shape, packed.data.dtype) != (packed.shape, packed.dtype):
            got = f"{packed.format} with data of {list(packed.data.shape)} {packed.data.dtype}"
            arguments.fail(name, "a format that keeps the cache's shape and dtype", got)
        return packed.data

    def checked_in_order(self, values: Sequence[Any], out: Any = None) -> Call:
        """Every argument by position, keywords too."""
        return self.checked(dict(zip(self.parameters, values, strict=True)), out)

    def made(self, case: Case, device: torch.device, seed: int = 0) -> dict[str, Any]:
        """The arguments that `inputs` makes of a case, not yet checked."""
        fields = {name: value for name, value in case.items() if name in self.case_defaults}
        fields |= {n: dtype_named(v) for n, v in fields.items() if isinstance(self.case_defaults[n], torch.dtype)}
        built = self.contract.inputs(Inputs(device, seed), **fields)
        args: list[Any] = list(built) if isinstance(built, tuple | list) else [built]
        keywords = args.pop() if args and isinstance(args[-1], dict) else {}
        options = {k: v for k, v in case.items() if k in self.options and k not in self.case_defaults}
        values = self.bound(*args, **{**keywords, **sizes.as_options(self, options)})
        return values if self.contract.check else sizes.with_departures(self, values, case)

    def build(self, case: Case, device: torch.device, seed: int = 0) -> Call:
        """A call with random inputs. Options that the op's `inputs` does not name are passed on as given."""
        for name in case:
            if name not in self.fields and (self.contract.check or not sizes.is_departure(self, name)):
                raise ArgumentError(f"{self.name}: unknown size or option {name!r}; valid: {', '.join(self.fields)}")
        values = self.made(case, device, seed)
        for name in self.packable:
            if format_id := case.get(name + FORMAT_SUFFIX):
                weight_format = find_format(format_id)
                values[name] = None if values[name] is None else weight_format.packed(values[name])
        return self.checked(values)

    def size_of(self, case: Case) -> int:
        """The bytes that its inputs take."""
        return sum(tensor.nbytes for tensor in self.build(case, META).tensors.values())

    def bucket_of(self, case: Case) -> Case:
        """The case with sizes rounded up to a power of two, less the floats, which cannot change speed."""
        counts = {name for name, value in case.items() if type(value) is int and value and name not in self.options}
        return {
            name: 1 << (value - 1).bit_length() if name in counts else value
            for name, value in case.items()
            if not isinstance(value, float)
        }

    def as_tuple(self, returned: Any) -> Results:
        return tuple(returned) if self.result_type else (returned,) if self.results else ()

    def as_result(self, results: Sequence[torch.Tensor]) -> Any:
        return tuple.__new__(self.result_type, results) if self.result_type else results[0] if self.results else None

    def keywords_with(self, extras: tuple[str, ...]) -> tuple[str, ...]:
        if extras not in self._keywords_with:
            absent = set(self.contract.extras) - set(extras)
            self._keywords_with[extras] = tuple(name for name in self.keywords if name not in absent)
        return self._keywords_with[extras]
