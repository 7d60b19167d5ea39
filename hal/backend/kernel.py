"""One implementation of an op, and what it says of a call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from hal.base.failures import describe
from hal.base.plugins import BUILT_IN
from hal.op.arguments import Case, label
from hal.op.call import Call
from hal.op.definition import Op
from hal.op.packed import FORMAT_SUFFIX, WeightFormat
from hal.platforms import Platform

if TYPE_CHECKING:
    from hal.backend.declaration import Backend

Determinism = Literal["none", "run", "batch"]
DETERMINISM: tuple[Determinism, ...] = ("none", "run", "batch")
REFERENCE = "reference"
IN_HOUSE = BUILT_IN
"""The package of our own kernels. They need modules of it, but it is no library to report on."""


def library_of(path: str) -> str:
    """The import name in a symbol's import path, "library.module:attribute"."""
    return path.partition(":")[0].partition(".")[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    op: str
    id: str
    function: Callable[..., Any]
    backend: "Backend | None" = None
    needs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    accepts: Callable[..., str | None] | None = None
    determinism: Determinism = "none"
    lossy: bool | Callable[..., bool] = False
    archs: frozenset[str] | None = None
    strided: frozenset[str] = frozenset()
    extras: frozenset[str] = frozenset()
    formats: Mapping[str, WeightFormat] = field(default_factory=dict)
    priority: float | Callable[..., float] = 0
    tactics: Mapping[str, Any] = field(default_factory=dict)
    may_refuse: Sequence[Case] = ()
    planned: bool = False
    writes_out: bool = False
    in_place: bool = False
    simulable: bool = True
    verified: str = ""
    on_demand: bool = False

    @property
    def is_reference(self) -> bool:
        return self.backend is None

    @property
    def libraries(self) -> list[str]:
        return list(dict.fromkeys(library_of(path) for paths in self.needs.values() for path in paths))

    @property
    def format_fields(self) -> Case:
        """What a case must say for the kernel to take it."""
        return {name + FORMAT_SUFFIX: weight_format.id for name, weight_format in self.formats.items()}

    def mismatch(self, op: Op) -> str | None:
        """What in the declaration does not fit the op."""
        for keyword, names, valid in [
            ("strided", self.strided, op.tensors),
            ("extras", self.extras, (*op.contract.extras, *op.contract.features)),
            ("formats", self.formats, op.packable),
            ("may_refuse", [name for fields in self.may_refuse for name in fields], op.fields),
        ]:
            for name in sorted(set(names) - set(valid)):
                return f"{keyword} names {name!r}; valid for {op.name}: {', '.join(valid) or 'nothing'}"
        if self.writes_out and not op.results:
            return f"writes_out: {op.name} has no results"
        if self.in_place and not (self.writes_out and op.contract.may_overwrite):
            return "in_place needs writes_out, and an op whose result may overwrite an input"
        keywords = op.keywords_with(tuple(self.extras))
        out = ("out",) * (self.writes_out and not self.planned)
        for what, function, first, names in [
            ("its function", self.function, "lib", (*keywords, *out)),
            *((what, getattr(self, what), "platform", keywords) for what in ("accepts", "priority", "lossy")),
        ]:
            if problem := _binding_error(function, 1 + len(op.positional), names):
                expected = ", ".join((first, *op.positional, *["*"] * bool(names), *names))
                return f"{what} must take ({expected}): {problem}"
        return None

    def unsupported_on(self, platform: Platform) -> str | None:
        if self.backend is None:
            return None
        if not self.backend.serves(platform):
            return f"for {self.backend.served}, not {platform.vendor}"
        if self.archs is not None and platform.arch not in self.archs:
            return f"for {', '.join(sorted(self.archs))}, not {platform.arch}"
        return "needs the real hardware" if platform.simulated and not self.simulable else None

    def refusal(self, platform: Platform, call: Call) -> str | None:
        """Why the kernel cannot take these arguments, or None."""
        for name in call.extras:
            if name not in self.extras:
                return f"needs {name}={call.op.extras[name]}"
        for name, is_used_by in call.op.contract.features.items():
            if name not in self.extras and is_used_by(call):
                return f"does not take {name}"
        for name in () if self.is_reference else call.op.packable:
            wanted, given = self.formats.get(name), call.case.get(name + FORMAT_SUFFIX)
            if given != (wanted and wanted.id) and call.values[name] is not None:
                return f"needs {name} " + (f"packed as {wanted.id} by hal.pack" if wanted else f"plain, not as {given}")
        try:
            reason = call.pass_to(self.accepts, platform) if self.accepts else None
        except Exception as error:
            return f"its `accepts` raised {describe(error)}"
        if reason is None or (isinstance(reason, str) and reason):
            return reason
        return f"its `accepts` returned {reason!r}, where None or a reason is expected"

    def refusal_by_build(self, case: Case, refusals: Mapping[str, str]) -> str | None:
        """`refusals` holds what the installed library said to some of `may_refuse`, by their labels."""
        names = (label(fields) for fields in self.may_refuse if fields.items() <= case.items())
        return next((f"this build refuses {name}: {refusals[name]}" for name in names if name in refusals), None)

    def is_lossy(self, platform: Platform, call: Call) -> bool:
        return bool(call.pass_to(self.lossy, platform) if callable(self.lossy) else self.lossy)

    def priority_for(self, platform: Platform, call: Call) -> float:
        return float(call.pass_to(self.priority, platform) if callable(self.priority) else self.priority)


def _binding_error(function: Any, positional: int, keywords: Sequence[str]) -> str | None:
    if not callable(function):
        return None
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(positional), **dict.fromkeys(keywords))
    except ValueError:  # A built-in without a signature.
        return None
    except TypeError as error:
        return str(error)
    return None
