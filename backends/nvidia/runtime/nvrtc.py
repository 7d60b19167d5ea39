"""CUDA C++ compiled for Hopper at run time, and launched with PDL unless the policy turns that off."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver

from backends.common.launch import Target
from hal.base import storage
from hal.compat import current_raw_stream

WHOLE_SM, HALF_AN_SM = 227 * 1024, 113 * 1024
"""The shared memory of a block that has an SM to itself, and of one of two."""
_SCALAR_TYPES = {"i": ctypes.c_int, "q": ctypes.c_longlong, "f": ctypes.c_float}


def checked(status: Any, *results: Any) -> Any:
    if status:
        raise RuntimeError(f"CUDA call failed with {status.name}")
    return results[0] if results else None


def _headers(source: Path) -> list[Path]:
    return sorted([*Path(__file__).parent.glob("*.cuh"), *source.parent.glob("*.cuh")])


def cubin(source: Path, **defines: int) -> bytes:
    """Compiled once on a machine, and then kept on disk."""
    texts = [path.read_bytes() for path in (Path(__file__), source, *_headers(source))]
    key = repr((torch.version.cuda, defines, texts)).encode()
    return storage.kept("cubins", key, lambda: compile_source(source, **defines)[0])


def compile_source(source: Path, *flags: str, **defines: int) -> tuple[bytes, str]:
    """The cubin, and the compiler's log. It may include the headers beside it and beside this file."""
    from cuda.bindings import nvrtc  # Only now: it slows a start that finds its cubins on disk.

    macros = (f"-D{key}={int(value)}" for key, value in defines.items())
    options = ["-arch=sm_90a", "-std=c++17", "-default-device", *flags, *macros]
    headers = _headers(source)
    texts, names = [header.read_bytes() for header in headers], [header.name.encode() for header in headers]
    program = checked(*nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), len(headers), texts, names))
    try:
        has_failed = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]
        log = bytes(checked(*nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, log)
        if has_failed:
            raise RuntimeError(f"NVRTC could not compile {source.name}: {log.decode(errors='replace')}")
        binary = bytes(checked(*nvrtc.nvrtcGetCUBINSize(program)))
        checked(*nvrtc.nvrtcGetCUBIN(program, binary))
        return binary, log.decode(errors="replace")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def blocks_per_cluster(clusters: int, num_sms: int) -> int:
    """The blocks that each may have, an SM to a block. Only clusters of up to two can fill every SM."""
    return max(num_sms * 3 // 4 // clusters, min(num_sms // clusters, 2))


class Module:
    """One source file built with these macros, for one GPU. It runs in whichever context the caller has."""

    def __init__(self, source: Path, device: torch.device, **defines: int) -> None:
        self.device, self.uses_pdl = device.index, defines["USE_PDL"]
        self.gpu, self._binary = checked(*driver.cuDeviceGet(self.device)), cubin(source, **defines)
        self.ensure_context()
        self.handle = checked(*driver.cuLibraryLoadData(self._binary, [], [], 0, [], [], 0))

    def ensure_context(self) -> None:
        """A thread has none until its first call into the CUDA runtime. One that it has, such as a green one, stays."""
        if not int(checked(*driver.cuCtxGetCurrent())):
            checked(*driver.cuCtxSetCurrent(checked(*driver.cuDevicePrimaryCtxRetain(self.gpu))))


# Never unloaded, since a captured graph may still run them.
_module = functools.cache(Module)


def load(target: Target, launcher_file: str, device: torch.device, **defines: int) -> Module:
    """The .cu file that has the launcher's name."""
    return _module(Path(launcher_file).with_suffix(".cu"), device, USE_PDL=target.pdl, **defines)


class Launch:
    """A kernel with its grid and scalars. Its parameters are any tensor maps, the tensors, then the scalars.

    `types` has a letter for each scalar: i for int, q for long long, f for float.
    """

    def __init__(
        self, module: Module, kernel: str, blocks: int, threads: int, types: str, *scalars: float, shared: int = 0
    ) -> None:
        self._module, self._shape = module, (blocks, threads, shared)
        self._scalars = tuple(float(v) if kind == "f" else int(v) for kind, v in zip(types, scalars, strict=True))
        self._scalar_types = tuple(_SCALAR_TYPES[kind] for kind in types)
        module.ensure_context()
        handle = checked(*driver.cuLibraryGetKernel(module.handle, kernel.encode()))
        if shared:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(*driver.cuKernelSetAttribute(limit, shared, handle, module.gpu))
        checked(*driver.cuKernelGetFunction(handle))  # Loads it now, rather than in a launch that is being captured.
        self._function = driver.CUfunction(int(handle))  # A launch takes a CUkernel in its place.
        self._last: tuple[int | None, Any] = None, None

    def _config(self, stream: int) -> Any:
        attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = int(self._module.uses_pdl)
        config.gridDimX, config.blockDimX, config.sharedMemBytes = self._shape
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream, config.attrs, config.numAttrs = driver.CUstream(stream), [attribute], 1
        return config

    def __call__(self, *tensors: torch.Tensor | None, maps: tuple[Any, ...] = ()) -> None:
        stream = current_raw_stream(self._module.device)
        last_stream, config = self._last
        if stream != last_stream:
            config = self._config(stream)
            self._last = stream, config
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        types = (None,) * len(maps) + (ctypes.c_void_p,) * len(pointers) + self._scalar_types
        parameters = (*maps, *pointers, *self._scalars), types
        if driver.cuLaunchKernelEx(config, self._function, parameters, 0)[0]:
            self._module.ensure_context()  # Any other error comes again.
            checked(*driver.cuLaunchKernelEx(config, self._function, parameters, 0))
