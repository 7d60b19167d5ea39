"""How a backend declares its kernels. docs/backends.md is the manual."""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from torch import Tensor

from hal.backend import bundled
from hal.backend.kernel import DETERMINISM, REFERENCE, Determinism, Kernel, library_of
from hal.base import plugins
from hal.base.failures import describe
from hal.errors import ArgumentError
from hal.op import packed
from hal.op.arguments import Case
from hal.op.packed import PackedWeight, WeightFormat
from hal.op.registry import registry
from hal.platforms import Platform, Vendor
from hal.platforms.vendor import WITH_TRITON

F = TypeVar("F", bound=Callable[..., Any])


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
    bundled_as: tuple[str, ...] = ()
    """Modules of other packages that are copies of it. The first that exists serves where it is not installed."""
    aliases: tuple[str, ...] = ()
    """Other names that disable it, such as that of its extension module."""


class Backend:
    """A named set of kernels for some vendors' devices."""

    def __init__(
        self,
        name: str,
        vendors: Collection[str],
        *,
        priority: float = 100,
        libraries: Mapping[str, Library] | None = None,
        platform: Vendor | None = None,
        package: str | None = None,
    ) -> None:
        if not isinstance(name, str) or not name or name.lower() == REFERENCE:
            raise ArgumentError(f"backend name: expected a name other than {REFERENCE!r}, got {name!r}")
        if platform is not None and not (isinstance(platform, Vendor) and platform.name):
            raise ArgumentError(f"backend {name}: platform: expected a hal.Vendor with a name, got {platform!r}")
        self.name = name
        self.vendors = names_in(f"backend {name}: vendors", vendors)
        self.priority = priority
        self.libraries = dict(libraries or {})
        for library, known in self.libraries.items():
            if names_in(f"backend {name}: {library}: bundled_as", known.bundled_as):
                bundled.declare(library, tuple(known.bundled_as))
        self.platform = platform
        self.on_change: Callable[[], None] = lambda: None
        self.declared: list[Kernel] = []
        """So far; `kernels` has those of `package` too."""
        self._formats: set[str] = set()
        self._package = package
        self._unscanned: list[str] | None = None

    def __repr__(self) -> str:
        return f"Backend({self.name!r}, vendors={set(self.vendors)})"

    def serves(self, platform: Platform) -> bool:
        return platform.vendor in self.vendors or (WITH_TRITON in self.vendors and platform.has_triton)

    @property
    def served(self) -> str:
        return ", ".join("platforms with Triton" if name == WITH_TRITON else name for name in sorted(self.vendors))

    @property
    def kernels(self) -> list[Kernel]:
        """Imports the modules of `package` the first time."""
        return self._with_modules(lambda module: True)

    def kernels_of(self, op: str) -> list[Kernel]:
        """A built-in op's kernels are in the module that has its family's name, so a start imports no other."""
        root, family, *_ = (*(registry[op].reference.__module__ if op in registry else "").split("."), "")
        is_by_family = root == "ops" and (self._package or "").startswith(f"{plugins.BUILT_IN}.")
        kernels = self._with_modules(lambda module: not is_by_family or module == f"{self._package}.{family}")
        return [kernel for kernel in kernels if kernel.op == op]

    def _with_modules(self, is_wanted: Callable[[str], bool]) -> list[Kernel]:
        with plugins.lock:
            if self._unscanned is None:
                path = importlib.import_module(self._package).__path__ if self._package else []
                self._unscanned = [module.name for module in pkgutil.iter_modules(path, f"{self._package}.")]
            while module := next(filter(is_wanted, self._unscanned), None):
                self._import(module, self._unscanned)
            return self.declared

    def _import(self, module: str, unscanned: list[str]) -> None:
        unscanned.remove(module)
        on_change, self.on_change = self.on_change, lambda: None  # No choice can rest on kernels that nobody has seen.
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            plugins.fail(module, f"it failed to load: {describe(error)}")
        except BaseException:
            unscanned.insert(0, module)
            raise
        finally:
            self.on_change = on_change

    def weight_format(
        self,
        name: str,
        *,
        pack: Callable[[Tensor], Tensor],
        unpack: Callable[[PackedWeight], Tensor],
        holds: Callable[[Tensor], bool] | None = None,
    ) -> WeightFormat:
        """Declare the layout "<backend>.<name>", for a kernel's `formats`. The functions are plain torch."""
        format_id = f"{self.name}.{name}"
        if format_id in self._formats:
            raise ArgumentError(f"{format_id} is already a weight format")
        self._formats.add(format_id)
        packed.formats[format_id] = WeightFormat(format_id, pack, unpack, holds)
        return packed.formats[format_id]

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
        formats: Mapping[str, WeightFormat] | None = None,
        priority: float | Callable[..., float] | None = None,
        tactics: Mapping[str, Any] | None = None,
        may_refuse: Sequence[Case] = (),
        planned: bool = False,
        writes_out: bool = False,
        in_place: bool = False,
        simulable: bool = True,
        verified: str = "",
        on_demand: bool = False,
    ) -> Callable[[F], F]:
        """Declare the decorated function as the kernel "<backend>.<name>" of `op`."""
        kernel_id = f"{self.name}.{name}"
        if determinism not in DETERMINISM:
            raise ArgumentError(f"{kernel_id}: determinism: expected {', '.join(DETERMINISM)}, got {determinism!r}")
        paths = {symbol: (path,) if isinstance(path, str) else tuple(path) for symbol, path in (needs or {}).items()}
        for symbol, places in paths.items():
            if not places or not all(isinstance(p, str) and library_of(p).isidentifier() for p in places):
                raise ArgumentError(f"{kernel_id}: needs[{symbol!r}]: expected 'module:attribute', got {places!r}")
        if not all(isinstance(value, WeightFormat) for value in (formats or {}).values()):
            raise ArgumentError(f"{kernel_id}: formats: expected values from Backend.weight_format, got {formats!r}")

        def declare(function: F) -> F:
            if any((other.op, other.id) == (op, kernel_id) for other in self.declared):
                raise ArgumentError(f"{kernel_id} is already a kernel of {op}")
            kernel = Kernel(
                op=op,
                id=kernel_id,
                function=function,
                backend=self,
                needs=paths,
                accepts=accepts,
                determinism=determinism,
                lossy=lossy,
                archs=None if archs is None else names_in(f"{kernel_id}: archs", archs),
                strided=names_in(f"{kernel_id}: strided", strided),
                extras=names_in(f"{kernel_id}: extras", extras),
                formats=dict(formats or {}),
                priority=self.priority if priority is None else priority,
                tactics=dict(tactics or {}),
                may_refuse=tuple(may_refuse),
                planned=planned,
                writes_out=writes_out,
                in_place=in_place,
                simulable=simulable,
                verified=verified,
                on_demand=on_demand,
            )
            # A kernel of an op that is yet to be defined is checked when it is probed.
            if op in registry and (mismatch := kernel.mismatch(registry[op])):
                raise ArgumentError(f"{kernel_id} for {op}: {mismatch}")
            self.declared.append(kernel)
            self.on_change()
            return function

        return declare
