from standin_kit import rows
from standin_kit.library import abort_unless, require, require_shape

from ._library import library


@library.function
def silu_and_mul(input, out=None, enable_pdl=None):
    require(input.shape[-1] * input.element_size() % 16 == 0, "The pointers must be multiple of 16 bytes.", ValueError)
    shape = (*input.shape[:-1], input.shape[-1] // 2)
    out = input.new_empty(shape) if out is None else out
    require_shape("out", out, shape, AssertionError)
    require(input.dtype in rows.HALF_DTYPES, f"failed to dispatch data type {input.dtype}")
    # The check above is of a whole row, but the second half is read in vectors too.
    abort_unless(shape[-1] % 8 == 0, "misaligned address")
    rows.silu_and_mul_into(out, input)
    return out


library.hide_missing(globals())
