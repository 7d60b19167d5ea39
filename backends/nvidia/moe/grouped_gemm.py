"""Launches for grouped_gemm.cu."""

from typing import Any

import torch
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, clamp
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.nvrtc import WHOLE_SM
from backends.nvidia.runtime.tma import tensor_maps
from ops.moe import result_dtype

_MOST_GROUPS = 2047
_HALF_ROWS, _TILE_ROWS, _TILE_COLUMNS = 64, 128, 256


def launcher(target: Target, a: Tensor, b: Tensor, offsets: Tensor | None, *, out_dtype: Any, **_: Any) -> Run:
    """Without offsets, all rows are one group."""
    rows, (groups, columns, K) = len(a), b.shape
    module = nvrtc.load(
        target,
        __file__,
        a.device,
        N=columns,
        K_BYTES=K * a.element_size(),
        STRETCHES=a.shape[1] // K,
        IS_SCALED=a.element_size() == 1,
        IS_FP16=result_dtype(a, out_dtype) == torch.float16,
        MOST_GROUPS=_MOST_GROUPS,
        SHARED_BYTES=WHOLE_SM,
    )
    most_tiles = (rows // _TILE_ROWS + min(groups, rows)) * cdiv(columns, _TILE_COLUMNS)
    scalars = rows, groups, offsets is not None and offsets.dtype == torch.int64
    blocks = clamp(most_tiles, 1, target.platform.num_sms)
    launch = nvrtc.Launch(module, "hal_grouped_gemm_persistent_sm90", blocks, 384, "iii", *scalars, shared=WHOLE_SM)
    map_of_a, map_of_b = tensor_maps(a[None], _HALF_ROWS, module), tensor_maps(b, _TILE_COLUMNS, module)
    # Groups end in tiles of half the height. Among many, a counter shares the work better than turns do.
    is_uneven = groups > 1 and rows >= _HALF_ROWS * groups and most_tiles > 8 * blocks

    def run(a: Tensor, b: Tensor, offsets: Any, a_scale: Any, b_scale: Any, out: Tensor, zero: Any = None) -> None:
        """An int32 `zero` that it may change spares it the launch that clears one."""
        taken = None if not is_uneven else a.new_zeros(1, dtype=torch.int32) if zero is None else zero
        launch(a_scale, b_scale, offsets, taken, out, maps=(map_of_a(a.data_ptr()), map_of_b(b.data_ptr())))

    return run
