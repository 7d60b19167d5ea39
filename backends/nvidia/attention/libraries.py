"""Dense and sparse MLA on FlashMLA, as it is and on cheaper schedules of ours, and on FlashInfer."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common import flash_mla
from backends.common.checks import (
    require,
)
from backends.common.in_house import declare_launcher
from backends.common.launch import cdiv
from backends.nvidia import BLACKWELL, HOPPER, HOPPER_AND_BLACKWELL, backend
from backends.nvidia.attention import flashinfer_dense
from backends.nvidia.runtime import ahead_of_triton_if
from ops.attention.cache import V32_BYTES, VALUE_BYTES, is_v32
from ops.attention.sparse import LENGTHS, V32_CACHE, V32_OPTIONS, lists_of

FLASH_MLA_HEADS = (64, 128)
ROWS_A_CALL = 2048  # Whose schedule fits in shared memory.
# Heads times listed slots. Below it FlashMLA's own schedule, of 20 us or more, costs more than its kernel gains.
_WORK_THAT_REPAYS_A_SCHEDULE = 64 * 32 * 640
_BLOCKS_THAT_FILL_ENOUGH_SMS = 24  # Both from `hal bench sparse_mla_decode`.


def _packed_takes(platform: hal.Platform, q: Tensor, *lists: Any, **options: Any) -> str | None:
    has_f32_scales = is_v32(lists[0])
    step = V32_BYTES if has_f32_scales else VALUE_BYTES
    is_tiled, is_hopper = all(each.cache.stride(0) % step == 0 for each in lists_of(*lists)), platform.arch == "sm90"
    return flash_mla.packed_takes(FLASH_MLA_HEADS, platform, q[:ROWS_A_CALL], *lists, **options) or require(
        (is_hopper or is_tiled, f"on Blackwell, pages that lie a multiple of {step} bytes apart"),
        (
            is_hopper or not has_f32_scales or options.get("power_of_two"),
            "power_of_two=True on Blackwell, where it drops a scale's fraction",
        ),
    )


def _packed_decode(lib: SimpleNamespace, q: Tensor, *lists: Tensor | None, **options: Any) -> Tensor:
    """A long prefill in several calls, which still beat our kernels with many heads."""

    def decode(rows: slice) -> Tensor:
        parts = (item[rows] if place % 2 and item is not None else item for place, item in enumerate(lists))
        lens = {name: options[name][rows] for name in LENGTHS & options.keys()}
        return flash_mla.packed_decode(FLASH_MLA_HEADS, lib, q[rows], *parts, **options | lens)

    results = [decode(slice(start, start + ROWS_A_CALL)) for start in range(0, len(q), ROWS_A_CALL)]
    return torch.cat(results) if len(results) > 1 else results[0]


def _scheduled_takes(platform: hal.Platform, q: Tensor, *lists: Tensor | None, **options: Any) -> str | None:
    # Our schedule takes more rows than FlashMLA's own.
    refusal = flash_mla.packed_takes(FLASH_MLA_HEADS, platform, q[:1], *lists, **options)
    return refusal or require((len(q) <= 16384, "at most 16384 rows"))


def _packed_priority(platform: hal.Platform, q: Tensor, *lists: Tensor | None, **_: Any) -> int:
    heads, listed = q.shape[1], sum(each.slots.numel() for each in lists_of(*lists))
    return ahead_of_triton_if(heads > 16 and heads * listed >= _WORK_THAT_REPAYS_A_SCHEDULE, 100)


def _plain_priority(platform: hal.Platform, q: Tensor, *_: Tensor | None, **__: Any) -> int:
    """The prefill kernel gives a row's whole list to one SM for each 64 heads, so few rows leave the GPU idle."""
    return ahead_of_triton_if(len(q) * cdiv(q.shape[1], 64) >= _BLOCKS_THAT_FILL_ENOUGH_SMS, 100)


backend.kernel(
    "mla_decode",
    "flash_mla",
    needs=flash_mla.DECODE_NEEDS,
    accepts=flash_mla.dense_takes,
    determinism="run",
    archs=HOPPER,
)(flash_mla.dense_decode)
backend.kernel(
    "mla_decode",
    "flashinfer",
    needs={"decode": "flashinfer.mla:trtllm_batch_decode_with_kv_cache_mla"},
    accepts=flashinfer_dense.takes,
    priority=flashinfer_dense.priority,
    archs=BLACKWELL,
    writes_out=True,
)(flashinfer_dense.decode)

_declare_sparse = functools.partial(
    backend.kernel, "sparse_mla_decode", determinism="run", archs=HOPPER_AND_BLACKWELL, extras=flash_mla.SPARSE_EXTRAS
)
_declare_sparse(
    "flash_mla",
    needs=flash_mla.DECODE_NEEDS,
    accepts=_packed_takes,
    priority=_packed_priority,
    strided=flash_mla.CACHES,
)(_packed_decode)
_declare_sparse(
    "flash_mla_bf16",
    needs=flash_mla.PREFILL_NEEDS,
    accepts=functools.partial(flash_mla.plain_takes, FLASH_MLA_HEADS),
    priority=_plain_priority,
)(functools.partial(flash_mla.plain_decode, FLASH_MLA_HEADS))

_SCHEDULED_NEEDS = {**flash_mla.DECODE_NEEDS, "triton": "triton"}
_SCHEDULED: dict[str, Any] = {"determinism": "run", "priority": 110, "archs": HOPPER, "simulable": False}
declare_launcher(
    backend,
    "mla_decode",
    "flash_mla_scheduled",
    f"{__package__}.flash_mla_dense:launcher",
    needs={**_SCHEDULED_NEEDS, "pdl_hooks": "backends.nvidia.runtime.pdl:BEFORE_FLASH_MLA"},
    accepts=flash_mla.dense_takes,
    **_SCHEDULED,
)
declare_launcher(
    backend,
    "sparse_mla_decode",
    "flash_mla_scheduled",
    f"{__package__}.flash_mla_sparse:launcher",
    needs=_SCHEDULED_NEEDS,
    accepts=_scheduled_takes,
    strided=flash_mla.CACHES,
    extras=V32_CACHE | V32_OPTIONS,
    **_SCHEDULED,
)
