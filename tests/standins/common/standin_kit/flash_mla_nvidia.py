"""DeepSeek's FlashMLA before 2026-09-30, on 132 SMs. Dense head dim 512 passes the API check, then ends the process."""

from . import flash_mla_core, flash_mla_sparse
from .library import Library, architecture

library = Library("flash_mla", ImportError("libcudart.so.13: cannot open shared object file"))
_SPARSE_HEADS = (64, 128)

get_mla_metadata = library.function(flash_mla_core.get_mla_metadata)
flash_mla_with_kvcache = library.function(
    flash_mla_core.decoder(
        multiprocessors=132,
        query_rows_per_block=64,
        compiled_head_dims=(576,),
        sparse_decode=flash_mla_sparse.sparse_decoder(_SPARSE_HEADS, is_blackwell=architecture("sm90") != "sm90"),
    )
)
flash_mla_sparse_fwd = library.function(flash_mla_sparse.sparse_prefill(_SPARSE_HEADS))
library.hide_missing(globals())


def current_decode(*args, **kwargs):
    """What is left from that day on. It has no dense kernel, no Hopper kernel, and none for V4's cache."""
    assert kwargs.get("indices") is not None, "Sparse attention is required: `indices` must be provided"
    raise RuntimeError("Unsupported architecture" if architecture("sm90") == "sm90" else "Unsupported bytes_per_token")


def current_prefill(*args, **kwargs):
    if architecture("sm90") == "sm90":
        raise RuntimeError("Unsupported architecture")
    return flash_mla_sparse_fwd(*args, **kwargs)
