"""sgl-kernel's HIP ops, built from the same source for AMD and Hygon."""

import torch

from . import rows, topk
from .library import abort_unless, require

_PARAMETERS = (
    "Tensor scores, Tensor seq_lens, Tensor page_table, Tensor(a!) page_indices, int page_size, Tensor(b!)? raw_indices"
)


def _select_with_bounded_buffer(scores, k, capacity):
    """Refine only the first `capacity` members of the cut-off bucket; later ones are lost."""
    buckets = topk.ordered_keys(scores.half()) >> 8
    cut_off = buckets.topk(k).values[-1]
    certain = (buckets > cut_off).nonzero()[:, 0]
    buffered = (buckets == cut_off).nonzero()[:capacity, 0]
    return topk.shuffled(topk.best_of(scores, topk.shuffled(torch.cat([certain, buffered])), k))


def register_topk(library, arch):
    """Register the torch op and return its Python wrapper."""
    capacity = 16384 if arch in ("gfx950", "gfx1250") else 6144

    def select(scores, k):
        return _select_with_bounded_buffer(scores, k, capacity)

    @library.torch_op("sgl_kernel", _PARAMETERS)
    def deepseek_v4_topk_transform_512(scores, seq_lens, page_table, page_indices, page_size, raw_indices=None):
        topk.check_paged_arguments(scores, seq_lens, page_table, page_indices, page_size, raw_indices)
        k = page_indices.shape[1]
        require(1 <= k <= 1024, f"topk must be in [1, 1024], got {k}")
        require(len(scores) > 0, "topk kernel failed: invalid configuration argument")
        # A negative length takes the short-row path, where it is compared as unsigned: nothing is padded.
        lengths = [k if length < 0 else length for length in seq_lens.tolist()]
        topk.transform_rows(scores, lengths, page_table, page_indices, page_size, raw_indices, select)

    return library.function(deepseek_v4_topk_transform_512)


def register_activation(library):
    @library.torch_op("sgl_kernel", "Tensor(a!) out, Tensor input")
    def silu_and_mul(out, input):
        abort_unless(input.shape[-1] * input.element_size() % 32 == 0, "misaligned address")
        rows.silu_and_mul_into(out, input)
