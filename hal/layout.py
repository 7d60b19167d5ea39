"""How a tensor lies in memory."""

import torch


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def span(tensor: torch.Tensor) -> int:
    """Elements from the first to the last, gaps included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
