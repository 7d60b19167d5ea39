"""Everything a verdict depends on, as one key. Imports no library."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from hal.backend import Kernel, library_of
from hal.definition import registry
from hal.platforms import Platform
from hal.probe.symbols import Homes

_TOOLCHAIN_VARIABLES = (
    *("CC", "CXX", "CUDA_HOME", "CUDA_PATH", "ROCM_HOME", "ROCM_PATH", "HIP_PATH", "GPU_ARCHS"),
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "TRITON_INTERPRET", "TRITON_PTXAS_PATH"),
)
_COMPILERS = ("cc", "gcc", "g++", "clang", "nvcc", "hipcc", "ninja")
_DRIVER_FILES = ("/proc/driver/nvidia/version", "/sys/module/amdgpu/version", "/sys/module/hycu/version")
# Headers are many and change only with their package; a library's JIT writes into "build".
_SKIPPED_FOLDERS = frozenset({"__pycache__", "build", "include", "cutlass", "cccl", "cubins"})


def _stamp(path: str | None) -> str:
    try:
        status = os.stat(path or "")
    except OSError:
        return ""
    return f"{path} {status.st_size} {status.st_mtime_ns}"


def _files_under(root: str) -> Iterator[str]:
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - _SKIPPED_FOLDERS)
        builds_here = os.path.basename(folder) == "jit"
        for name in sorted(files):
            if name.endswith(".py") or (".so" in name and not builds_here):
                yield os.path.join(folder, name)


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _package(name: str) -> str:
    if name == "torch":  # Too many files to walk at each start.
        return f"{torch.__version__} {_stamp(torch.__file__)} {_stamp(torch._C.__file__)}"
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return ""
    files = [file for root in spec.submodule_search_locations or () for file in _files_under(root)]
    return _digest([_stamp(file) for file in files or [spec.origin or ""]])


def _installed_distributions() -> list[str]:
    """A library also breaks, or mends, when one of its dependencies changes."""
    names: set[str] = set()
    for folder in sys.path:
        with contextlib.suppress(OSError, TypeError):
            names.update(name for name in os.listdir(folder or ".") if name.endswith(".dist-info"))
    return sorted(names)


def _driver(platform: Platform) -> list[str]:
    found = []
    for path in _DRIVER_FILES:
        with contextlib.suppress(OSError):
            found.append(Path(path).read_text(errors="replace"))
    if platform.vendor == "nvidia" and not platform.simulated:
        with contextlib.suppress(OSError):
            version = ctypes.c_int()
            ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
            found.append(str(version.value))
    return found


@functools.cache
def _machine(platform: Platform) -> str:
    variables = {name: os.environ.get(name, "") for name in _TOOLCHAIN_VARIABLES}
    roots = (*filter(None, variables.values()), "/usr/local/cuda", "/opt/rocm", "/opt/dtk")
    toolchain = [_stamp(shutil.which(compiler)) for compiler in _COMPILERS]
    toolchain += [_stamp(f"{root}/bin/{compiler}") for root in roots for compiler in ("nvcc", "hipcc")]
    packages = [_package(name) for name in ("torch", "triton", "hal")]
    system = sys.version, _stamp("/etc/ld.so.cache"), _installed_distributions()
    return _digest((platform, _driver(platform), variables, toolchain, packages, system))


def key(kernel: Kernel, homes: Homes, platform: Platform) -> str:
    functions = kernel.function, kernel.accepts, registry[kernel.op].reference
    code = {library_of(getattr(function, "__module__", None) or "hal") for function in functions}
    packages = [_package(name) for name in sorted({*code, *kernel.libraries})]
    return _digest((_machine(platform), kernel.op, kernel.id, kernel.needs, homes, packages))


def reset() -> None:
    _package.cache_clear()
    _machine.cache_clear()
