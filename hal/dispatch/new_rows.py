"""The short way for a call that differs from an earlier one only in its row count, within a bucket.

Rows are independent, so arguments that pass the check at both ends of a bucket pass it between them. What is left to
do is what reads the exact count: the kernels' `accepts` and priorities, and the launcher.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from hal.backend.binding import Binder
from hal.backend.kernel import Kernel
from hal.base import memo
from hal.dispatch import precedents
from hal.errors import ArgumentError
from hal.op.call import Call
from hal.selection import set_aside

Key = tuple[Hashable, tuple[Any, ...]]
"""Of the generated function: all but the tensors' shapes, and those."""


class _Earlier(NamedTuple):
    with_rows: Callable[[Sequence[Any], int], Call]
    precedent_key: Hashable
    choice: precedents.Choice
    binder: Binder
    generation: int


def _without_rows(shapes: Sequence[Any], per_row: Sequence[int]) -> Hashable:
    """The bucket stands in for the row count. None if the tensors do not agree on one."""
    rest, first = list(shapes), shapes[per_row[0]]
    for index in per_row:
        shape = shapes[index]
        if not shape or shape[0] != first[0]:
            return None
        rest[index] = tuple(shape)[1:]
    return ((first[0] - 1).bit_length(), *rest) if first[0] > 1 else None  # One row's strides mean nothing.


def _holds_across_the_bucket(call: Call) -> bool:
    """Whether the check passes at both its ends, and notes nothing else that follows the rows."""
    name = call.op.batch_dims[0]

    def holds(rows: int) -> bool:
        resized = {key: tensor[:1].expand(rows, *tensor.shape[1:]) for key, tensor in call.per_row.items()}
        return call.op.checked(call.values | resized).case == call.case | {name: rows}

    try:
        return holds(call.bucket[name]) and holds(call.bucket[name] // 2 + 1)
    except ArgumentError:
        return False


class NewRows:
    def __init__(self) -> None:
        self._per_row: memo.ChoiceTable[list[int]] = memo.choice_table()
        self._earlier: memo.ChoiceTable[_Earlier] = memo.choice_table()

    def add(
        self, key: Key, call: Call, precedent_key: Hashable, choice: precedents.Choice, binder: Binder, generation: int
    ) -> None:
        per_row = [call.op.tensors.index(name) for name in call.per_row]
        if precedent_key is None or call.out is not None or not per_row or not call.op.batch_dims:
            return
        sizes = _without_rows(key[1], per_row)
        if sizes and call.case.get(call.op.batch_dims[0]) == key[1][per_row[0]][0] and _holds_across_the_bucket(call):
            earlier = _Earlier(call.resizer(), precedent_key, choice, binder, generation)
            memo.remember(self._per_row, key[0], per_row, generation)
            memo.remember(self._earlier, (key[0], sizes), earlier, generation)

    def find(self, key: Key, values: Sequence[Any]) -> tuple[Call, Kernel, Binder, int] | None:
        rest, shapes = key
        per_row = self._per_row.get(rest)
        if not per_row or not (earlier := self._earlier.get((rest, _without_rows(shapes, per_row)))):
            return None
        call = earlier.with_rows(values, shapes[per_row[0]][0])
        if set_aside.strikes_on(call) or precedents.find(earlier.precedent_key, call) is not earlier.choice:
            return None
        return call, earlier.choice[0], earlier.binder, earlier.generation
