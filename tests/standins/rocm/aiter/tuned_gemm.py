from standin_kit.aiter_core import untuned_gemm

from ._library import library

tgemm = untuned_gemm(library)
library.hide_missing(globals())
