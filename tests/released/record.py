"""Describes the public interface of the kernel-hal on the path, through that interface alone.

To record a release, run it in a checkout of that release: python record.py > 0.1.0.json
"""

import contextlib
import importlib
import inspect
import io
import json
import pkgutil
import re
import sys

import torch

import hal
import ops
from hal.cli import main
from ops import deepseek_v4
from ops.integrations import transformers as integration

COMMANDS = ("report", "explain", "verify", "tune", "bench")
SMALL = ("hc_combine", "M=2", "H=8")


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(arguments)
    return text.getvalue()


def document(*arguments):
    return json.loads(printed(*arguments, "--json", "--device", "cpu"))


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)] for p in found]


def key_paths(value, path=""):
    if isinstance(value, dict):
        return {path}.union(*(key_paths(item, f"{path}/{key}") for key, item in value.items()))
    return {path}.union(*(key_paths(item, path) for item in value)) if isinstance(value, list) else {path}


def public_objects():
    found = {f"hal.{name}": getattr(hal, name) for name in hal.__all__}
    found |= {f"integration.{name}": getattr(integration, name) for name in integration.__all__}
    found |= {f"deepseek_v4.{name}": getattr(deepseek_v4, name) for name in deepseek_v4.__all__}
    result_types = [name for name, value in vars(ops).items() if hasattr(value, "_fields")]
    found |= {f"ops.{name}": getattr(ops, name) for name in ("call", "names", *ops.names(), *result_types)}
    return found | {"hal.Backend.kernel": hal.Backend.kernel} | dict(v4_methods())


def v4_methods():
    """Those that V4's classes define themselves, not torch's."""
    for name in deepseek_v4.__all__:
        cls = getattr(deepseek_v4, name)
        for member in dir(cls) if isinstance(cls, type) else ():
            value = getattr(cls, member, None)
            is_ours = inspect.isroutine(value) and (getattr(value, "__module__", None) or "").startswith("ops.")
            if is_ours and (member == "__call__" or not member.startswith("_")):
                yield f"deepseek_v4.{name}.{member}", value


def members(cls):
    names = {*dir(cls), *getattr(cls, "__dataclass_fields__", ()), *(base.__name__ for base in cls.__mro__)}
    inherited = {*dir(Exception), *dir(tuple), *(dir(torch.nn.Module) if issubclass(cls, torch.nn.Module) else ())}
    return sorted(name for name in names - inherited if not name.startswith("_"))


def routed_classes():
    for module in pkgutil.walk_packages(integration.__path__, f"{integration.__name__}."):
        importlib.import_module(module.name)
    classes = [c for module in list(sys.modules) if module.startswith(integration.__name__)
               for c in vars(sys.modules[module]).values() if isinstance(c, type)]  # fmt: skip
    return [c for c in classes if issubclass(c, torch.nn.Module) and c.__module__.startswith("ops.")]


def record():
    objects, report = public_objects(), document("report")
    classes = {name: value for name, value in objects.items() if isinstance(value, type)}
    documents = {
        "report": {**report, "ops": report["ops"]["hc_combine"], "libraries": report["libraries"]["torch"]},
        "verify": {**document("verify", "--op", "grouped_splits"), "libraries": {}},
        **{command: document(command, *SMALL) for command in ("explain", "tune", "bench")},
    }
    schemas = {name: getattr(torch.ops.hal, name).default._schema for name in ops.names()}
    return {
        "signatures": {
            name: parameters(value)
            for name, value in objects.items()
            if callable(value) and not (name in classes and issubclass(value, Exception))
        },
        "members": {name: members(cls) for name, cls in classes.items()} | {"deepseek_v4": sorted(deepseek_v4.__all__)},
        "pickled": sorted({f"{c.__module__}:{c.__qualname__}" for c in (*classes.values(), *routed_classes())}),
        "torch_ops": {name: [argument.name for argument in schema.arguments] for name, schema in schemas.items()},
        "flags": {command: sorted(set(re.findall(r"--[a-z-]+", printed(command, "--help")))) for command in COMMANDS},
        "json_keys": {command: sorted(key_paths(found)) for command, found in documents.items()},
        "kernels": {
            op: sorted(f"{k['id']} {k['determinism']}" for k in v["kernels"]) for op, v in report["ops"].items()
        },
        "cases": {op: document("explain", op)["calls"][0]["case"] for op in ops.names()},
    }


if __name__ == "__main__":
    sections = (
        f"{json.dumps(name)}: "
        + ("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in part.items()) + "\n}"
           if isinstance(part, dict) else json.dumps(part, indent=1))
        for name, part in record().items()
    )  # fmt: skip
    print("{\n" + ",\n".join(sections) + "\n}")
