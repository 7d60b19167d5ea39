"""DeepSeek's FlashMLA on a 132-SM Hopper. Dense head dim 512 passes the API check, then ends the process."""

from standin_kit import flash_mla_core, flash_mla_sparse
from standin_kit.library import Library

__version__ = "1.0.0"
_library = Library("flash_mla", ImportError("libcudart.so.13: cannot open shared object file"))
_SPARSE_HEADS = (64, 128)

get_mla_metadata = _library.function(flash_mla_core.get_mla_metadata)
flash_mla_with_kvcache = _library.function(
    flash_mla_core.decoder(
        multiprocessors=132,
        query_rows_per_block=64,
        compiled_head_dims=(576,),
        sparse_decode=flash_mla_sparse.sparse_decoder(_SPARSE_HEADS),
    )
)
flash_mla_sparse_fwd = _library.function(flash_mla_sparse.sparse_prefill(_SPARSE_HEADS))
_library.hide_missing(globals())
