"""The sliding window as lists of slots, as an entry of transformers' mask registry."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface, DeepseekV4Config
from transformers.masking_utils import eager_mask, prepare_padding_mask

from hal.errors import ArgumentError
from ops.integrations.transformers._routed import IMPLEMENTATION
from ops.integrations.transformers._v4.pages import PAGE_SIZE, page_count


@dataclass(frozen=True)
class Window:
    """Takes the place of the attention mask."""

    slots: Tensor
    """i32 [B * S, window]: where each query's keys lie once they are paged, or -1."""
    keys: int
    """How many keys each request is taken to have."""
    dense: Callable[[], Tensor]
    """Builds the mask that eager attention takes."""

    def to(self, device: torch.device | str | int | None, non_blocking: bool = False) -> "Window":
        """A device map's hook calls this, as it does for a tensor."""
        return replace(self, slots=self.slots.to(device, non_blocking=non_blocking))


def window_mask(**request: Any) -> Window | Tensor:
    config = request["config"]
    if not isinstance(config, DeepseekV4Config):
        raise ArgumentError(f"the attention {IMPLEMENTATION!r} serves DeepSeek-V4 only, not {config.model_type}")
    if request.get("use_vmap") or request.get("local_size") is None or not getattr(config, "is_causal", True):
        return eager_mask(**request)  # These may show keys outside the causal window.
    return Window(_slots(**request), request["kv_length"], functools.partial(eager_mask, **request))


def _slots(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None,
    local_size: int,
    device: torch.device,
    **_: Any,
) -> Tensor:
    """Asks the mask function about the window's band alone, so the cost is linear in the length."""
    requests = torch.arange(batch_size, device=device).view(-1, 1, 1)
    queries = (torch.arange(q_length, device=device) + q_offset).view(1, -1, 1)
    band = queries + torch.arange(1 - local_size, 1, device=device)
    keys = band.clamp(kv_offset, kv_offset + kv_length - 1)
    is_seen = (keys == band) & mask_function(requests, 0, queries, keys)
    if (is_token := prepare_padding_mask(attention_mask, kv_length, kv_offset)) is not None:
        is_seen = is_seen & is_token[requests, keys]
    slots = torch.add(keys - kv_offset, requests, alpha=page_count(kv_length) * PAGE_SIZE)
    return slots.int().masked_fill_(~is_seen, -1).flatten(0, 1)


AttentionMaskInterface.register(IMPLEMENTATION, window_mask)
