"""The errors that hal raises, and how it reads those of others."""

import re

import torch

from hal.logs import plain


class HalError(Exception):
    """Base of every error that hal raises."""


class ArgumentError(HalError, ValueError):
    """An argument or a setting is not what was expected."""


class UnknownOp(HalError, LookupError):
    """No op has this name."""


class NoKernel(HalError, RuntimeError):
    """No kernel may serve this call; the message gives each one's reason."""


class UnknownKernel(NoKernel, ArgumentError):
    """A setting names a kernel that no backend declares."""


class PlanError(HalError, ValueError):
    """A plan file cannot be read or written."""


_OUT_OF_MEMORY = re.compile(r"out of memory|OUT_OF_MEMORY|OutOfMemory|ALLOC_FAILED|can(no|')t allocate memory", re.I)
# After one of these, every later call in the process fails too.
_STICKY_GPU_FAULT = re.compile(
    r"illegal (memory access|instruction|address)|device-side assert|misaligned address|launch failure"
    r"|launch timed out|ECC error|hardware stack error|invalid program counter|memory access fault"
    r"|CUDA_ERROR_(ILLEGAL_|LAUNCH_FAILED|ASSERT|MISALIGNED)",
    re.I,
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def must_propagate(error: BaseException) -> bool:
    """Whether the error is about the machine's state, so that another kernel is no remedy."""
    return is_out_of_memory(error) or bool(_STICKY_GPU_FAULT.search(str(error)))


def describe(error: BaseException) -> str:
    return plain(f"{type(error).__name__}: {error}")
