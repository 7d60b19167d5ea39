"""What FlashAttention leaves to its caller, in one launch: lengths within the table, and zeros in padding rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import cdiv

_ROWS, _BLOCK = 16, 1024


@triton.jit(do_not_specialize=["T", "B", "longest"])
def hal_paged_attention_bounds(
    seq_lens, query_starts, lengths, out, T, B, longest, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tl.store(lengths + own, tl.minimum(tl.maximum(tl.load(seq_lens + own, own < B), 0), longest), own < B)
    is_padding = (own < T) & ((own < tl.load(query_starts)) | (own >= tl.load(query_starts + B)))
    if tl.max(is_padding.to(tl.int32)) > 0:
        for first in range(0, WIDTH, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            tl.store(out + own.to(tl.int64)[:, None] * WIDTH + columns, 0.0, is_padding[:, None] & (columns < WIDTH))


def bound(seq_lens: Tensor, query_starts: Tensor, longest: int, out: Tensor) -> Tensor:
    """Zeroes the padding of `out`, and returns the lengths."""
    lengths, (rows, heads, head_dim) = torch.empty_like(seq_lens), out.shape
    hal_paged_attention_bounds[(cdiv(max(rows, len(lengths)), _ROWS),)](
        seq_lens, query_starts, lengths, out, rows, len(lengths), longest, heads * head_dim, _ROWS, _BLOCK
    )
    return lengths
