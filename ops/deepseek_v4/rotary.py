"""The table of cosines and sines that the ops take."""

import math

import torch
from torch import Tensor

from ops.deepseek_v4.config import Config


def rotary_table(config: Config, is_compressed: bool, length: int) -> Tensor:
    """Layers with a compressor have their own base, and YaRN without its magnitude scale.

    Angles are in fp32, as in training, and from the CPU, so that every device has the same table.
    """
    theta, width = config.compress_rope_theta if is_compressed else config.rope_theta, config.qk_rope_head_dim
    pairs = torch.arange(width // 2, dtype=torch.float32, device="cpu")
    frequencies = 1 / theta ** (2 * pairs / width)
    if is_compressed and (yarn := config.rope_scaling):

        def pair_that_turns(times: float) -> float:
            return width / 2 * math.log(yarn.original_max_position_embeddings / (2 * math.pi * times), theta)

        first = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
        last = min(math.ceil(pair_that_turns(yarn.beta_slow)), width - 1)
        frequencies = frequencies.lerp(
            frequencies / yarn.factor, ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1)
        )
    angles = torch.arange(length, dtype=torch.float32, device="cpu").outer(frequencies)
    return torch.cat([angles.cos(), angles.sin()], 1)
