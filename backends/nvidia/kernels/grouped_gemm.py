"""Launches for grouped_gemm.cu."""

import torch
from torch import Tensor

from backends._planning import Run, Target, allocator, block_gemm_plans, cdiv, clamp
from backends.nvidia.kernels import nvrtc
from backends.nvidia.kernels.tensor_map import tensor_maps

_SHARED_BYTES = 227 * 1024
_MOST_GROUPS = 2047
_HALF_ROWS, _TILE_ROWS, _TILE_COLUMNS = 64, 128, 256


def _plan(target: Target, a: Tensor, b: Tensor, offsets: Tensor | None, out_dtype: torch.dtype) -> Run:
    rows, (groups, columns, depth) = len(a), b.shape
    module = nvrtc.load(
        "grouped_gemm.cu",
        a.device,
        N=columns,
        K_BYTES=depth * a.element_size(),
        IS_SCALED=a.element_size() == 1,
        IS_FP16=out_dtype == torch.float16,
        MOST_GROUPS=_MOST_GROUPS,
        SHARED_BYTES=_SHARED_BYTES,
    )
    most_tiles = (rows // _TILE_ROWS + min(groups, rows)) * cdiv(columns, _TILE_COLUMNS)
    scalars = rows, groups, offsets is not None and offsets.dtype == torch.int64
    blocks = clamp(most_tiles, 1, target.platform.cores)
    launch = nvrtc.Launch(module, "multiply", blocks, 384, "iii", *scalars, shared=_SHARED_BYTES)
    map_of_a, map_of_b = tensor_maps(a[None], _HALF_ROWS, module), tensor_maps(b, _TILE_COLUMNS, module)
    # Groups end in tiles of half the height. Among many, a counter shares the work better than turns do.
    is_uneven = groups > 1 and rows >= _HALF_ROWS * groups and most_tiles > 8 * blocks
    new_out = allocator(a.device, out_dtype, rows, columns)

    def run(a: Tensor, b: Tensor, offsets: Tensor | None, a_scale: Tensor | None, b_scale: Tensor | None) -> Tensor:
        out = new_out()
        taken = a.new_zeros(1, dtype=torch.int32) if is_uneven else None
        launch(a_scale, b_scale, offsets, taken, out, maps=(map_of_a(a.data_ptr()), map_of_b(b.data_ptr())))
        return out

    return run


plan_dense, plan_grouped = block_gemm_plans(_plan)
