"""The launches for prefill.cu."""

from collections.abc import Callable

from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.tma import tensor_maps

TILE = 64
_ROWS, _STAGES, _THREADS = 8, 10, 640


def best_splits(rows: int, tiles: int, room: int, start: int) -> int:
    """The number with the shortest run of whole waves, where starting a part costs as much as `start` tiles."""
    most = clamp(cdiv(4 * room, rows), 1, tiles)
    return min(range(1, most + 1), key=lambda splits: cdiv(rows * splits, room) * (cdiv(tiles, splits) + start))


def _launch(target: Target, q: Tensor, keys: Tensor, width: int, is_paged: bool) -> Callable[..., None]:
    """`keys` is [pages, page_size, D], or [1, N, D]."""
    (rows, heads, head_dim), (pages, page_size, _), sms = q.shape, keys.shape, target.platform.num_sms
    columns, groups = max(ceil_pow2(heads), 8), cdiv(rows, _ROWS)
    splits = best_splits(groups, cdiv(width, TILE), sms, start=2)
    shared = cdiv(512 + (2 * _ROWS * columns + _STAGES * TILE) * (head_dim + 4), 1024) * 1024
    defines = {"HEADS": heads, "WGMMA_N": 2 * columns, "PAGE_SIZE": page_size * is_paged, "STAGES": _STAGES}
    module = nvrtc.load(target, __file__, q.device, **defines, SHARED_BYTES=shared)
    scalars = keys.stride(0), rows, width, pages if is_paged else page_size, splits
    blocks = min(groups * splits, sms)
    launch = nvrtc.Launch(module, "hal_indexer_logits_prefill_sm90", blocks, _THREADS, "qiiii", *scalars, shared=shared)
    map_of_q, map_of_keys = tensor_maps(q, columns, module), tensor_maps(keys, TILE, module)

    def run(q: Tensor, weights: Tensor, keys: Tensor, *others: Tensor) -> None:
        launch(weights, *others, maps=(map_of_q(q.data_ptr()), map_of_keys(keys.data_ptr())))

    return run


def paged(target: Target, q: Tensor, keys: Tensor, width: int) -> Run:
    launch = _launch(target, q, keys, width, is_paged=True)
    return lambda q, weights, k_cache, *others: launch(q, weights, k_cache, k_cache, *others)


def launcher(target: Target, q: Tensor, weights: Tensor, keys: Tensor, *_: Tensor, width: int | None) -> Run:
    if width == 0 or not len(keys):
        return lambda *tensors: tensors[-1].fill_(float("-inf"))
    return _launch(target, q, keys[None], width or len(keys), is_paged=False)
