"""Rules of the layout that import-linter cannot state."""

import ast
import re

import pytest

import ops
from hal.backend import discovery
from hal.op.registry import registry
from tests.support.helpers import ROOT, script
from tests.support.shapes import family_of


def sources(*folders, pattern="*.py"):
    return {path.relative_to(ROOT).as_posix(): path.read_text() for f in folders for path in (ROOT / f).rglob(pattern)}


def test_hal_names_no_vendor_model_or_op():
    words = [
        "nvidia",
        "rocm",
        "hcu",
        "hygon",
        "amd",
        "cuda",
        "nvcc",
        "hipcc",
        r"sm\d+",
        r"gfx\d+",
        "deepseek",
        *ops.names(),
    ]
    found = {name: re.findall(rf"(?i)\b({'|'.join(words)})\b", text) for name, text in sources("hal").items()}
    del found["hal/compat.py"]  # A private function of torch's has "cuda" in its name.
    assert {name: words for name, words in found.items() if words} == {}


def test_only_compat_touches_what_is_private_to_torch_or_triton():
    private = re.compile(r"\b(?:torch(?!\.ops\.)|triton)(?:\.\w+)*\._[A-Za-z]\w*")  # Libraries name their own ops.
    found = {name: private.findall(text) for name, text in sources("hal", "ops", "backends").items()}
    assert [name for name, uses in found.items() if uses] == ["hal/compat.py"]


@pytest.mark.parametrize("op", ops.names())
def test_an_op_has_one_family_everywhere(op):
    family = family_of(op)
    assert (ROOT / "tests" / family / "test_values.py").exists()
    for backend in {kernel.backend.name for kernel in discovery.declared_for(op)}:
        folder = ROOT / "backends" / backend
        assert (folder / family).is_dir() or (folder / f"{family}.py").exists()
    launchers = [path for kernel in discovery.kernels_of(registry[op]) for path in kernel.needs.get("launcher", ())]
    assert {path.split(".")[2] for path in launchers} == {family}


def test_a_kernel_is_declared_in_its_ops_family_since_a_call_imports_no_other():
    declaration = re.compile(r'(?:declare\w*|\.kernel)\(\s*(?:backend,\s*)?"(\w+)"')
    found = {(name, op) for name, text in sources("backends").items() for op in declaration.findall(text)}
    found = {(name, op) for name, op in found if op in registry and "/common/" not in name}
    assert len(found) > 50
    assert [(name, op) for name, op in found if name.split("/")[2].removesuffix(".py") != family_of(op)] == []


def test_a_profiler_shows_our_kernels_under_their_ops_names():
    cuda = "".join(sources("backends", pattern="*.cu").values())
    entries = re.findall(r"__global__ void[^{;]*?\s([\w#]+)\([\s\\]*(?:const|Half|\w+_TENSORS)", cuda)
    assert len(entries) == cuda.count("__global__")
    for text in sources("backends").values():
        calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
        entries += [call.args[0].id for call in calls if getattr(call.func, "id", "") == "Launch"]
    assert [name for name in entries if not name.startswith("hal_") and name != "kernel"] == []


@pytest.mark.parametrize(("platform", "expected"), [("", []), ("rocm:gfx942", ["portable", "rocm"])])
def test_a_call_loads_only_the_present_platforms_kernels(platform, expected):
    source = """
        import json, sys, torch, ops
        ops.rms_norm(torch.ones(2, 8))
        assert not [name for name in sys.modules if name.startswith("backends.") and name.endswith(".attention")]
        norms = (name for name in sys.modules if name.startswith("backends.") and name.endswith(".norm"))
        print(json.dumps(sorted(name.split(".")[1] for name in norms)))
    """
    loaded = script(source, forked=True, HAL_SIMULATE=platform, HAL_DISABLE="triton")
    assert [name for name in loaded if name != "common"] == expected
