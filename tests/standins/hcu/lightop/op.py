"""The native extension: each function takes its own K and no other."""

from ._library import library
from ._native import transform


@library.function
def topk_transform_512(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices, /):
    transform(512, scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


@library.function
def topk_transform_1024(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices, /):
    transform(1024, scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


library.hide_missing(globals())
