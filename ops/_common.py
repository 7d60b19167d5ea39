"""What the op families share."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

ACTIVATIONS = (torch.bfloat16, torch.float16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)

FLASH, PRO, V3 = "deepseek-v4-flash", "deepseek-v4-pro", "deepseek-v3"


def widened(tensor: Tensor) -> Tensor:
    """In fp32; or in float64 if it came so, which is how kernels get their yardstick."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def fresh(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy with storage of its own."""
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A result in `dtype`, unless it is the yardstick."""
    return fresh(tensor, tensor.dtype if tensor.dtype == torch.float64 else dtype)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can look at the values without waiting for a device."""
    return tensor.is_cpu and not is_fake(tensor)
