"""Which calls a kernel is tried on, so that each variant and each code path that it may serve is among them."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from hal.backend.kernel import Kernel
from hal.op.arguments import Case, label
from hal.op.call import Call
from hal.op.definition import Op
from hal.op.inputs import META
from hal.op.registry import registry
from hal.platforms import Platform
from hal.platforms.devices import platform_of
from hal.probe.variants import Layout, Recipe, Traits, bytes_of, switches_of, traits_of
from hal.probe.verdict import Role

Step = tuple[Role, Recipe, Traits]

_FLOATS = ("bfloat16", "float16", "float32")
_MANY_ROWS = (130, 66, 34)  # A whole tile and a part of one; the first that is not too large.
_PADDINGS = range(64, 1025, 64)  # Bytes. A library may want its pages a multiple of its own tile apart.
# Input bytes. The fp64 reference takes several times as much, perhaps beside a model.
_LARGEST_ON_A_GPU, _LARGEST_ON_A_CPU = 160 * 2**20, 4 * 2**20


def is_interpreted(kernel: Kernel, platform: Platform) -> bool:
    """Triton's interpreter takes seconds for each trial, and serves nobody. There a kernel gets its first one only."""
    return platform.simulated and "triton" in kernel.libraries


def smallest_sample(op: Op, kernel: Kernel, platform: Platform, device: torch.device = META) -> Case | None:
    # Filling large samples takes seconds, so a sketch without values is asked first. It may be refused only for being
    # a sketch, so its reason counts once a real call has had it too.
    reasons: set[str] = set()
    for case in (case | kernel.format_fields for case in op.contract.samples):
        with contextlib.suppress(Exception):  # A plugin's `inputs` may need values.
            if reasons and device != META and kernel.refusal(platform, op.build(case, META)) in reasons:
                continue
        if not (reason := kernel.refusal(platform, op.build(case, device))):
            return case
        reasons.add(reason)
    return None


@functools.lru_cache(maxsize=64)
def _changes(op: Op) -> list[Case]:
    """Each gives one dtype, flag or optional argument another value. Some make no valid call."""
    cases = (op.case_defaults, *op.contract.samples, *op.contract.edge_cases, *op.contract.benchmarks)
    seen = [(name, value) for case in cases for name, value in case.items() if not isinstance(value, torch.dtype)]
    dtypes = [*_FLOATS, *(value for name, value in seen if name.endswith("dtype"))]
    switches = switches_of(op)
    pairs: list[tuple[str, Any]] = [(name, value) for name, value in seen if name in switches or isinstance(value, str)]
    for name in op.fields:
        parameter = op.parameters[name] if name in switches else None
        kind = parameter.kind if parameter else type(op.case_defaults.get(name))
        values = dtypes if name.endswith("dtype") or kind is torch.dtype else (False, True) if kind is bool else ()
        more = (*parameter.choices, *[None] * parameter.is_optional) if parameter else ()
        pairs += [(name, value) for value in (*values, *more)]
    changes: list[Case] = [{name: value} for name, value in dict.fromkeys(pairs)]
    if op.contract.check is None:  # It takes more than its `inputs` can make.
        usual = op.size_map.usual
        given = [name for name in op.tensors if usual[name] is not None]
        floats = [name for name in given if usual[name].is_floating_point()]
        changes += [{f"{name}.dtype": dtype for name in floats} for dtype in _FLOATS]
        changes += [{f"{name}.form": "none"} for name in op.optional if name in given]
        # Nothing says what shape such a tensor has. One per column or one per element is usual.
        shape = usual[given[0]].shape
        absent = [name for name in op.optional if name not in given]
        changes += [{f"{n}.{d}": size for d, size in enumerate(s)} for n in absent for s in (shape[-1:], shape)]
    return changes


