"""`indexer_logits` on DeepGEMM, which leaves garbage past a row's length."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from backends._planning import Run, Target, cdiv, clamp
from backends.portable.kernels.indexer import fill_tail
from backends.portable.kernels.launch import Launch

_TILE = tl.constexpr(1024)


@triton.jit(do_not_specialize=["width", "splits"])
def clean(scores, seq_lens, width, splits):
    row = (tl.program_id(0) // splits).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(seq_lens + row), 0), width)
    fill_tail(scores + row * width, length, width, tl.program_id(0) % splits, splits, _TILE)


def plan(lib: SimpleNamespace, as_query: Callable[[Tensor], Any], rows: int, width: int, page_size: int) -> Run:
    splits = clamp(4 * lib.platform.cores // rows, 1, cdiv(width, _TILE.value))
    launch = Launch(clean, Target(lib.platform), rows * splits, width=width, splits=splits)

    def run(q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor) -> Tensor:
        # Its schedule has no place for an empty row. The copy engine reads a page outside the cache as zeros.
        lengths = seq_lens.clamp(1, width).unsqueeze(1)
        schedule = lib.schedule(lengths, page_size, lib.cores())
        query, cache = as_query(q.unsqueeze(1)), k_cache.unsqueeze(2)
        scores = lib.logits(query, cache, weights, lengths, page_table, schedule, width).contiguous()
        launch(scores, seq_lens)
        return scores

    return run
