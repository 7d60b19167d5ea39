"""The launch for logits.cu."""

from typing import NamedTuple

from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2
from backends.nvidia.indexer import prefill
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.tma import tensor_maps

_TILE = prefill.TILE
_SHARE_KEYS_FROM = 512  # Rows. Fewer are more likely a decode step, whose rows have no page in common.
_MOST_SHORT_SCORES = 2**17  # Blocks then have few tiles, and leave room for the next kernel's.


class Tiling(NamedTuple):
    blocks: int
    """On an SM."""
    stages: int
    shares_keys: bool
    """Whether prefill.cu serves the call, with the same bits."""


def launcher(target: Target, q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor) -> Run:
    (rows, heads, head_dim), (pages, page_size, _), table_width = q.shape, k_cache.shape, page_table.shape[1]
    width, columns = table_width * page_size, max(ceil_pow2(heads), 8)
    if not width:
        return lambda *_: None
    is_short = ceil_pow2(rows) * ceil_pow2(width) <= _MOST_SHORT_SCORES
    blocks, stages = (6, 3) if rows > 64 else (3, 3) if is_short else (4, 5)
    tiling = target.tiling(Tiling(blocks=blocks, stages=stages, shares_keys=rows >= _SHARE_KEYS_FROM))
    keys = k_cache.as_strided((pages, page_size, head_dim), (k_cache.stride(0), head_dim, 1))
    if tiling.shares_keys:
        return prefill.paged(target, q, keys, width)
    splits = prefill.best_splits(rows, width // _TILE, tiling.blocks * target.platform.num_sms, start=8)
    shared = cdiv(128 + columns * head_dim + tiling.stages * _TILE * (head_dim + 4), 1024) * 1024
    module = nvrtc.load(
        target,
        __file__,
        q.device,
        HEADS=heads,
        WGMMA_N=columns,
        PAGE_SIZE=page_size,
        STAGES=tiling.stages,
        SHARED_BYTES=shared,
    )
    scalars = k_cache.stride(0), table_width, pages - 1, splits
    launch = nvrtc.Launch(module, "hal_indexer_logits_paged_sm90", rows * splits, 160, "qiii", *scalars, shared=shared)
    map_of_q, map_of_keys = tensor_maps(q, columns, module), tensor_maps(keys, _TILE, module)

    def run(q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor, out: Tensor) -> None:
        maps = map_of_q(q.data_ptr()), map_of_keys(k_cache.data_ptr())
        launch(weights, k_cache, page_table, seq_lens, out, maps=maps)

    return run
