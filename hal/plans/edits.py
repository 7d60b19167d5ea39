"""Reads the buckets of a plan that a person may have edited, and finds those that no call can have."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from hal.errors import ArgumentError
from hal.op import sizes, words
from hal.op.arguments import Case
from hal.op.definition import Op
from hal.op.inputs import META
from hal.op.packed import FORMAT_SUFFIX
from hal.op.registry import all_ops

WITH, NOT_FOR = "with", "not for"


def shape_of(bucket: Case) -> Case:
    return {name: value for name, value in bucket.items() if name not in (WITH, NOT_FOR)}


@functools.lru_cache(maxsize=4096, typed=True)
def _respelled(op: Op, word: str, value: int | str) -> tuple[str, Any]:
    name = words.field_named(op, word)
    is_typed = words.kind_of(op, name) in (int, bool, torch.dtype)
    with contextlib.suppress(ArgumentError):
        read = words.value_of(op, name, value) if isinstance(value, str) and is_typed else value
        value = "none" if read is None else read if isinstance(read, int | str) else value
    return name, value


def respelled(op_name: str, bucket: Case) -> Case:
    """With "fp32", "m" and "4" as a call has them. What cannot be read stays as it is."""
    op = all_ops().get(op_name)
    found = dict(_respelled(op, *item) for item in bucket.items()) if op else bucket
    return found if len(found) == len(bucket) else bucket


@functools.lru_cache(maxsize=4096)
def _mismatch(op: Op, items: tuple[tuple[str, Hashable], ...], multiple_of: int = 1) -> str | None:
    """How the bucket differs from that of the call which it describes. None stands for any size."""
    bucket = dict(items)
    case = {name: value for name, value in items if value is not None}
    for name, value in items:
        if type(value) is int and name not in op.options and value >= multiple_of:
            case[name] = value - value % multiple_of  # Still over half, so in the same bucket.
    try:
        actual = op.build(case, META).bucket
    except Exception as error:
        return f"no call has its bucket: {error}"
    if missing := [name for name in actual if name not in bucket]:
        return f"its bucket has no {', '.join(map(repr, missing))}"
    for name, value in items:
        if name not in actual and not sizes.is_departure(op, name):
            return f"such a call's bucket has no {name!r}, only {', '.join(actual)}"
        if value is not None and actual.get(name, value) != value:
            return f"its {name} is {value!r}, where such a call's is {actual[name]!r}"
    return None


def _problem(op_name: str, bucket: Case) -> str | None:
    op = all_ops().get(op_name)
    if op is None:
        return f"it is for {op_name!r}, which is no op here"
    # Another vendor's weight format is unknown here, and no fault of the entry's.
    formats = [name + FORMAT_SUFFIX for name in op.packable]
    shape = {name: value for name, value in shape_of(bucket).items() if name not in formats}
    for name, rounded in op.bucket_of(shape).items():
        if rounded != shape[name]:
            return f"its {name} is {shape[name]}, but a bucket's sizes are powers of two, such as {rounded}"
    # First at the op's default sizes, which most entries have in common, and which rounding has not made invalid.
    counts = {n for n, v in shape.items() if type(v) is int and v >= 0 and words.kind_of(op, n) in (int, None)}
    unsized = tuple((n, None if n in counts and n not in op.options else v) for n, v in shape.items())
    if not _mismatch(op, unsized):
        return None
    # An option may have to divide a size, as a router's groups do its experts.
    divisors = [1, *(v for n, v in shape.items() if n in op.options and type(v) is int and v > 1)]
    problems = [_mismatch(op, tuple(shape.items()), divisor) for divisor in divisors]
    return problems[0] if all(problems) else None


def problems(buckets: Sequence[tuple[str, Case]]) -> dict[tuple[str, str], list[int]]:
    """Of each entry's op and bucket: the numbers of those that cannot apply, by op and cause."""
    found = defaultdict(list)
    for number, (op, bucket) in enumerate(buckets, 1):
        if problem := _problem(op, bucket):
            found[op, problem].append(number)
    return found
