"""Launches for dense_wgmma.cu."""

import math
from typing import Any

import torch
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, clamp
from backends.common.mla_splits import longest_request, most_splits_for, requests_at_a_time
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.nvrtc import WHOLE_SM
from backends.nvidia.runtime.tma import tensor_maps

_TILE, _THREADS = 64, 512


def _chunk(rows: int) -> int:
    """The fewest tokens in a split. Shorter ones serve a lone request sooner, but a batch pays to merge each row."""
    return 1024 if rows <= _TILE else 2048


def launcher(target: Target, q: Tensor, kv_cache: Tensor, page_table: Tensor, _: Tensor, **options: Any) -> Run:
    (requests, queries, heads, _head_dim), v_dim = q.shape, options["v_dim"]
    rows, longest = queries * heads, longest_request(kv_cache, page_table)
    most_splits = most_splits_for(rows, options["max_splits"], limit=32)
    room = clamp(cdiv(longest, _chunk(rows)), 1, most_splits)
    group = requests if room == 1 else requests_at_a_time(requests, room * rows * v_dim // 2)
    sizes = {"S": queries, "HEADS": heads, "PAGE_SIZE": kv_cache.shape[1], "CHUNK": _chunk(rows)}
    module = nvrtc.load(target, __file__, q.device, **sizes, MOST_SPLITS=most_splits, IS_FP16=q.dtype == torch.float16)
    strides = (stride * kv_cache.element_size() for stride in kv_cache.stride()[:2])
    layout = len(kv_cache) - 1, page_table.shape[1], *strides, options["softmax_scale"] / math.log(2)
    launches = []
    for first in range(0, requests, group):
        count = min(group, requests - first)
        scalars, grid = (first, count, longest, room), min(target.platform.num_sms, count * room * cdiv(rows, _TILE))
        attend = nvrtc.Launch(
            module, "hal_mla_decode_attend_sm90", grid, _THREADS, "iiiiiqqqf", *scalars, *layout, shared=WHOLE_SM
        )
        launches.append(
            (attend, nvrtc.Launch(module, "hal_mla_decode_merge_sm90", cdiv(count * rows, 2), 128, "iiii", *scalars))
        )
    query_map, slots = tensor_maps(q.flatten(1, 2), _TILE, module), group * room * (room > 1)
    new_partials, new_softmaxes = (
        allocator(q.device, q.dtype, slots, rows, v_dim),
        allocator(q.device, torch.float32, slots, rows, 2),
    )

    def run(q: Tensor, kv_cache: Tensor, page_table: Tensor, seq_lens: Tensor, _: None, __: None, out: Tensor) -> None:
        results = new_partials(), new_softmaxes(), out
        for attend, merge in launches:
            attend(q, kv_cache, page_table, seq_lens, *results, maps=(query_map(q.data_ptr()),))
            merge(seq_lens, *results)

    return run