def _layouts(tensor: torch.Tensor, kind: str) -> Iterator[Layout]:
    strides, size = list(tensor.stride()), tensor.element_size()
    if kind == "unaligned":
        yield [1, *strides]
    elif tensor.dim() < 2:
        yield from [[0, 2]] * (kind == "transposed")
    elif kind == "transposed":
        yield [0, *strides[:-2], 1, tensor.shape[-2]]
    else:
        yield from ([0, (-(-strides[0] * size // 64) * 64 + padding) // size, *strides[1:]] for padding in _PADDINGS)


class Coverage:
    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        self.kernel, self.device = kernel, device
        self.op, self.platform = registry[kernel.op], platform_of(device)
        self.limit = _LARGEST_ON_A_CPU if device.type == "cpu" else _LARGEST_ON_A_GPU
        self.samples = [case | kernel.format_fields for case in self.op.contract.samples]

    def _sketch(self, recipe: Recipe) -> Call | None:
        try:
            return recipe.build(self.op, META)
        except Exception:  # `inputs` need not take every value.
            return None

    def accepted(self, recipe: Recipe) -> Call | None:
        call = self._sketch(recipe)
        return None if call is None or self.kernel.refusal(self.platform, call) else call

    def _relaid(self, case: Case, kind: str) -> Iterator[Recipe]:
        """Those that the kernel accepts: all its strided tensors laid out this way, or else each by itself."""
        call = self._sketch(Recipe(case)) if self.kernel.strided else None
        tensors = call.tensors if call else {}
        names = [name for name in tensors if name in self.kernel.strided]
        for group in [names] * bool(names) + [[name] for name in names if len(names) > 1]:
            choices = zip(*(_layouts(tensors[name], kind) for name in group), strict=False)
            recipes = (Recipe(case, dict(zip(group, layouts, strict=True))) for layouts in choices)
            if recipe := next(filter(self.accepted, recipes), None):
                yield recipe
                if group is names:
                    return

    def _fitted(self, case: Case, any_layout: bool) -> Recipe | None:
        if self.accepted(Recipe(case)):
            return Recipe(case)
        return next((r for kind in ("padded", "transposed") if any_layout for r in self._relaid(case, kind)), None)

    def first(self) -> Recipe | None:
        """The smallest sample that the kernel accepts: dense, or failing that in a layout that it asks for."""
        case = smallest_sample(self.op, self.kernel, self.platform, self.device)
        if case is not None:
            return Recipe(case)
        return next(filter(None, (self._fitted(case, any_layout=True) for case in self.samples)), None)

    def shrunk(self, recipe: Recipe) -> Recipe:
        """Gives up rows before widths, since the widths choose the code path."""
        names = [name for name in recipe.case if name in self.op.sizes and name not in self.op.batch_dims]
        for name in (*self.op.batch_dims, *sorted(names, key=lambda name: -recipe.case[name])):
            while (call := self._sketch(recipe)) and bytes_of(call) > self.limit and recipe.case.get(name, 0) > 4:
                smaller = replace(recipe, case=recipe.case | {name: recipe.case[name] // 2})
                if not self.accepted(smaller):
                    break
                recipe = smaller
        return recipe

    def traits(self, recipe: Recipe) -> Traits:
        call = self._sketch(recipe)
        return traits_of(self.kernel, call) if call else frozenset()

    def _steps(self, role: Role, recipe: Recipe | None) -> list[Step]:
        call = self.accepted(recipe) if recipe else None
        if recipe is None or call is None or bytes_of(call) > self.limit:
            return []
        return [(role, recipe, traits_of(self.kernel, call))]

    def after(self, first: Recipe) -> Iterator[Step]:
        """Sizes come before variants, so that a failure at some size is not put down to a dtype."""
        if is_interpreted(self.kernel, self.platform):
            return
        fitted = functools.partial(self._fitted, any_layout=bool(first.layouts))
        for name in self.op.batch_dims[:1]:
            crowds = (self._steps("size", fitted(first.case | {name: rows})) for rows in _MANY_ROWS)
            yield from next(filter(None, crowds), [])
        samples = [step for case in self.samples if case != first.case for step in self._steps("size", fitted(case))]
        usual = self.traits(first)
        yield from sorted(samples, key=lambda step: step[2] != usual)
        bases = [first.case, *(recipe.case for _, recipe, _ in samples)]
        for change in _changes(self.op):
            found = (self._steps("variant", fitted(case | change)) for case in bases)
            yield from next(filter(None, found), [])
        for kind in ("padded", "transposed", "unaligned"):
            for recipe in self._relaid(first.case, kind):
                yield from self._steps("variant", recipe)

    def declared(self, first: Recipe) -> dict[str, Recipe]:
        return {label(fields): replace(first, case={**first.case, **fields}) for fields in self.kernel.may_refuse}
