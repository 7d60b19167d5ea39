"""Hygon's FlashMLA: DeepSeek's import name and interface, with dense head dim 512 as well.

Its sparse decode over bf16 caches, which waits for the device, is not imitated.
"""

from standin_kit import flash_mla_core, flash_mla_sparse
from standin_kit.library import Library, architecture

__version__ = "1.0.0+das.dtk2604"
_library = Library("flash_mla", ImportError("libgalaxyhip.so.5: cannot open shared object file"))
_COMPUTE_UNITS = {"gfx936": 80, "gfx938": 64}.get(architecture("gfx936"))
_SPARSE_HEADS = (*range(1, 17), 64, 128)

flash_mla_with_kvcache = _library.function(
    flash_mla_core.decoder(
        _COMPUTE_UNITS,
        query_rows_per_block=16,
        compiled_head_dims=(512, 576),
        sparse_decode=flash_mla_sparse.sparse_decoder(_SPARSE_HEADS, bf16_error=NotImplementedError),
    )
)
flash_mla_sparse_fwd = _library.function(flash_mla_sparse.sparse_prefill(_SPARSE_HEADS))
get_mla_metadata = _library.function(flash_mla_core.get_mla_metadata)
_library.hide_missing(globals())
