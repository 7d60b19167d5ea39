from standin_kit.library import require

from ._library import library
from ._native import transform


@library.function
def topk_transform_512(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices=None):
    k = out_page_indices.shape[1]
    require(k in (512, 1024), f"K must be 512 or 1024, got {k}", ValueError)
    transform(k, scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


@library.function
def topk_transform_1024(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices=None):
    transform(1024, scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


library.hide_missing(globals())
