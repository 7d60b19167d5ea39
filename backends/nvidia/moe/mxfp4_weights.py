"""One GEMM's MXFP4 weights, as they are or packed in tiles."""

from collections.abc import Callable
from typing import Any

import torch

from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.tma import tensor_maps
from hal import PackedWeight


class Weights:
    def __init__(self, like: Any, *, is_down: bool) -> None:
        self.experts, self.rows, row_bytes = like.shape
        self.is_down, self.device, self.K = is_down, like.device, 2 * row_bytes
        self.is_tiled = isinstance(like, PackedWeight)
        self.defines = {"IS_DOWN": is_down, "N": self.rows // (2 - is_down), "K": self.K}
        self._stored = torch.empty(like.shape, dtype=torch.uint8, device="meta")
        self._stored = self._stored.view(self.experts, -1, 128) if self.is_tiled else self._stored

    def passed_to(
        self, launch: nvrtc.Launch, module: nvrtc.Module, box_rows: int, plain_bytes: int = 0
    ) -> Callable[..., None]:
        """The launch, taking the weights first and passing them as a tensor map."""
        map_of = tensor_maps(self._stored, box_rows, module, plain_bytes=plain_bytes)
        return lambda weights, *tensors: launch(*tensors, maps=(map_of(weights.data.data_ptr()),))
