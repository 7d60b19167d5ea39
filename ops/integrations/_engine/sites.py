"""Start-up checks that an engine is the one that a plugin was written for."""

import importlib.metadata
import importlib.util
import inspect
import re
from collections.abc import Sequence
from typing import Any

from hal.errors import HalError

_WAY_OUT = "Unset HAL_ROUTE to run the engine as it is"


class UnsupportedEngine(HalError, RuntimeError):
    """The engine's version, or a site in it, is not what the plugin knows."""


def _release(version: str) -> str | None:
    numbers = re.match(r"v?(\d+(?:\.\d+)*)", version.strip())
    return numbers and re.sub(r"(\.0)+$", "", numbers[1])


def require_version(distribution: str, known: str | Sequence[str]) -> str:
    """The installed version. Builds of a known release pass, such as 0.35.0+cpu, 0.35.0rc1 and 0.35.0.dev7+g1a2b."""
    releases = [known] if isinstance(known, str) else known
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        found = "it has no package metadata here, so its version is unknown"
    else:
        if _release(version) in map(_release, releases):
            return version
        found = f"{version} is installed"
    raise UnsupportedEngine(f"HAL_ROUTE knows {distribution} {' and '.join(releases)}, but {found}. {_WAY_OUT}")


def resolve(path: str) -> Any:
    """What a dotted path names. Unlike `pkgutil.resolve_name`, it does not hide why a module failed to import."""
    name, *rest = path.split(".")
    found = importlib.import_module(name)
    for part in rest:
        name = f"{name}.{part}"
        is_module = hasattr(found, "__path__") and importlib.util.find_spec(name)
        found = importlib.import_module(name) if is_module else getattr(found, part)
    return found


def require_signature(target: Any, expected_parameter_names: Sequence[str]) -> Any:
    """The callable that `target` is, or names by a dotted path, if it has these parameters in this order.

    A leading `self` or `cls` is ignored on both sides, and so are the stars of `*args` and `**kwargs`.
    """

    def bare(names: Sequence[str]) -> list[str]:
        return [name.lstrip("*") for name in names[bool(names) and names[0] in ("self", "cls") :]]

    if isinstance(target, str):
        name = target
    else:
        name = f"{getattr(target, '__module__', '')}.{getattr(target, '__qualname__', target)}".lstrip(".")
    try:
        site = resolve(target) if isinstance(target, str) else target
        found = bare(list(inspect.signature(site).parameters))
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UnsupportedEngine(f"HAL_ROUTE cannot reach {name}: {error}. {_WAY_OUT}") from error
    if found != (expected := bare(expected_parameter_names)):
        raise UnsupportedEngine(
            f"HAL_ROUTE expects {name}({', '.join(expected)}), but it takes ({', '.join(found)}). {_WAY_OUT}"
        )
    return site
