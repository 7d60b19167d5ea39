"""Launches for dense.cu."""

import math
from typing import Any

import torch
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, clamp
from backends.common.mla_splits import longest_request, most_splits_for, requests_at_a_time
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.nvrtc import WHOLE_SM

_CHUNK, _RUN = 256, 4


def launcher(
    target: Target,
    q: Tensor,
    kv_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    softmax_scale: float,
    v_dim: int,
    max_splits: int | None,
    **_: Any,
) -> Run:
    requests, queries, heads, head_dim = q.shape
    rows, page_size, longest = queries * heads, kv_cache.shape[1], longest_request(kv_cache, page_table)
    most_splits, row_blocks, num_sms = (
        most_splits_for(rows, max_splits, limit=64),
        cdiv(rows, 16),
        target.platform.num_sms,
    )
    splits_each = clamp(cdiv(longest, _CHUNK), 1, most_splits)
    group = requests_at_a_time(requests, cdiv(splits_each, _RUN) * rows * v_dim)
    # Up to three splits an SM get a slot each; beyond that, runs fill the GPU well enough.
    slots_for_splits = min(3 * num_sms // row_blocks, group * splits_each)
    slots = max(slots_for_splits, group * cdiv(splits_each, _RUN))
    module = nvrtc.load(
        target,
        __file__,
        q.device,
        S=queries,
        HEADS=heads,
        PAGE_SIZE=page_size,
        IS_FP16=q.dtype == torch.float16,
        CHUNK=_CHUNK,
        RUN=_RUN,
        MOST_SPLITS=most_splits,
        STAGES=2 if requests >= 32 and row_blocks == 1 else 3,  # When memory is the limit, more in flight slows it.
        HAS_DENSE_GROUPS=page_size % 8 == 0 and kv_cache.stride(1) == head_dim,
        SHARED_BYTES=WHOLE_SM,
    )
    layout = len(kv_cache) - 1, page_table.shape[1], *kv_cache.stride()[:2], softmax_scale * math.log2(math.e)
    launches = []
    for first in range(0, requests, group):
        count = min(group, requests - first)
        scalars = first, count, longest, slots_for_splits, *layout
        attend = nvrtc.Launch(
            module,
            "hal_mla_decode_split_kv_sm90",
            min(num_sms, slots * row_blocks),
            384,
            "qiiiiqqqf",
            *scalars,
            shared=WHOLE_SM,
        )
        merge, threads = (
            ("hal_mla_decode_merge_few_sm90", 32)
            if count * rows <= 4 * num_sms
            else ("hal_mla_decode_merge_many_sm90", 128)
        )
        launches.append((attend, nvrtc.Launch(module, merge, count * rows * 128 // threads, threads, "q", first)))
    new_partials = allocator(q.device, torch.float32, slots, rows, v_dim)
    new_softmaxes, new_schedule = (
        allocator(q.device, torch.float32, slots, rows, 2),
        allocator(q.device, torch.int32, group, 4),
    )

    def run(q: Tensor, kv_cache: Tensor, page_table: Tensor, seq_lens: Tensor, _: None, __: None, out: Tensor) -> None:
        workspace = new_partials(), new_softmaxes(), new_schedule()
        for attend, merge in launches:
            attend(q, kv_cache, page_table, seq_lens, *workspace)
            merge(*workspace, out)

    return run
