"""The layouts in which our kernels, Humming, FlashInfer and DeepGEMM want MXFP4 experts, as weight formats."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import hal
from backends.nvidia import backend
from backends.nvidia.runtime.deep_gemm import UE8M0
from hal.op.packed import WeightFormat

Formats = dict[str, WeightFormat]

_BYTES_AT_A_TIME = 2**24


@dataclass(frozen=True)
class Layout:
    """An expert's bytes, with its rows and columns cut into named axes, which then come in another order."""

    rows: Mapping[str, int]
    """The outermost axis has the size -1, as in `columns`."""
    columns: Mapping[str, int]
    order: str
    bits: tuple[int, ...] = ()
    """Where each bit of a 32-bit word then goes."""
    swaps_halves: bool = False
    """Of the rows, first of all."""

    def fits(self, weight: Tensor | hal.PackedWeight) -> bool:
        tiles = (-math.prod(axes.values()) for axes in (self.rows, self.columns))
        is_whole = all(size and size % tile == 0 for size, tile in zip(weight.shape[1:], tiles, strict=True))
        return is_whole and weight.dtype.itemsize == 1

    def _permuted(self, experts: Tensor) -> Tensor:
        axes = ["expert", *self.rows, *self.columns]
        cut = experts.unflatten(2, list(self.columns.values())).unflatten(1, list(self.rows.values()))
        return cut.permute(0, *map(axes.index, self.order.split()))

    def _moved_bits(self, data: Tensor, is_back: bool) -> Tensor:
        masks: dict[int, int] = {}
        for places in enumerate(self.bits):
            old, new = places[::-1] if is_back else places
            masks[new - old] = masks.get(new - old, 0) | (-(2**31) if new == 31 else 2**new)
        if not masks:
            return data
        words = data.flatten().view(torch.int32)
        moved = torch.zeros_like(words)
        for shift, mask in masks.items():
            moved |= (words << shift if shift >= 0 else words >> -shift) & mask
        return moved.view(torch.uint8).view(data.shape)

    def move(self, source: Tensor, is_back: bool = False) -> Tensor:
        """Bytes of the same shape. A few experts at a time, so that little but the result is allocated."""
        target = source.new_empty(source.shape, dtype=torch.uint8)
        count, shift = max(_BYTES_AT_A_TIME // math.prod(source.shape[1:]), 1), source.shape[1] // 2
        for first in () if source.is_meta else range(0, len(source), count):
            old, new = source[first : first + count].view(torch.uint8), target[first : first + count]
            if is_back:
                self._permuted(new).copy_(self._moved_bits(old, is_back).view(self._permuted(new).shape))
                new.copy_(new.roll(shift, 1) if self.swaps_halves else new)
            else:
                old = self._permuted(old.roll(shift, 1) if self.swaps_halves else old)
                new.copy_(self._moved_bits(old.contiguous(), is_back).view(new.shape))
        return target

    def as_format(self, name: str) -> WeightFormat:
        """A weight of another kind, which no kernel of this format takes, stays as it is."""
        return backend.weight_format(
            name,
            pack=lambda plain: self.move(plain) if self.fits(plain) else plain,
            unpack=lambda packed: self.move(packed.data, True).view(packed.dtype) if self.fits(packed) else packed.data,
        )


def _formats(name: str, weights: Layout | None, scales: Layout | WeightFormat, up_first: bool = False) -> Formats:
    """For `fused_moe`'s four weights. `up_first` puts the gate's rows of w13 last."""
    formats: Formats = {}
    for suffix, layout in (("", weights), ("_scale", scales)):
        down = up = layout.as_format(name + suffix) if isinstance(layout, Layout) else layout
        if up_first:
            swapped = replace(layout if isinstance(layout, Layout) else _AS_STORED, swaps_halves=True)
            up = swapped.as_format(f"{name}_up_first{suffix}")
        formats |= {key + suffix: chosen for key, chosen in (("w13", up), ("w2", down)) if chosen}
    return formats


_AS_STORED = Layout({"n": -1}, {"k": -1}, "n k")

_TILES = Layout({"n": -1, "row": 128}, {"k": -1, "byte": 128}, "n k row byte").as_format("mxfp4_tiles")
IN_TILES = {"w13": _TILES, "w2": _TILES}

# A word holds what one lane of a warp gives to an MMA: that of row `group` and of column `lane` within a quad.
_HUMMING_BF16 = Layout(
    {"n": -1, "mma": 4, "n_half": 2, "group": 8},
    {"k": -1, "k_half": 2, "lane": 4},
    "k n group lane mma n_half k_half",
    bits=tuple(4 * (nibble % 2 * 4 + nibble // 2) + bit for nibble in range(8) for bit in range(4)),
)
_HUMMING_FP8 = Layout(
    {"n": -1, "n_half": 2, "group": 8},
    {"k": -1, "mma": 2, "k_half": 2, "lane": 4, "byte": 2},
    "k n group lane mma n_half k_half byte",
    bits=tuple(
        4 * (nibble % 4 * 2 + nibble // 4 if bit == 3 else nibble) + bit for nibble in range(8) for bit in range(4)
    ),
)
_HUMMING_SCALES = Layout({"n": -1, "eighth": 8, "group": 8}, {"k": -1}, "k n group eighth")
_HUMMING_FACTORS = Layout({"n": -1, "quarter": 4, "lane": 4, "pair": 2}, {"byte": -1}, "n lane quarter pair byte")

_BINADES = 12
"""Humming adds an offset of 1 to 12 to the exponents as it widens the weights to fp8, and scales each row after."""


def _are_foldable(scales: Tensor | hal.PackedWeight) -> bool:
    return _HUMMING_SCALES.fits(scales) and scales.shape[2] % 4 == 0


def _folded(scales: Tensor) -> Tensor:
    """The offsets, and then each row's factor in bf16. Their exponents add up to the scale's."""
    if not _are_foldable(scales):
        return scales
    codes = scales.view(torch.uint8)
    base = codes.amax(2, keepdim=True).clamp(min=_BINADES + 1) - _BINADES
    factors = (base.short() << 7).view(torch.uint8)
    return torch.cat([_HUMMING_SCALES.move(codes - base).flatten(), _HUMMING_FACTORS.move(factors).flatten()])


def folded_parts(scales: hal.PackedWeight) -> tuple[Tensor, Tensor]:
    """The bytes of the offsets [E, N, K / 32] and of the factors [E, N, 2]."""
    offsets, factors = scales.data.tensor_split([math.prod(scales.shape)])
    return offsets.view(scales.shape), factors.view(*scales.shape[:2], 2)


def _unfolded(scales: hal.PackedWeight) -> Tensor:
    if not _are_foldable(scales):
        return scales.data
    offsets, factors = folded_parts(scales)
    base = (_HUMMING_FACTORS.move(factors, is_back=True).view(torch.int16) >> 7).to(torch.uint8)
    return (_HUMMING_SCALES.move(offsets, is_back=True) + base).view(scales.dtype)


def _have_room(scales: Tensor) -> bool:
    """Where Humming's own repacking would round the smaller blocks of a row. Nor is there an offset for NaN."""
    least, most = scales.view(torch.uint8).aminmax(dim=2)
    return scales.is_meta or bool(((most - least < _BINADES) & (least > 1) & (most < 255)).all())


HUMMING_W4A16 = _formats("humming_w4a16", _HUMMING_BF16, _HUMMING_SCALES)
HUMMING_W4A8 = _formats(
    "humming_w4a8",
    _HUMMING_FP8,
    backend.weight_format("humming_w4a8_scale", pack=_folded, unpack=_unfolded, holds=_have_room),
)

_FLASHINFER_NIBBLES = (6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)
"""Where the bits of each byte's low nibble go. Those of its high one go to the same places in the upper half."""

FLASHINFER_W4A16 = _formats(
    "flashinfer_w4a16",
    Layout(
        {"n": -1, "n_half": 2, "group": 8},
        {"k": -1, "pair": 2, "mma": 2, "k_half": 2, "lane": 4},
        "n mma group k pair lane k_half n_half",
        bits=tuple(half + place for nibble in _FLASHINFER_NIBBLES for half in (0, 16) for place in nibble),
    ),
    Layout({"n": -1, "quarter": 4, "row": 16}, {"k": -1, "block": 4}, "n k row quarter block"),
    up_first=True,
)
FLASHINFER_W4A8 = _formats(
    "flashinfer_w4a8",
    None,
    Layout({"n": -1, "quarter": 4, "row": 32}, {"k": -1, "block": 4}, "n k row quarter block"),
    up_first=True,
)
DEEP_GEMM_W4A8 = _formats("deep_gemm_w4a8", None, Layout({"n": -1}, {"k": -1, "block": 4}, "k n block"))


def _spread(scales: Tensor) -> Tensor:
    """As the f32 scales of the other fp8 GEMMs are, with an exponent for each row."""
    if scales.dtype != torch.float8_e8m0fnu:
        return scales
    return UE8M0["b_scale"].pack((scales.view(torch.uint8).int() << 23).view(torch.float32))


def _unspread(scales: hal.PackedWeight) -> Tensor:
    if scales.dtype != torch.float8_e8m0fnu:
        return scales.data
    return (UE8M0["b_scale"].unpack(scales).view(torch.int32) >> 23).to(torch.uint8).view(scales.dtype)


DEEP_GEMM_W8A8 = _formats("", None, backend.weight_format("deep_gemm_w8a8_scale", pack=_spread, unpack=_unspread))
