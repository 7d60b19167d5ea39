"""What kind of machine a device is."""

import contextlib
import functools
import os
import platform as host
import re
from dataclasses import dataclass
from typing import Any

import torch

from hal.errors import ArgumentError

HYGON_ARCHS = frozenset({"gfx926", "gfx928", "gfx92a", "gfx936", "gfx938", "gfx946"})

_KIB = 1024
_SHARED_MEMORY = {"sm80": 163, "sm90": 227, "sm100": 227, "sm103": 227, "gfx950": 160}
_ARCH_PATTERNS = {"nvidia": r"sm\d{2,3}", "rocm": r"gfx[0-9a-f]{3,4}", "hcu": r"gfx[0-9a-f]{3,4}"}


@dataclass(frozen=True)
class Platform:
    """The value that kernels are gated on. `cores` counts multiprocessors or compute units."""

    vendor: str
    arch: str
    name: str = ""
    simulated: bool = False
    cores: int = 8

    @property
    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fnuz if (self.vendor, self.arch) == ("rocm", "gfx942") else torch.float8_e4m3fn

    @property
    def shared_memory(self) -> int:
        """Bytes that one block of threads may use."""
        return _SHARED_MEMORY.get(self.arch, 99 if self.arch.startswith("sm") and self.arch != "sm75" else 64) * _KIB

    def __str__(self) -> str:
        detail = "simulated" if self.simulated else self.name
        return f"{self.vendor}:{self.arch}" + (f" ({detail})" if detail else "")


def parse_simulation(text: str) -> Platform:
    vendor, _, arch = "".join(text.lower().split()).partition(":")
    arch = arch.partition(":")[0]
    if not re.fullmatch(_ARCH_PATTERNS.get(vendor, "(?!)"), arch):
        raise ArgumentError(
            f"cannot simulate {text!r}: expected VENDOR:ARCH with a vendor of nvidia, rocm or hcu, "
            "such as nvidia:sm90, rocm:gfx942 or hcu:gfx936"
        )
    if vendor == "rocm" and arch in HYGON_ARCHS:
        raise ArgumentError(f"cannot simulate {text!r}: {arch} is Hygon's, so write hcu:{arch}")
    return Platform(vendor, arch, simulated=True)


@functools.cache
def simulation() -> Platform | None:
    text = os.environ.get("HAL_SIMULATE", "").strip()
    return parse_simulation(text) if text else None


def identify_gpu(properties: Any) -> Platform:
    if torch.version.hip is None:
        vendor, arch = "nvidia", f"sm{properties.major}{properties.minor}"
    else:
        arch = properties.gcnArchName.partition(":")[0]
        vendor = "hcu" if arch in HYGON_ARCHS or hasattr(torch, "__hcu_version__") else "rocm"
    return Platform(vendor, arch, properties.name, cores=properties.multi_processor_count)


@functools.cache
def platform_of(device: torch.device) -> Platform:
    if device.type == "cuda":
        return identify_gpu(torch.cuda.get_device_properties(device))
    if device.type == "cpu":
        return simulation() or Platform("cpu", host.machine(), torch.backends.cpu.get_cpu_capability())
    return Platform(device.type, "unknown")


def resolve_device(device: torch.device | str | int | None = None) -> torch.device:
    """The device as its tensors report it. The default is the current GPU, or the CPU if there is none."""
    if device is None:
        device = "cuda" if simulation() is None and torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device: expected a torch device, got {device!r}") from error
    if device.type != "cuda":
        return torch.device("cpu") if device.type == "cpu" else device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ArgumentError(f"device: expected one of this machine's {count} GPUs or the CPU, got {device}")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    with on_device(device):
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def reset() -> None:
    simulation.cache_clear()
    platform_of.cache_clear()
