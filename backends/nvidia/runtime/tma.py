"""What TMA needs to know of a tensor."""

import functools
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver
from torch import Tensor

from backends.nvidia.runtime.nvrtc import Module, checked


@functools.lru_cache(maxsize=4096)  # Encoding takes longer than a launch, and addresses recur.
def _encoded(
    module: Module, sizes: tuple[int, ...], strides: tuple[int, ...], box_rows: int, plain_bytes: int, address: int
) -> Any:
    swizzle = driver.CUtensorMapSwizzle
    module.ensure_context()
    return checked(
        *driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            3,
            address,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride) for stride in strides],
            [driver.cuuint32_t(size) for size in (plain_bytes or 128, box_rows, 1)],
            [driver.cuuint32_t(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle.CU_TENSOR_MAP_SWIZZLE_NONE if plain_bytes else swizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def tensor_maps(like: Tensor, box_rows: int, module: Module, *, plain_bytes: int = 0) -> Callable[[int], Any]:
    """For tensors [groups, rows, columns] laid out like this one, by address.

    A box is 128 bytes wide and swizzled, or `plain_bytes` wide and not.
    """
    (groups, rows, columns), size = like.shape, like.element_size()
    row_stride = (like.stride(1) if rows > 1 else columns) * size
    strides = row_stride, like.stride(0) * size if groups > 1 else rows * row_stride
    return functools.partial(_encoded, module, (columns * size, rows, groups), strides, box_rows, plain_bytes)
