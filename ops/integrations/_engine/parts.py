"""Which parts of an engine HAL_ROUTE asks for, and what became of each."""

import difflib
import os
import re
from collections.abc import Sequence

from hal.errors import ArgumentError


def requested(known: Sequence[str]) -> tuple[str, ...]:
    """The parts that HAL_ROUTE names, in the order of `known`. Case is ignored, and `-` counts as `_`."""

    def spelling(name: str) -> str:
        return name.lower().replace("-", "_")

    words = [word for word in re.split(r"[\s,'\"]+", os.environ.get("HAL_ROUTE", "")) if word]
    valid = ["all", *map(spelling, known)]
    for word in words:
        if spelling(word) not in valid:
            hint = "".join(f" (did you mean {name}?)" for name in difflib.get_close_matches(spelling(word), valid, 1))
            raise ArgumentError(
                f"HAL_ROUTE: unknown part {word!r}{hint}; give all, or a comma-separated list of {', '.join(known)}. "
                "Unset it to route nothing"
            )
    named = set(map(spelling, words))
    return tuple(part for part in known if "all" in named or spelling(part) in named)


class Summary:
    """The one log line. A part may be in both halves, when only some of its sites are routed."""

    def __init__(self) -> None:
        self._routed: dict[str, dict[str, None]] = {}
        self._stock: dict[str, dict[str, None]] = {}

    def routed(self, part: str, detail: str = "") -> None:
        self._routed.setdefault(part, {})[detail] = None

    def stock(self, part: str, why: str) -> None:
        self._stock.setdefault(part, {})[why] = None

    def line(self) -> str:
        def listed(parts: dict[str, dict[str, None]]) -> str:
            notes = {part: "; ".join(filter(None, texts)) for part, texts in parts.items()}
            return ", ".join(f"{part} ({note})" if note else part for part, note in notes.items()) or "nothing"

        return f"kernel-hal routed: {listed(self._routed)}. Stock: {listed(self._stock)}."
