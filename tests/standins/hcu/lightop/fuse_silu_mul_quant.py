from standin_kit import rows
from standin_kit.library import require_dtype

from ._library import library


@library.function
def fuse_silu_and_mul(input, output):
    require_dtype(input.dtype, output=output)
    rows.silu_and_mul_into(output, input)


library.hide_missing(globals())
