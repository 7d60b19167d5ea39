"""Shapes for `hal tune --model`: by op, cases with the most rows to tune. docs/models.md describes them.

A module here has `FAMILIES`, which work them out from a config.json, or `PRESETS`, which go by name.
"""

import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

from hal.op.arguments import Case
from ops.models._config import Family, ModelConfig

Preset = Mapping[str, Sequence[Case]]


def _modules() -> list[ModuleType]:
    return [importlib.import_module(module.name) for module in pkgutil.iter_modules(__path__, f"{__name__}.")]


def presets() -> dict[str, Preset]:
    return {name: preset for module in _modules() for name, preset in getattr(module, "PRESETS", {}).items()}


def families() -> list[Family]:
    return [family for module in _modules() for family in getattr(module, "FAMILIES", ())]


def from_config(path: Path, ranks: int = 1, expert_parallel: bool = False) -> tuple[Preset, list[str]]:
    """One rank's shapes, from a config.json or its folder, and the parts of the model that had to be left out."""
    config = ModelConfig(path, ranks, expert_parallel)
    shapes: dict[str, list[Case]] = {}
    for op, case in config.family_among(families()).shapes(config):
        if case not in shapes.setdefault(op, []):
            shapes[op].append(case)
    return shapes, list(dict.fromkeys(config.left_out))
