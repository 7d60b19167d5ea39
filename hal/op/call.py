"""One call of an op, with checked arguments."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from hal.op.arguments import Case
from hal.op.packed import PackedWeight
from hal.op.sizes import has_other_shapes

if TYPE_CHECKING:
    from hal.op.definition import Op

Out = tuple[torch.Tensor | None, ...]
"""A buffer for each result, or None to allocate it."""


def _departs(value: Any, default: Any) -> bool:
    return value is not None if default is None else value != default


@dataclass(eq=False)
class Call:
    op: "Op"
    values: dict[str, Any]
    """By name, in the order of the op's signature."""
    case: Case
    device: torch.device
    out: Out | None = None

    def __post_init__(self) -> None:
        """Worked out once, since a call at a new shape asks for these dozens of times."""
        op, values = self.op, self.values
        self.packed: Mapping[str, PackedWeight] = {
            name: values[name] for name in op.packable if type(values[name]) is PackedWeight
        }
        given = {name: values[name] for name in op.tensors if values[name] is not None}
        self.tensors: Mapping[str, torch.Tensor] = given | {name: w.data for name, w in self.packed.items()}
        """Those that were given. Of a packed one, its data."""
        self.extras = tuple([name for name, default in op.extras.items() if _departs(values[name], default)])
        """Those of the op's that depart from their defaults. The others are passed to nobody."""
        self._positional = [values[name] for name in op.positional]
        self._keywords = {name: values[name] for name in op.keywords_with(self.extras)}

    def pass_to(self, function: Callable[..., Any], *leading: Any) -> Any:
        """Without `out`."""
        return function(*leading, *self._positional, **self._keywords)

    def pass_tensors_to(self, function: Callable[..., Any]) -> Any:
        """Call a bound kernel, which knows the options already."""
        return function(*[self.values[name] for name in self.op.tensors], *self.out or ())

    @property
    def written(self) -> dict[str, torch.Tensor]:
        return {name: self.tensors[name] for name in self.op.written if name in self.tensors}

    def with_tensors(self, tensors: Mapping[str, Any]) -> "Call":
        """The same call with others in the place of some of `tensors`. They are not checked."""
        repacked = {name: weight.holding(tensors[name]) for name, weight in self.packed.items() if name in tensors}
        return replace(self, values={**self.values, **tensors, **repacked}) if tensors else self

    def remaker(self) -> Callable[[Sequence[Any]], "Call"]:
        """Makes a call like this one from what a bound kernel gets. It keeps none of this one's tensors alive."""
        op, case, device = self.op, self.case, self.device
        options = {name: self.values[name] for name in op.options}

        def remake(tensors: Sequence[Any]) -> Call:
            values = dict(zip(op.tensors, tensors[: len(op.tensors)], strict=True), **options)
            return Call(op, {name: values[name] for name in op.parameters}, case, device)

        return remake

    def resizer(self) -> Callable[[Sequence[Any], int], "Call"]:
        """Makes a call like this one from all its arguments by position, and their row count. They are not checked."""
        op, case, device, rows = self.op, self.case, self.device, self.op.batch_dims[0]
        options = {name: self.values[name] for name in op.options}

        def resized(values: Sequence[Any], count: int) -> Call:
            return Call(op, dict(zip(op.parameters, values, strict=True), **options), {**case, rows: count}, device)

        return resized

    def with_out(self, out: Out | None) -> "Call":
        return replace(self, out=out)

    def with_weights(self, plain: Callable[[PackedWeight], torch.Tensor]) -> "Call":
        """With a tensor for each packed weight or cache."""
        tensors = {name: plain(weight) for name, weight in self.packed.items()}
        return replace(self, values=self.values | tensors) if tensors else self

    @property
    def per_row(self) -> dict[str, torch.Tensor]:
        names = () if has_other_shapes(self.case) else self.op.per_row
        names = self.pass_to(names) if callable(names) else names
        return {name: self.values[name] for name in names if self.values[name] is not None}

    def rows(self, selection: torch.Tensor) -> "Call":
        select = self.op.contract.select
        chosen = {name: tensor[selection] for name, tensor in self.per_row.items()}
        return self.op.checked({**self.values, **chosen, **(select(self, selection) if select else {})})

    @property
    def row_count(self) -> int:
        return self.case.get(self.op.batch_dims[0], 1) if self.op.batch_dims else 1

    @property
    def is_empty(self) -> bool:
        return self.row_count == 0 and bool(self.per_row)

    @property
    def records_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors.values())

    @functools.cached_property
    def bucket(self) -> Case:
        return self.op.bucket_of(self.case)

    @functools.cached_property
    def layout(self) -> Hashable:
        """Equal for calls that differ only in their tensors' values and addresses, and in `out`."""
        tensors = tuple((t.shape, t.stride(), t.dtype, t.data_ptr() % 16) for t in self.tensors.values())
        return self.op.name, self.device, tensors, tuple(self.case.items())
