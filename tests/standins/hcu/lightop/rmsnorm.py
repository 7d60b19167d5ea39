"""The norms work in place unless told otherwise."""

from standin_kit import rows
from standin_kit.library import require, require_dtype

from ._library import library


def _check(x, limit, **others):
    require(limit == -1.0, "the stand-in has no clamp", NotImplementedError)
    require_dtype(x.dtype, **others)


@library.function
def rms_norm(x, weight, variance_epsilon, out=None, limit=-1.0):
    out = x if out is None else out
    _check(x, limit, weight=weight, out=out)
    rows.dense_rows(out).copy_(rows.rms_norm(rows.dense_rows(x), weight, variance_epsilon))
    return out


@library.function
def fused_add_rms_norm(x, residual, weight, variance_epsilon, limit=-1.0):
    _check(x, limit, weight=weight, residual=residual)
    rows.add_rms_norm_in_place(rows.dense_rows(x), rows.dense_rows(residual), weight, variance_epsilon)
    return x, residual


library.hide_missing(globals())
