"""Launches for dense_wgmma.cu."""

import math
from typing import Any

import torch
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, clamp
from backends.common.mla_splits import longest_request, most_splits_for, requests_at_a_time
from backends.nvidia.attention.sparse_wgmma import WEIGHT_BYTES
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.nvrtc import WHOLE_SM
from backends.nvidia.runtime.tma import tensor_maps

_TILE, _THREADS = 64, 512
_MOST_WEIGHT_BYTES = 48 * 2**20
_SMS_FOR_EACH_OF_FEW_BLOCKS = 8
"""More blocks of query rows seldom leave enough SMs idle to repay a launch that mixes."""


def _chunk(rows: int) -> int:
    """The fewest tokens in a split. Shorter ones fill the SMs with fewer requests, but a batch pays to merge them."""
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
    layout = len(kv_cache) - 1, page_table.shape[1], *strides
    score_scale = options["softmax_scale"] / math.log(2)
    num_sms, row_blocks = target.platform.num_sms, cdiv(rows, _TILE)
    query_map, slots = tensor_maps(q.flatten(1, 2), _TILE, module), group * room * (room > 1)
    new_partials = allocator(q.device, q.dtype, slots, rows, v_dim)
    new_softmaxes = allocator(q.device, torch.float32, slots, rows, 2)
    most_tiles = max(_chunk(rows) // _TILE, 2 * cdiv(longest, 2 * _TILE * most_splits))
    stored_tiles = min(min(num_sms // 4, group * room * row_blocks) * most_tiles, _MOST_WEIGHT_BYTES // WEIGHT_BYTES)
    new_weights = allocator(q.device, torch.uint8, stored_tiles, WEIGHT_BYTES)

    def over_tiles(stage: str, blocks: int, types: str, *scalars: float) -> nvrtc.Launch:
        name = f"hal_mla_decode_{stage}_sm90"
        return nvrtc.Launch(module, name, blocks, _THREADS, "iiiiiqqq" + types, *scalars, shared=WHOLE_SM)

    def launches(first: int, count: int) -> Run:
        batch = first, count, longest, room
        merge = nvrtc.Launch(module, "hal_mla_decode_merge_sm90", cdiv(count * rows, 2), 128, "iiii", *batch)
        mix = None
        if count * row_blocks <= min(num_sms // _SMS_FOR_EACH_OF_FEW_BLOCKS, 32):
            attend = over_tiles("score_or_attend", num_sms, "if", *batch, *layout, stored_tiles, score_scale)
            mix = over_tiles("mix", num_sms, "i", *batch, *layout, stored_tiles)
        else:
            attend = over_tiles("attend", min(num_sms, count * room * row_blocks), "f", *batch, *layout, score_scale)

        def run(q: Tensor, *tensors: Tensor) -> None:
            weights = (new_weights(),) if mix else ()
            attend(q, *tensors, *weights, maps=(query_map(q.data_ptr()),))
            if mix:
                mix(q, *tensors, *weights)
            merge(*tensors[2:])

        return run

    groups = [launches(first, min(group, requests - first)) for first in range(0, requests, group)]

    def run(q: Tensor, kv_cache: Tensor, page_table: Tensor, seq_lens: Tensor, _: None, __: None, out: Tensor) -> None:
        results = new_partials(), new_softmaxes(), out
        for run_group in groups:
            run_group(q, kv_cache, page_table, seq_lens, *results)

    return run
