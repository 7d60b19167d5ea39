"""See tests/support/shapes.py."""

import operator

from hypothesis import strategies as st

from tests.support.shapes import FLOATS, FP8, fields

_STREAMS = st.one_of(
    fields(M=(0, 20), n=st.sampled_from([4, 8]), H=(1, 100), dtype=FLOATS),
    fields(M=(0, 20), H=st.sampled_from([8, 64, 200, 384])),
)
_GATED = st.builds(operator.or_, _STREAMS, fields(sinkhorn_iters=(1, 4), norm_dtype=st.none() | FLOATS))

DRAWN = {
    **dict.fromkeys(["mhc_post", "hc_head"], _STREAMS),
    **dict.fromkeys(["mhc_pre", "mhc_post_pre"], _GATED),
    "mhc_post_pre_delayed": _GATED,
    "mhc_pre_delayed": st.builds(operator.or_, _GATED, fields(pre_dtype=st.sampled_from(["float32", None]))),
    "hc_combine": fields(M=(0, 9), n=(1, 8), H=(1, 1500), dtype=FLOATS, pre_dtype=FLOATS | FP8 | st.just("float64")),
}
COMPILED = {
    "hc_combine": [{"M": 32}],
    "mhc_post": [{"M": 32}],
    "mhc_pre": [{"M": 32, "norm_dtype": "bfloat16"}],
    "mhc_post_pre": [
        {"M": 32},
        {"M": 4096, "H": 7168},
        {"M": 32, "n": 8, "dtype": "float32"},
        {"M": 32, "dtype": "float32"},
    ],
    "mhc_pre_delayed": [{"M": 32, "H": 5120, "pre_dtype": None}],
    "mhc_post_pre_delayed": [{"M": 32, "H": 5120, "norm_dtype": "bfloat16"}],
    "hc_head": [{"M": 32}],
}
