"""A layer's paged caches. The caller owns them, and may lay them out in any allocation."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hal import ArgumentError
from ops.attention.cache import PACKED_BYTES, VALUE_BYTES
from ops.deepseek_v4.config import INDEXED_RATIO, Config
from ops.deepseek_v4.tensors import compressor_width
from ops.indexer.logits import SCALE_BYTES


class Pages(NamedTuple):
    pages: int
    page_size: int


class CompressorCaches(NamedTuple):
    state: Tensor
    entries: Tensor


@dataclass(frozen=True)
class LayerCaches:
    window: Tensor
    compressor: CompressorCaches | None = None
    indexer: CompressorCaches | None = None
    window_fp8_dtype: torch.dtype = torch.float8_e4m3fn
    compressed_fp8_dtype: torch.dtype = torch.float8_e4m3fn

    @classmethod
    def allocate(
        cls,
        config: Config,
        ratio: int,
        device: torch.device,
        window: Pages,
        state: Pages | None = None,
        entries: Pages | None = None,
        *,
        packed: bool = True,
    ) -> "LayerCaches":
        """A layer with a compressor needs `state` and `entries`. Unless `packed`, attention's caches are bf16."""

        def for_attention(size: Pages) -> Tensor:
            if not packed:
                return torch.zeros(*size, config.head_dim, dtype=torch.bfloat16, device=device)
            page_bytes = size.page_size * PACKED_BYTES
            stride = -(-page_bytes // VALUE_BYTES) * VALUE_BYTES  # FlashMLA on Blackwell takes no other.
            memory = torch.zeros(size.pages, stride, dtype=torch.uint8, device=device)
            return memory[:, :page_bytes].unflatten(1, (size.page_size, PACKED_BYTES))

        def with_state(cache: Tensor, head_dim: int) -> CompressorCaches:
            assert state is not None
            return CompressorCaches(torch.zeros(*state, 2 * compressor_width(ratio, head_dim), device=device), cache)

        if not ratio:
            return cls(for_attention(window))
        if state is None or entries is None:
            raise ArgumentError(f"a layer of ratio {ratio} needs pages for its state and its entries")
        compressor = with_state(for_attention(entries), config.head_dim)
        if ratio != INDEXED_RATIO:
            return cls(for_attention(window), compressor)
        keys = torch.zeros(*entries, config.index_head_dim + SCALE_BYTES, dtype=torch.uint8, device=device)
        return cls(for_attention(window), compressor, with_state(keys, config.index_head_dim))
