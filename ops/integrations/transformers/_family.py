"""A kind of model that can be routed."""

from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel

from ops.integrations.transformers._routed import Routed


class Family:
    """The models of one of transformers' modeling files. As it is, it only exchanges classes."""

    quant_methods: tuple[str, ...] = ()
    quantised: tuple[type, ...] = ()
    """The classes that those methods bring. `objection` checks their weights' dtypes."""

    def __init__(self, routed: Sequence[type[Routed]], stock: dict[str, str]) -> None:
        self.replacements: dict[type, type[Routed]] = {cls.__bases__[-1]: cls for cls in routed}
        self.source = routed[0].__bases__[-1].__module__
        self._stock = stock

    def objection(self, module: nn.Module) -> str | None:
        """Why the ops cannot compute this module, though its class is known."""
        return None

    def connect(self, model: PreTrainedModel) -> None:
        """Whatever the model needs besides the new classes."""

    def ops_of(self, module: nn.Module) -> tuple[str, ...]:
        return module.ops if isinstance(module, Routed) else ()

    def stock_parts(self, model: PreTrainedModel) -> dict[str, str]:
        return dict(self._stock)
