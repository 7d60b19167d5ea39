"""See tests/support/shapes.py."""

from hypothesis import strategies as st

from tests.support.shapes import FLOATS, fields

_EVEN = st.integers(1, 16).map(lambda pairs: 2 * pairs)
_FLAGS = {"interleaved": st.booleans(), "inverse": st.booleans()}

DRAWN = {"rope": fields(M=(0, 9), heads=(1, 9), D=(40, 70), R=_EVEN, offset=(0, 8), dtype=FLOATS, **_FLAGS)}
COMPILED = {"rope": [{}]}
