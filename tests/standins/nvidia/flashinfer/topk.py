"""Exact selection. `tie_break` fixes which positions are chosen, `deterministic` their order."""

import enum
import functools

import torch
from standin_kit import topk as radix
from standin_kit.library import abort_unless, require, require_contiguous, require_dtype, require_shape
from standin_kit.memory import view_at

from ._library import library

_FILTERED_KERNEL_MAX_K = 2048


class TopKTieBreak(enum.IntEnum):
    NONE = 0
    SMALL = 1
    LARGE = 2


def _select(scores, k, tie_break, deterministic):
    candidates = torch.arange(len(scores))
    if tie_break == TopKTieBreak.NONE:
        candidates = radix.shuffled(candidates, repeatable=deterministic)
    elif tie_break == TopKTieBreak.LARGE:
        candidates = candidates.flip(0)
    chosen = radix.best_of(scores, candidates, k)
    # Only the filtered kernel sorts, and only a tie_break makes sure that it is the one to run.
    if deterministic and tie_break != TopKTieBreak.NONE:
        return chosen.sort().values
    return radix.shuffled(chosen, repeatable=deterministic)


def _per_row(name, tensor, rows, default):
    if tensor is None:
        return default
    require_dtype(torch.int32, **{name: tensor})
    require_contiguous(**{name: tensor})
    require_shape(name, tensor, (rows,))
    return tensor.tolist()


@library.function
def top_k_page_table_transform(
    input,
    src_page_table,
    lengths,
    k,
    row_to_batch=None,
    deterministic=False,
    tie_break=TopKTieBreak.NONE,
    dsa_graph_safe=False,
    row_starts=None,
    page_table_row_starts=None,
    *,
    page_size=1,
    out=None,
    out_raw_indices=None,
):
    rows = len(input)
    require(0 < page_size <= 2**30 and page_size.bit_count() == 1, "bad page_size", ValueError)
    has_table_starts = page_size == 1 or row_starts is None or page_table_row_starts is not None
    require(has_table_starts, "page_table_row_starts is required", ValueError)
    for name, buffer in (("out", out), ("out_raw_indices", out_raw_indices)):
        if buffer is not None:
            require_shape(name, buffer, (rows, k), ValueError)
            require_dtype(torch.int32, ValueError, **{name: buffer})
            require_contiguous(ValueError, **{name: buffer})
    require(input.dtype in (torch.float32, torch.float16, torch.bfloat16), f"input cannot be {input.dtype}")
    require(input.dim() == 2 and input.stride(1) == 1, "input must be 2-D with contiguous rows")
    require(input.stride(0) >= input.shape[1], "input rows must not overlap")
    require(src_page_table.dim() == 2, "src_page_table must be 2-D")
    require_dtype(torch.int32, src_page_table=src_page_table)
    require_contiguous(src_page_table=src_page_table)
    row_lengths = _per_row("lengths", lengths, rows, None)
    table_rows = _per_row("row_to_batch", row_to_batch, rows, range(rows))
    score_starts = _per_row("row_starts", row_starts, rows, [0] * rows)
    table_starts = _per_row("page_table_row_starts", page_table_row_starts, rows, score_starts)
    require(tie_break in tuple(TopKTieBreak), f"invalid tie_break {tie_break}")
    needs_filtered_kernel = dsa_graph_safe or tie_break != TopKTieBreak.NONE
    require(k <= _FILTERED_KERNEL_MAX_K or not needs_filtered_kernel, "operation not supported")
    require(rows > 0, "invalid configuration argument")
    # The other kernel, which a heuristic may pick, reads lengths as unsigned.
    abort_unless(needs_filtered_kernel or min(row_lengths) >= 0, "illegal memory access: negative length")

    out = torch.empty(rows, k, dtype=torch.int32) if out is None else out
    select = functools.partial(_select, tie_break=tie_break, deterministic=deterministic)
    for row, length in enumerate(row_lengths):
        first = row * input.stride(0) + score_starts[row]
        positions = radix.select_row(lambda count, first=first: view_at(input, (count,), skip=first), length, k, select)
        slots = radix.to_slots(positions, src_page_table, table_rows[row], page_size, table_starts[row])
        radix.write_padded(out[row], slots)
        if out_raw_indices is not None:
            radix.write_padded(out_raw_indices[row], positions)
    return out


library.hide_missing(globals())
