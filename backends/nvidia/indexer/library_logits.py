"""The indexer's scores on DeepGEMM or FlashInfer, which trust the lengths and leave garbage past them."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, clamp
from backends.nvidia.runtime.deep_gemm import start_runtime
from backends.portable.indexer.logits import fill_tail, key_range
from backends.portable.runtime.launch import Launch

_TILE = tl.constexpr(1024)


@triton.jit(do_not_specialize=["M", "count", "width"])
def hal_indexer_logits_clamp(starts, ends, firsts, lasts, M, count, width):
    rows = tl.minimum(tl.program_id(0) * _TILE + tl.arange(0, _TILE), M - 1)
    if starts is None:  # DeepGEMM's schedule has no place for an empty row.
        tl.store(lasts + rows, tl.minimum(tl.maximum(tl.load(ends + rows), 1), width))
    else:
        first, length = key_range(starts + rows, ends + rows, count, width)
        tl.store(firsts + rows, first)
        tl.store(lasts + rows, first + length)


@triton.jit(do_not_specialize=["width", "splits"])
def hal_indexer_logits_fill_tail(scores, firsts, ends, width, splits):
    row = (tl.program_id(0) // splits).to(tl.int64)
    length = tl.load(ends + row) if firsts is None else tl.load(ends + row) - tl.load(firsts + row)
    fill_tail(
        scores + row * width, tl.minimum(tl.maximum(length, 0), width), width, tl.program_id(0) % splits, splits, _TILE
    )


def _before_and_after(target: Target, q: Tensor, count: int, width: int) -> tuple[Run, Launch, Launch]:
    rows = len(q)
    splits = clamp(4 * target.platform.num_sms // rows, 1, cdiv(width, _TILE.value))
    return (
        allocator(q.device, torch.int32, rows),
        Launch(hal_indexer_logits_clamp, target, cdiv(rows, _TILE.value), M=rows, count=count, width=width),
        Launch(hal_indexer_logits_fill_tail, target, rows * splits, width=width, splits=splits),
    )


def _launcher(logits: Callable[..., Tensor], target: Target, q: Tensor, *tensors: Tensor) -> Run:
    (_weights, k_cache, page_table, _seq_lens), lib = tensors, target.lib
    width = page_table.shape[1] * k_cache.shape[1]
    new_bounds, bound, fill = _before_and_after(target, q, width, width)

    def run(q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor) -> Tensor:
        lengths = new_bounds()
        bound(None, seq_lens, None, lengths)  # The table needs none: TMA reads a page outside the cache as zeros.
        scores = logits(lib, q.unsqueeze(1), k_cache.unsqueeze(2), weights, page_table, lengths, width).contiguous()
        fill(scores, None, seq_lens)
        return scores

    return run


def _deep_gemm(as_query: Callable[[Tensor], Any], lib: SimpleNamespace, q: Tensor, *rest: Any) -> Tensor:
    cache, weights, page_table, lengths, width = rest
    start_runtime(lib, q.device)
    lengths = lengths.unsqueeze(1)
    schedule = lib.schedule(lengths, cache.shape[1], lib.num_sms())
    return lib.logits(as_query(q), cache, weights, lengths, page_table, schedule, width)


def _prefill_launcher(is_fp4_api: bool, target: Target, q: Tensor, *tensors: Tensor, width: int | None) -> Run:
    count, lib = len(tensors[1]), target.lib
    width = width or count
    new_bounds, bound, fill = _before_and_after(target, q, count, width)
    # Only the builds that have the older name take `clean_logits`, which some turn on by default.
    options = (False, width) if hasattr(lib.library, "fp8_mqa_logits") else (width,)

    def run(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        firsts, lasts = new_bounds(), new_bounds()
        bound(starts, ends, firsts, lasts)
        start_runtime(lib, q.device)
        query = (q, None) if is_fp4_api else q
        scores = lib.logits(query, (keys, scales.view(-1)), weights, firsts, lasts, *options).contiguous()
        fill(scores, firsts, lasts)
        return scores

    return run


launcher = functools.partial(_launcher, functools.partial(_deep_gemm, lambda q: q))
fp4_api_launcher = functools.partial(_launcher, functools.partial(_deep_gemm, lambda q: (q, None)))  # No microscales.
flashinfer_launcher = functools.partial(_launcher, lambda lib, *arguments: lib.logits(*arguments))
prefill_launcher = functools.partial(_prefill_launcher, False)
fp4_api_prefill_launcher = functools.partial(_prefill_launcher, True)
