"""The kernel from before adaptive selection: K = 512 only, in no order, with arbitrary ties."""

from standin_kit.topk import lightop_transform, select_by_atomics

from ._library import library


@library.function
def topk_transform_512(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices=None):
    lightop_transform(
        512, select_by_atomics, scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices
    )


library.hide_missing(globals())
