"""See tests/support/shapes.py."""

from hypothesis import strategies as st

from tests.support.shapes import FLOATS, FP8, GEMM, fields

_SCALES = st.sampled_from(["float32", "float8_e8m0fnu"])
_LINEAR = {"M": (0, 20), "N": (1, 140), "dtype": FLOATS, "weight_dtype": FP8, "scale_dtype": _SCALES}

DRAWN = {
    "gemm_bf16_fp32": fields(M=(0, 40), N=(1, 130), K=(1, 600)),
    "gemm_fp8_block": fields(**GEMM, dtype=FP8, b_dtype=FP8, power_of_two=st.booleans(), a_scale_dtype=_SCALES),
    "linear_fp8": fields(**_LINEAR, K=(1, 300), gap=(0, 9), swiglu=st.booleans())
    | fields(**_LINEAR, K=(1, 300), norm_dtype=FLOATS),
    "output_projection": fields(**_LINEAR, heads=st.just(6), G=(1, 3), D=(8, 70), R=st.sampled_from([2, 8])),
}
COMPILED = {
    "gemm_bf16_fp32": [{"M": rows} for rows in (1, 6, 128, 4096)],
    "gemm_fp8_block": [{"M": 32}, {"M": 4096, "dtype": "float8_e4m3fnuz"}],
    "linear_fp8": [{"M": 4096, "swiglu": True, "fp8_activations": True}, {"M": 4096}],
    "output_projection": [{"M": 32}],
}
