"""A rank's share of vLLM's weights, under the checkpoint's names, for the loader that joins and packs them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from ops.deepseek_v4.config import BLOCK, Config
from ops.deepseek_v4.loading import Loader

_NOT_IN_VLLMS_CONFIG = {
    "compress_ratios": (),
    "num_hash_layers": 0,
    "rope_scaling": None,
    "rope_theta": 0.0,
    "eos_token_id": (),
}
"""vLLM's modules have settled these already, and no sublayer reads them."""


class Share(dict[str, Tensor]):
    def __init__(self, config: Any) -> None:
        given = config.model_config.hf_config
        names = [field.name for field in dataclasses.fields(Config) if field.name not in _NOT_IN_VLLMS_CONFIG]
        settings = {name: getattr(given, name, None) for name in names} | _NOT_IN_VLLMS_CONFIG
        settings["o_groups"] = given.o_groups // config.parallel_config.tensor_parallel_size
        settings["expert_dtype"] = getattr(given, "expert_dtype", "fp4")
        self.config = Config(**settings)  # type: ignore[arg-type]
        scheduler = config.scheduler_config
        self._rows = sorted({1, scheduler.max_num_seqs, scheduler.max_num_batched_tokens})

    def add(self, names: str, weight: Tensor, scale: Tensor | None = None, first: int | None = None) -> None:
        """vLLM joins two weights by their rows: into halves, unless the first has `first` rows."""
        parts = names.split()
        cuts = [first or len(weight) // 2][: len(parts) - 1]
        self.update(zip((f"{name}.weight" for name in parts), weight.data.tensor_split(cuts), strict=True))
        if scale is not None:
            scale_cuts = cuts if len(scale) == len(weight) else [cut // BLOCK for cut in cuts]
            scale = scale.data.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale.data
            self.update(zip((f"{name}.scale" for name in parts), scale.tensor_split(scale_cuts), strict=True))

    def add_linear(self, names: str, linear: Any, first: int | None = None) -> None:
        self.add(names, linear.weight, getattr(linear, "weight_scale_inv", None), first)

    def loader(self, device: torch.device) -> Loader:
        return Loader(self, device, rank=0, ranks=1, rows=self._rows, fp8=True)


def release(stock: nn.Module) -> None:
    """vLLM's registries keep the module alive, for its caches' sake, but its weights must go."""
    for parameter in stock.parameters():
        parameter.data = parameter.data.new_empty(0)
