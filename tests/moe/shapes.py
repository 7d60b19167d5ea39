"""See tests/support/shapes.py."""

from hypothesis import strategies as st

from ops.moe import SCORINGS
from tests.support.shapes import FLOATS, FP8, GEMM, fields

DRAWN = {
    "grouped_gemm": fields(**GEMM, G=(1, 5), dtype=FLOATS | FP8, ragged=st.booleans()),
    "grouped_splits": fields(G=(0, 1500), dtype=st.sampled_from(["int32", "int64"]), last_dim=(1, 2**30)),
    "moe_route": fields(
        M=(0, 3),
        E=st.sampled_from([12, 60, 256]),
        k=(1, 4),
        groups=st.sampled_from([1, 2]),
        dtype=FLOATS,
        scoring=st.sampled_from(SCORINGS),
        bias_dtype=st.none() | FLOATS,
        V=st.sampled_from([0, 0, 5]),
    ),
    "fused_moe": fields(
        M=(0, 5),
        E=(1, 3),
        H=st.sampled_from([32, 96]),
        I=st.just(32),
        k=(1, 2),
        dtype=FLOATS,
        w_dtype=st.none() | FP8 | st.sampled_from(["uint8", "int8"]),
        has_addend=st.booleans(),
        ragged=st.booleans(),
    ),
}
COMPILED = {
    "grouped_gemm": [{"dtype": "float8_e4m3fn"}, {"M": 4096}, {"dtype": "float32"}, {"M": 4096, "b_dtype": "uint8"}],
    "grouped_splits": [{}],
    "moe_route": [{"scoring": "sigmoid", "bias_dtype": "float32", "groups": 8, "top_groups": 4}, {"V": 50}],
    "fused_moe": [
        {"M": 32, "E": 256, "w_dtype": "uint8"},
        {"M": 4096, "w_dtype": "float8_e4m3fn", "fp8_activations": True},
    ],
}
