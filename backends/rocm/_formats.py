"""AITER's orders for weights and for the indexer's pages, and block scales as its GEMMs read them.

Every format takes any shape, and leaves one that is not made of whole tiles in its plain order. No kernel accepts that.
"""

import functools
import math
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from backends import portable
from backends.common.checks import require
from backends.common.launch import Run, Target
from backends.portable.runtime import Declaration
from backends.rocm import backend, declare
from hal.op.registry import find_op
from ops._pages import packed_parts
from ops.indexer.logits import SCALE_BYTES

TILE = 16
"""A tile is so many rows of so many bytes."""


class _Order(NamedTuple):
    """How a matrix of bytes splits, where -1 is the rest, and the order of those dimensions in memory."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    stored: tuple[int, ...]

    def fits(self, data: Tensor) -> bool:
        is_whole = data.shape[-2] % math.prod(self.rows) == data.shape[-1] % math.prod(self.columns) == 0
        return is_whole and data.element_size() == 1 and data.numel() > 0

    def move(self, source: Tensor, target: Tensor, to_plain: bool) -> None:
        plain, stored = (tensor.view(torch.uint8) for tensor in ((target, source) if to_plain else (source, target)))
        lead = plain.dim() - 2
        plain = plain.unflatten(-1, self.columns).unflatten(lead, self.rows)
        plain = plain.permute(*range(lead), *(lead + dim for dim in self.stored))
        stored = stored.view(plain.shape)
        plain.copy_(stored) if to_plain else stored.copy_(plain)

    def applied(self, source: Tensor, to_plain: bool = False) -> Tensor:
        target = source.new_empty(source.shape)
        self.move(source, target, to_plain) if self.fits(source) else target.copy_(source)
        return target


_TILES = _Order(rows=(-1, TILE), columns=(-1, TILE), stored=(0, 2, 1, 3))
# The gate and the other half take turns, a row of tiles at a time.
_GATE_UP_TILES = _Order(rows=(2, -1, TILE), columns=(-1, TILE), stored=(1, 0, 3, 2, 4))
# Each lane of a wave gets one word of MXFP4's scales: those of two rows of tiles, for two steps along K.
_SCALE_WORDS = _Order(rows=(-1, 2, TILE), columns=(-1, 2, 4), stored=(0, 3, 5, 2, 4, 1))
_GATE_UP_SCALE_WORDS = _Order(rows=(2, -1, TILE), columns=(-1, 2, 4), stored=(1, 3, 5, 2, 4, 0))


def _ordered(name: str, order: _Order) -> hal.WeightFormat:
    return backend.weight_format(name, pack=order.applied, unpack=lambda packed: order.applied(packed.data, True))


SHUFFLED = _ordered("shuffled", _TILES)
SHUFFLED_GATE_UP = _ordered("shuffled_gate_up", _GATE_UP_TILES)
SHUFFLED_SCALES = _ordered("shuffled_scales", _SCALE_WORDS)
SHUFFLED_GATE_UP_SCALES = _ordered("shuffled_gate_up_scales", _GATE_UP_SCALE_WORDS)


def _as_fnuz(weight: Tensor) -> Tensor:
    """e4m3fn's bytes are worth half as much in e4m3fnuz, but for that of -0, which is NaN there."""
    data = _TILES.applied(weight)
    if weight.dtype != torch.float8_e4m3fn:
        return data
    return torch.threshold_(data.view(torch.int8), -128, 0).view(torch.float8_e4m3fnuz)


def _has_no_nan(weight: Tensor) -> bool:
    """e4m3fn's two would turn into finite values."""
    return bool(weight.view(torch.int8).max() < 0x7F and weight.view(torch.uint8).max() < 0xFF)


_SHUFFLED_FNUZ = backend.weight_format(
    "shuffled_fnuz",
    pack=_as_fnuz,
    unpack=lambda packed: _TILES.applied(packed.data, True).view(packed.dtype),
    holds=_has_no_nan,
)
_WIDENED = backend.weight_format("float32", pack=Tensor.float, unpack=lambda packed: packed.data.to(packed.dtype))
_DOUBLED = backend.weight_format(
    "doubled", pack=lambda scale: scale.float() * 2, unpack=lambda packed: (packed.data / 2).to(packed.dtype)
)


def declare_shuffled(
    op: str, weights: Collection[str], scales: Collection[str], takes: Callable[..., str | None], **traits: Any
) -> Callable[[Callable[..., Any]], None]:
    """Two kernels for block fp8: one for the platform's kind, and one for a checkpoint's e4m3fn on gfx942.

    Both get shuffled weights of the platform's kind, and f32 scales. `takes` is first told which kind they must be.
    """

    def for_own_kind(platform: hal.Platform, *args: Any, **kwargs: Any) -> str | None:
        return takes(platform.fp8_dtype, platform, *args, **kwargs)

    def declare_both(function: Callable[..., Any]) -> None:
        own = dict.fromkeys(weights, SHUFFLED) | dict.fromkeys(scales, _WIDENED)
        declare(op, "aiter_shuffled", accepts=for_own_kind, formats=own, **traits)(function)
        converted = dict.fromkeys(weights, _SHUFFLED_FNUZ) | dict.fromkeys(scales, _DOUBLED)
        for_e4m3fn = functools.partial(takes, torch.float8_e4m3fn)
        declare(op, "aiter_shuffled_fnuz", accepts=for_e4m3fn, formats=converted, archs={"gfx942"}, **traits)(function)

    return declare_both


def _has_whole_tiles(cache: Tensor) -> bool:
    return cache.dtype == torch.uint8 and cache.shape[1] % TILE == (cache.shape[2] - SCALE_BYTES) % TILE == 0


def _reordered_pages(source: Tensor, to_plain: bool = False) -> Tensor:
    """A page's keys lie in tiles, and its scales follow them as ever."""
    target = source.clone(memory_format=torch.contiguous_format)
    if source.numel() and _has_whole_tiles(source):
        old, new = (packed_parts(cache, source.shape[2] - SCALE_BYTES)[0] for cache in (source, target))
        _TILES.move(old, new, to_plain)
    return target


SHUFFLED_PAGES = backend.weight_format(
    "shuffled_pages", pack=_reordered_pages, unpack=lambda packed: _reordered_pages(packed.data, True)
)


def declare_ours_for_shuffled_pages(declaration: Declaration, cache: str) -> None:
    """Repeats one of our Triton kernels for that format, so that no call with such a cache is left to the reference."""
    op = find_op(declaration["op"])
    at = op.tensors.index(cache)

    def unwrapped(args: tuple[Any, ...]) -> tuple[Any, ...]:
        return *args[:at], args[at].data, *args[at + 1 :]

    def accepts(platform: hal.Platform, *args: Any, **kwargs: Any) -> str | None:
        reason = require(
            (_has_whole_tiles(args[at].data), f"an indexer's cache with page_size and D multiples of {TILE}")
        )
        return reason or declaration["accepts"](platform, *unwrapped(args), **kwargs)

    @declare(
        op.name,
        "triton_shuffled",
        needs={**declaration["needs"], "launcher": declaration["launcher"], "key_tile": f"{__name__}:TILE"},
        accepts=accepts,
        determinism="batch",
        strided=declaration["strided"],
        formats={cache: SHUFFLED_PAGES},
        priority=portable.backend.priority,
        planned=True,
        writes_out=bool(op.results),
    )
    def plan(lib: SimpleNamespace, *args: Any, **kwargs: Any) -> Run:
        run = lib.launcher(Target(lib), *unwrapped(args), **kwargs)
        return lambda *tensors: run(*unwrapped(tensors))
