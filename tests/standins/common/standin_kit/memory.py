"""Tensors as a native kernel sees them: an address, and whatever layout the kernel assumes."""

import math

import torch

from .library import abort_unless

_VECTOR_BYTES = 16


def view_at(tensor, shape, dtype=None, *, row_stride=None, skip=0, alignment=1):
    """View the memory at `tensor`'s address (plus `skip` elements) as dense rows of `shape`.

    The tensor's own shape, strides and dtype are ignored, so a wrong layout reads and writes the wrong
    elements. Leaving the allocation, or breaking `alignment` (in bytes), aborts.
    """
    dtype = dtype or tensor.dtype
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if row_stride is not None and shape[0] > 1:
        strides[0] = row_stride
        abort_unless(row_stride * dtype.itemsize % alignment == 0, "misaligned row stride")
    first_byte = tensor.storage_offset() * tensor.element_size() + skip * dtype.itemsize
    abort_unless(tensor.data_ptr() % max(alignment, dtype.itemsize) == 0, "misaligned address")
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = tensor.untyped_storage()
    abort_unless(
        min(shape) > 0 and 0 <= first_byte <= storage.nbytes() - span * dtype.itemsize,
        f"illegal memory access: {tuple(shape)} at a tensor of shape {tuple(tensor.shape)}",
    )
    return torch.empty(0, dtype=dtype).set_(storage, first_byte // dtype.itemsize, shape, strides)


def vectors_at(tensor, shape, dtype=None, *, row_stride=None):
    """`view_at` for memory that the kernel moves in 16-byte vectors."""
    return view_at(tensor, shape, dtype, row_stride=row_stride, alignment=_VECTOR_BYTES)


def strided_rows(tensor, dtype=None, shape=None):
    """`vectors_at` for a kernel that is told the first stride and assumes the others."""
    return vectors_at(tensor, shape or tensor.shape, dtype, row_stride=tensor.stride(0))


def row_start(tensor, row, length, dtype=None):
    """The first `length` elements from the start of a row, running on into the next rows if need be."""
    return view_at(tensor, (length,), dtype, skip=row * tensor.stride(0))


def is_vector_aligned(tensor):
    """The rule for tensor maps: the address and every outer stride are multiples of 16 bytes."""
    outer_strides = [
        stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and stride != 1
    ]
    byte_offsets = [tensor.data_ptr(), *(stride * tensor.element_size() for stride in outer_strides)]
    return all(offset % _VECTOR_BYTES == 0 for offset in byte_offsets)


def overlap(first, second):
    """Whether two dense tensors share any byte."""
    return first.data_ptr() < second.data_ptr() + second.nbytes and second.data_ptr() < first.data_ptr() + first.nbytes


def unwritten(shape, dtype=torch.float32):
    """Fresh memory. NaN, so that a caller who reads it cannot pass by luck."""
    return torch.full(shape, math.nan, dtype=dtype)
