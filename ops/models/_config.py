"""A Hugging Face config.json, as one tensor-parallel rank sees it. Errors name the file and the key."""

import reprlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from hal.base import storage
from hal.errors import ArgumentError
from hal.op.arguments import Case

Shapes = Iterator[tuple[str, Case]]
"""Ops by name, each with a case."""

BLOCK = 128
_DTYPES = "bfloat16", "float16", "float32"


class Family(NamedTuple):
    architecture: str
    model_type: str
    shapes: Callable[["ModelConfig"], Shapes]


class ModelConfig:
    def __init__(self, path: Path, ranks: int, expert_parallel: bool) -> None:
        self.path = path / "config.json" if path.is_dir() else path
        self.ranks, self.expert_parallel = ranks, expert_parallel
        self.left_out: list[str] = []
        try:
            self._values = storage.read_json(self.path)
        except (OSError, ValueError) as error:
            raise ArgumentError(f"cannot read {self.path}: {getattr(error, 'strerror', None) or error}") from error
        if not isinstance(self._values, dict):
            raise ArgumentError(f"{self.path}: expected a JSON object, got {reprlib.repr(self._values)}")
        # A multimodal model keeps its language model's sizes apart.
        text = self.optional("text_config", dict, {})
        self._values |= {key: value for key, value in text.items() if key not in ("architectures", "model_type")}

    def fail(self, key: str, expected: str) -> NoReturn:
        got = reprlib.repr(self._values[key]) if key in self._values else "nothing"
        raise ArgumentError(f"{self.path}: {key}: expected {expected}, got {got}")

    def family_among(self, families: Sequence[Family]) -> Family:
        """By `architectures`, or by `model_type` in a file that was saved without a model."""
        named = self.optional("architectures", list, [])
        for family in families:
            if family.architecture in named or (not named and family.model_type == self._values.get("model_type")):
                return family
        found = ", ".join(map(str, named)) or self._values.get("model_type")
        problem = f"unknown architecture {found}" if found else "it has neither `architectures` nor `model_type`"
        raise ArgumentError(f"{self.path}: {problem}; known: {', '.join(sorted(f.architecture for f in families))}")

    def has(self, key: str) -> bool:
        return self._values.get(key) is not None

    def spelling(self, *keys: str) -> str:
        """For a setting that releases of transformers name differently."""
        return next(filter(self.has, keys), keys[0])

    def optional(self, key: str, kind: type, default: Any) -> Any:
        if self.has(key) and not isinstance(self._values[key], kind):
            self.fail(key, {bool: "true or false", str: "a string", list: "a list", dict: "an object"}[kind])
        return self._values[key] if self.has(key) else default

    def choice(self, key: str, known: Sequence[str], default: str) -> str:
        if (value := self.optional(key, str, default)) not in known:
            self.fail(key, " or ".join(known))
        return value

    def number(self, key: str, default: float) -> float:
        value = self._values[key] if self.has(key) else default
        if type(value) not in (int, float) or not 0 <= value < 2**31:
            self.fail(key, "a number of 0 or more")
        return float(value)

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value: Any = self._values[key] if self.has(key) else default
        if type(value) not in (int, float) or not least <= value < 2**31 or value % 1:
            self.fail(key, f"a whole number of {least} or more")
        return int(value)

    def share(self, key: str, times: int = 1, block: int = 1, advice: str = "") -> int:
        """A rank's part of `times` that size. Splitting must not cut a block of values that have one scale."""
        whole = self.size(key) * times
        if self.ranks > 1 and whole % (self.ranks * block):
            blocks = f" in whole blocks of {block}, as its quantised weights need" * (whole % self.ranks == 0)
            size = f"{f'{times} x ' * (times > 1)}{key} = {whole}"
            raise ArgumentError(f"{self.path}: {size} cannot be split over {self.ranks} ranks{blocks}{advice}")
        return whole // self.ranks

    def contexts(self, *lengths: int) -> list[int]:
        """Those lengths, cut to what the model allows."""
        return sorted({min(length, self.size("max_position_embeddings", length)) for length in lengths})

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def dtype(self) -> str:
        return self.choice(self.spelling("dtype", "torch_dtype"), _DTYPES, _DTYPES[0])

    @property
    def quantisation(self) -> dict[str, Any]:
        return self.optional("quantization_config", dict, {})

    @property
    def is_block_fp8(self) -> bool:
        settings = self.quantisation
        return settings.get("quant_method") == "fp8" and settings.get("weight_block_size") == [BLOCK, BLOCK]
