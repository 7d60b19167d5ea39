"""Radix top-k as GPUs do it: by bit pattern, with order and ties left to atomics unless promised."""

import torch

from .library import require, require_contiguous, require_dtype, require_shape
from .memory import row_start

# A generator of its own leaves the caller's random stream alone, and still differs from call to call.
_atomics = torch.Generator().manual_seed(0)


def shuffled(positions, repeatable=False):
    generator = torch.Generator().manual_seed(1) if repeatable else _atomics
    return positions[torch.randperm(len(positions), generator=generator)]


def ordered_keys(scores):
    """Integers in the floats' total order: -NaN < -inf < -0.0 < +0.0 < +inf < +NaN."""
    integer = torch.int32 if scores.element_size() == 4 else torch.int16
    bits = scores.contiguous().view(integer)
    return torch.where(bits < 0, bits ^ torch.iinfo(integer).max, bits)


def best_of(scores, candidates, k):
    """The k candidates with the largest scores. Of equal scores, the one listed first wins."""
    ranking = ordered_keys(scores)[candidates].argsort(descending=True, stable=True)
    return candidates[ranking[:k]]


def select_stably(scores, k):
    return best_of(scores, torch.arange(len(scores)), k).sort().values


def select_by_atomics(scores, k):
    return shuffled(best_of(scores, shuffled(torch.arange(len(scores))), k))


def select_row(read_scores, length, k, select):
    """Positions for one row. A row no longer than k is listed in order and its scores are never read."""
    return torch.arange(max(length, 0)) if length <= k else select(read_scores(length), k)


def write_padded(out_row, values):
    out_row[: len(values)] = values
    out_row[len(values) :] = -1


def to_slots(positions, page_table, row, page_size, first_entry=0):
    """Cache slots, with no check that the table is wide enough or its page ids are valid."""
    if not len(positions):
        return positions
    entries = first_entry + positions // page_size
    pages = row_start(page_table, row, int(entries.max()) + 1)[entries]
    return pages.long() * page_size + positions % page_size


def check_paged_arguments(scores, seq_lens, page_table, out, page_size, raw_out):
    """The host checks of the six-argument DeepSeek-V4 transform."""
    require_dtype(torch.float32, scores=scores)
    require_dtype(torch.int32, seq_lens=seq_lens, page_table=page_table, out=out)
    require_contiguous(seq_lens=seq_lens, out=out)
    for name, tensor in (("scores", scores), ("page_table", page_table), ("out", out)):
        require(tensor.dim() == 2 and tensor.stride(1) == 1, f"{name} must be 2-D with contiguous rows")
        require(len(tensor) == len(scores), f"{name} must have one row per score row")
    require_shape("seq_lens", seq_lens, (len(scores),))
    require(page_size > 0 and page_size.bit_count() == 1, "page_size must be a positive power of two")
    if raw_out is not None:
        require_dtype(torch.int32, raw_out=raw_out)
        require_contiguous(raw_out=raw_out)
        require_shape("raw_out", raw_out, out.shape)


def transform_rows(scores, lengths, page_table, out, page_size, raw_out, select):
    for row, length in enumerate(lengths):
        positions = select_row(lambda count, row=row: row_start(scores, row, count), length, out.shape[1], select)
        write_padded(out[row], to_slots(positions, page_table, row, page_size))
        if raw_out is not None:
            write_padded(raw_out[row], positions)


def lightop_transform(k, select, scores, seq_lens, page_tables, out, page_size, raw_out):
    """LightOp's native op: one fixed k, and lengths clamped to what the scores and the table hold."""
    check_paged_arguments(scores, seq_lens, page_tables, out, page_size, raw_out)
    require_shape("out_page_indices", out, (len(scores), k))
    capacity = min(scores.shape[1], page_tables.shape[1] * page_size)
    transform_rows(scores, seq_lens.clamp(0, capacity).tolist(), page_tables, out, page_size, raw_out, select)
    # A negative page id gives exactly -1 here, and any negative slot in sgl-kernel.
    out.clamp_(min=-1)
