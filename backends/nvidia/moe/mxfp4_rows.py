"""Launches for mxfp4_rows.cu."""

import torch
from torch import Tensor

from backends.common.launch import Target, cdiv, clamp, floor_pow2
from backends.nvidia.runtime import nvrtc

_SORT_THREADS, _QUANTISE_THREADS, _SUM_THREADS = 1024, 256, 128


class Rows:
    def __init__(self, target: Target, x: Tensor, ids: Tensor, is_fp8: bool) -> None:
        defines = {"TOP_K": ids.shape[1], "MOST_EXPERTS": _SORT_THREADS, "IS_SCALED": is_fp8}
        self._module, self._sms = nvrtc.load(target, __file__, x.device, **defines), target.platform.num_sms
        (self._tokens, self._width), self._pairs, self._has_wide_ids = x.shape, ids.numel(), ids.dtype == torch.int64

    def sort(self, experts: int, most_rows: int) -> nvrtc.Launch:
        """It cuts each expert's rows into groups of at most `most_rows`."""
        sorters = floor_pow2(clamp(self._pairs // 2048, 1, 16))
        blocks = sorters + clamp(cdiv(self._tokens * self._width, 4096), 1, self._sms - sorters)
        scalars = self._width, self._pairs, experts, most_rows, sorters, self._has_wide_ids
        return nvrtc.Launch(self._module, "hal_fused_moe_sort_sm90", blocks, _SORT_THREADS, "iiiiii", *scalars)

    def quantise(self, groups: int, width: int) -> nvrtc.Launch:
        return nvrtc.Launch(self._module, "hal_fused_moe_quantise_sm90", groups, _QUANTISE_THREADS, "i", width)

    def sum(self) -> nvrtc.Launch:
        vectors = self._width // 8
        each = cdiv(vectors, _SUM_THREADS)
        blocks = self._tokens * each
        return nvrtc.Launch(self._module, "hal_fused_moe_sum_sm90", blocks, _SUM_THREADS, "ii", vectors, each)
