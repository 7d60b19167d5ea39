"""The account of what a model runs."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Routing:
    replaced: dict[str, tuple[str, ...]]
    """The ops that each routed module runs, by its name in `named_modules()`."""
    stock: dict[str, str]
    """For each part of the model that transformers still computes, the reason."""

    def __str__(self) -> str:
        counts = Counter(op for ops in self.replaced.values() for op in ops)
        replaced = ", ".join(f"{op} in {count}" for op, count in sorted(counts.items()))
        stock = "; ".join(f"{part} ({reason})" for part, reason in self.stock.items())
        return f"{len(self.replaced)} modules replaced: {replaced or 'none'}. Left stock: {stock}"
