"""See tests/support/shapes.py."""

from hypothesis import strategies as st

from tests.support.shapes import FLOATS, FP8, SLOTS, fields

_FOURS = st.integers(1, 32).map(lambda count: 4 * count)
_QUERY = {"M": (0, 4), "heads": (1, 9), "R": st.sampled_from([2, 8]), "dtype": FLOATS, "fp8_dtype": FP8}

DRAWN = {
    "indexer_logits": fields(M=(1, 3), heads=(1, 70), D=_FOURS, page_size=(1, 70), tokens=(1, 300), dtype=FP8),
    "indexer_prefill_logits": fields(
        M=(1, 5), heads=(1, 70), D=_FOURS, N=(1, 200), L=st.none() | st.integers(1, 200), requests=(1, 3), dtype=FP8
    ),
    "indexer_cache_gather": fields(N=(0, 200), B=(1, 9), D=_FOURS, page_size=(1, 70), ragged=st.booleans()),
    "indexer_cache_write": fields(**SLOTS, D=_FOURS, dtype=FP8),
    "indexer_query": fields(**_QUERY, D=(8, 70))
    | fields(**_QUERY, D=st.sampled_from([8, 128]), hadamard=st.just(True)),
    "topk_transform": fields(
        M=(1, 4),
        L=(1, 12000),
        k=(1, 700),
        page_size=st.sampled_from([1, 7, 64]),
        scores=st.sampled_from(["normal", "close", "tied", "nan"]),
        paged=st.booleans(),
        shifted=st.booleans(),
    ),
}
COMPILED = {
    "indexer_logits": [{}, {"dtype": "float8_e4m3fnuz"}],
    "indexer_cache_write": [{}],
    "indexer_query": [{"hadamard": True}],
    "topk_transform": [{"M": 6, "L": 16384, "k": 2048}, {"L": 256, "k": 16, "paged": False, "shifted": True}],
}
