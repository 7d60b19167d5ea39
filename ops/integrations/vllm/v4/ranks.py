"""The sum of a sublayer's output over the tensor-parallel ranks."""

import functools

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from hal.selection import policies


def summed(x: Tensor) -> Tensor:
    """An all-reduce of more than two ranks adds them in an order that depends on the size of the batch."""
    group = get_tp_group()
    if group.world_size <= 2 or policies.current().determinism != "batch":
        return group.all_reduce(x)
    first, *others = group.all_gather(x[None], 0)
    return functools.reduce(torch.add, others, first.float()).to(x.dtype)
