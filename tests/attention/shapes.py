"""See tests/support/shapes.py."""

from hypothesis import strategies as st

from ops.attention.sparse import V32
from tests.support.shapes import FLOATS, FP8, SLOTS, fields

_LISTS = {"M": (1, 3), "W": (0, 70), "C": (0, 140), "page_size": (1, 70), "dtype": FLOATS, "ragged": st.just(True)}
_LISTS |= {"compressed_page_size": (1, 70), "compressed": st.booleans(), "has_sinks": st.booleans()}
_TOKENS = SLOTS | {"M": (0, 5), "R": st.sampled_from([2, 8]), "weight_dtype": FLOATS}
_WINDOWS = _TOKENS | {"B": (1, 3), "r": (1, 9), "overlap": st.booleans(), "state_page_size": (1, 9)}
_WINDOWS |= {"ends": st.sampled_from(["all", "some"]), "keeps_all": st.booleans()}
_KV = {"kv_heads": (1, 2), "D": (1, 70), "page_size": (1, 70), "dtype": FLOATS, "kv_dtype": st.none() | FP8}
_KV |= {"head_scales": st.booleans()}

DRAWN = {
    "paged_attention": fields(
        **_KV,
        T=(1, 30),
        B=(1, 4),
        heads=st.sampled_from([2, 6]),
        tokens=(1, 200),
        window=st.none() | st.integers(1, 100),
        sink_dtype=st.none() | FLOATS,
    ),
    "kv_cache_write": fields(**_KV, T=SLOTS["M"], slot_dtype=SLOTS["slot_dtype"]),
    "mla_decode": st.one_of(
        fields(
            B=(1, 3),
            S=(1, 8),
            heads=(1, 9),
            D=(24, 70),
            v_dim=(1, 24),
            page_size=(1, 70),
            tokens=(1, 400),
            dtype=FLOATS | FP8,
            kv_dtype=FLOATS | FP8,
        ),
        fields(
            B=(1, 3),
            S=(1, 3),
            heads=st.sampled_from([8, 16]),
            page_size=st.sampled_from([1, 16, 50, 64]),
            tokens=(1, 300),
            max_splits=st.none() | st.integers(1, 3),
        ),
    ),
    "sparse_mla_decode": fields(**_LISTS, heads=(1, 20))
    | fields(**_LISTS, heads=(1, 20), D=(1, 70), packed=st.just(False))
    | fields(**_LISTS, heads=(1, 20), D=(40, 70), v_dim=(1, 40), packed=st.just(False))
    | fields(**_LISTS, heads=(1, 20), D=st.just(576), v_dim=st.just(512), packed=st.booleans()),
    "sparse_cache_write": fields(**SLOTS, dtype=FLOATS, D=st.sampled_from([512, 576]))
    | fields(**SLOTS, dtype=FLOATS, D=(1, 70), packed=st.just(False)),
    "qkv_prepare": fields(**_TOKENS, heads=(1, 3), dtype=FLOATS, fp8_dtype=FP8)
    | fields(**_TOKENS, heads=(1, 9), dtype=FLOATS, D=(8, 70), packed=st.just(False)),
    "compress_kv": fields(**_WINDOWS, fp8_dtype=FP8)
    | fields(**_WINDOWS, d=st.sampled_from([8, 32]), cache_kind=FLOATS | st.just("indexer"), hadamard=st.booleans()),
}
COMPILED = {
    "paged_attention": [
        {"T": 4},
        {"T": 512, "B": 1, "D": 256, "window": 128, "sink_dtype": "float32", "kv_dtype": "float8_e4m3fn"},
        {"T": 512, "B": 1, "D": 256, "dtype": "float32"},
    ],
    "kv_cache_write": [{"kv_dtype": "float8_e4m3fn"}],
    "mla_decode": [
        {"B": 4},
        {"B": 4, "heads": 128, "D": 576},
        {"B": 4, "heads": 128, "dtype": "float8_e4m3fnuz", "kv_dtype": "float8_e4m3fn", "page_size": 16},
        {"B": 4, "dtype": "float32"},
    ],
    "sparse_mla_decode": [
        {"M": 4},
        {"M": 256},
        {"M": 256, "packed": False},
        {"M": 4, "packed": False, "dtype": "float32"},
        V32 | {"M": 256},
        V32 | {"M": 256, "packed": False},
    ],
    "sparse_cache_write": [{}, {"D": 576}],
    "compress_kv": [{"d": 128, "cache_kind": "indexer", "hadamard": True}, {"r": 128}],
}
