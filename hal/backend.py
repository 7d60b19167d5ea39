"""How a backend declares its kernels."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, TypeVar

from hal.arguments import Case
from hal.definition import Call, label
from hal.errors import ArgumentError, describe
from hal.platforms import Platform

Determinism = Literal["none", "run", "batch"]
DETERMINISM: tuple[Determinism, ...] = ("none", "run", "batch")
REFERENCE = "reference"
OWN_PACKAGE = "backends"
"""Our kernels need modules of it, but it is no library to report on."""
F = TypeVar("F", bound=Callable[..., Any])


def library_of(home: str) -> str:
    """The import name in a symbol's home, "library.module:attribute"."""
    return home.partition(":")[0].partition(".")[0]


def names_in(what: str, names: Collection[str]) -> frozenset[str]:
    if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(n, str) for n in names):
        raise ArgumentError(f"{what}: expected a set of names, got {names!r}")
    return frozenset(names)


@dataclass(frozen=True)
class Library:
    """What a backend knows about a library that its kernels need."""

    install: str = ""
    """How to get a working copy; the report shows it."""
    identify: Callable[[ModuleType], str | None] | None = None
    """Gets the imported module; returns None, or why it is another package of the same name."""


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
    priority: float | Callable[..., float] = 0
    tactics: Mapping[str, Any] = field(default_factory=dict)
    may_refuse: Sequence[Case] = ()
    planned: bool = False
    simulable: bool = True
    verified: str = ""

    @property
    def is_reference(self) -> bool:
        return self.backend is None

    @property
    def libraries(self) -> list[str]:
        return list(dict.fromkeys(library_of(home) for homes in self.needs.values() for home in homes))

    def unsupported_on(self, platform: Platform) -> str | None:
        if self.backend is None:
            return None
        if platform.vendor not in self.backend.vendors:
            return f"for {', '.join(sorted(self.backend.vendors))}, not {platform.vendor}"
        if self.archs is not None and platform.arch not in self.archs:
            return f"for {', '.join(sorted(self.archs))}, not {platform.arch}"
        return "needs the real hardware" if platform.simulated and not self.simulable else None

    def refusal(self, platform: Platform, call: Call) -> str | None:
        """Why the kernel cannot take these arguments, or None."""
        for name in call.extras:
            if name not in self.extras:
                return f"needs {name}=None"
        try:
            reason = call.pass_to(self.accepts, platform) if self.accepts else None
        except Exception as error:
            return f"its `accepts` raised {describe(error)}"
        if reason is None or (isinstance(reason, str) and reason):
            return reason
        return f"its `accepts` returned {reason!r}, where None or a reason is expected"

    def refusal_by_build(self, call: Call, refusals: Mapping[str, str]) -> str | None:
        """`refusals` holds what the installed library said to some of `may_refuse`, by their labels."""
        names = (label(fields) for fields in self.may_refuse if fields.items() <= call.case.items())
        return next((f"this build refuses {name}: {refusals[name]}" for name in names if name in refusals), None)

    def is_lossy(self, platform: Platform, call: Call) -> bool:
        return bool(call.pass_to(self.lossy, platform) if callable(self.lossy) else self.lossy)

    def priority_for(self, platform: Platform, call: Call) -> float:
        return float(call.pass_to(self.priority, platform) if callable(self.priority) else self.priority)


class Backend:
    """A named set of kernels for some vendors' devices."""

    def __init__(
        self,
        name: str,
        vendors: Collection[str],
        *,
        priority: float = 100,
        libraries: Mapping[str, Library] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name or name.lower() == REFERENCE:
            raise ArgumentError(f"backend name: expected a name other than {REFERENCE!r}, got {name!r}")
        self.name = name
        self.vendors = names_in(f"backend {name}: vendors", vendors)
        self.priority = priority
        self.libraries = dict(libraries or {})
        self.kernels: list[Kernel] = []
        self.on_change: Callable[[], None] = lambda: None

    def __repr__(self) -> str:
        return f"Backend({self.name!r}, vendors={set(self.vendors)})"

    def kernel(
        self,
        op: str,
        name: str,
        *,
        needs: Mapping[str, str | tuple[str, ...]] | None = None,
        accepts: Callable[..., str | None] | None = None,
        determinism: Determinism = "none",
        lossy: bool | Callable[..., bool] = False,
        archs: Collection[str] | None = None,
        strided: Collection[str] = (),
        extras: Collection[str] = (),
        priority: float | Callable[..., float] | None = None,
        tactics: Mapping[str, Any] | None = None,
        may_refuse: Sequence[Case] = (),
        planned: bool = False,
        simulable: bool = True,
        verified: str = "",
    ) -> Callable[[F], F]:
        """Declare the decorated function as the kernel "<backend>.<name>" of `op`; see docs/backends.md."""
        kernel_id = f"{self.name}.{name}"
        if determinism not in DETERMINISM:
            raise ArgumentError(f"{kernel_id}: determinism: expected {', '.join(DETERMINISM)}, got {determinism!r}")
        homes = {symbol: (home,) if isinstance(home, str) else tuple(home) for symbol, home in (needs or {}).items()}
        for symbol, places in homes.items():
            if not places or not all(isinstance(p, str) and library_of(p).isidentifier() for p in places):
                raise ArgumentError(f"{kernel_id}: needs[{symbol!r}]: expected 'module:attribute', got {places!r}")

        def declare(function: F) -> F:
            if any((other.op, other.id) == (op, kernel_id) for other in self.kernels):
                raise ArgumentError(f"{kernel_id} is already a kernel of {op}")
            self.kernels.append(
                Kernel(
                    op=op,
                    id=kernel_id,
                    function=function,
                    backend=self,
                    needs=homes,
                    accepts=accepts,
                    determinism=determinism,
                    lossy=lossy,
                    archs=None if archs is None else names_in(f"{kernel_id}: archs", archs),
                    strided=names_in(f"{kernel_id}: strided", strided),
                    extras=names_in(f"{kernel_id}: extras", extras),
                    priority=self.priority if priority is None else priority,
                    tactics=dict(tactics or {}),
                    may_refuse=tuple(may_refuse),
                    planned=planned,
                    simulable=simulable,
                    verified=verified,
                )
            )
            self.on_change()
            return function

        return declare
