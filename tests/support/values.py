"""For the tests that hold every kernel to values worked out by hand."""

import torch

from hal.op.registry import registry
from tests.support.helpers import each_kernel, run

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def ints(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def from_each_kernel(op, *args, **kwargs):
    call = registry[op].call(*args, **kwargs)
    return [run(call) for _ in each_kernel(call)]


def codes(fp8):
    return fp8.view(torch.uint8).tolist()


def sylvester(size):
    """The orthonormal Hadamard matrix."""
    return torch.tensor([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]).double() / size**0.5
