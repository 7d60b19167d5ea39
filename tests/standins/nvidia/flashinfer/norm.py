import torch
from standin_kit import rows
from standin_kit.library import require, require_dtype, require_shape
from standin_kit.memory import strided_rows

from ._library import library


def _rows_of(weight, ranks, **tensors):
    """The kernels take a stride for each leading dimension, and move the widest vectors that divide a row."""
    first = next(iter(tensors.values()))
    require(first.dtype in rows.HALF_DTYPES, f"failed to dispatch data type {first.dtype}")
    require(first.dim() in ranks, f"input must have one of the ranks {ranks}")
    require_dtype(first.dtype, weight=weight, **tensors)
    require_shape("weight", weight, first.shape[-1:])
    for name, tensor in {"weight": weight, **tensors}.items():
        require(tensor.stride(-1) == 1, f"{name} must be contiguous at the last dimension")
    for name, tensor in tensors.items():
        require_shape(name, tensor, first.shape)
    is_vectorised = first.dim() == 2 and first.shape[1] % 8 == 0
    return [strided_rows(tensor) if is_vectorised else tensor for tensor in tensors.values()]


@library.function
def rmsnorm(input, weight, eps=1e-6, out=None, enable_pdl=None):
    out = torch.empty_like(input) if out is None else out
    source, target = _rows_of(weight, (2, 3), input=input, out=out)
    target.copy_(rows.rms_norm(source, weight, eps))
    return out


@library.function
def fused_add_rmsnorm(input, residual, weight, eps=1e-6, enable_pdl=None):
    rows.add_rms_norm_in_place(*_rows_of(weight, (2,), input=input, residual=residual), weight, eps)


library.hide_missing(globals())
