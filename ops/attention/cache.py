"""The rows of DeepSeek-V4's attention caches, packed or not, for every op that reads or writes them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hal.op.arguments import Arguments
from hal.op.inputs import Inputs
from ops import _pages
from ops._common import FP8, fresh
from ops.quant import quantised, spread

# A packed token: 448 values in fp8, each 64 with a one-byte power of two, and the 64 rotary values in bf16.
PACKED_D, QUANTISED, GROUP = 512, 448, 64
VALUE_BYTES, PACKED_BYTES = 576, 584
DEFAULT_FP8 = torch.float8_e4m3fn


def is_packed(cache: Tensor) -> bool:
    return cache.dtype == torch.uint8


def gathered(cache: Tensor, slots: Tensor, dtype: torch.dtype, fp8_dtype: torch.dtype = DEFAULT_FP8) -> Tensor:
    """The rows in these slots, unpacked."""
    if not is_packed(cache):
        return _pages.read(cache, slots).to(dtype)
    values, exponents = (_pages.read(part, slots) for part in _pages.packed_parts(cache, VALUE_BYTES))
    scales = spread((exponents.int() << 23).view(torch.float32), QUANTISED, GROUP)
    plain = values[..., :QUANTISED].view(fp8_dtype).to(dtype) * scales
    return torch.cat([plain, values[..., QUANTISED:].view(torch.bfloat16).to(dtype)], -1)


def write_rows(kv: Tensor, cache: Tensor, slots: Tensor, *, fp8_dtype: torch.dtype = DEFAULT_FP8) -> None:
    """Stores kv [M, D] of any float dtype."""
    if not is_packed(cache):
        _pages.write(cache, slots, kv.to(cache.dtype))
        return
    for part, rows in zip(_pages.packed_parts(cache, VALUE_BYTES), _packed(kv, fp8_dtype), strict=True):
        _pages.write(part, slots, rows)


def _packed(kv: Tensor, fp8_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The value bytes and the scale bytes of rows [..., 512]."""
    values, scales = quantised(kv[..., :QUANTISED].detach(), GROUP, True, fp8_dtype)
    rotary = fresh(kv[..., QUANTISED:].detach(), torch.bfloat16)
    exponents = pad((scales.view(torch.int32) >> 23).to(torch.uint8), (0, 1))
    return torch.cat([values.view(torch.uint8), rotary.view(torch.uint8)], -1), exponents


def check_cache(args: Arguments, name: str, cache: Tensor, page_size: str, dtypes: tuple[torch.dtype, ...]) -> None:
    """The case must have D already."""
    args.tensor(name, cache, (..., page_size, ...), dtypes)
    args.positive(name, page_size)
    args.case["packed"] = is_packed(cache)
    if is_packed(cache) and args.case["D"] != PACKED_D:
        args.fail(name, f"an unpacked cache, since D is {args.case['D']} and not {PACKED_D}", "dtype uint8")
    args.tensor(name, cache, (..., page_size, PACKED_BYTES if is_packed(cache) else "D"), dtypes)
    if is_packed(cache):
        _pages.check_packed(args, name, cache)


def check_encoding(args: Arguments, name: str, fp8_dtype: torch.dtype) -> None:
    """The default stays out of the case, by which earlier plans name their calls."""
    if fp8_dtype is not DEFAULT_FP8:
        args.dtype(name, fp8_dtype, FP8)


def make_cache(
    make: Inputs,
    tokens: int,
    page_size: int,
    head_dim: int,
    dtype: str,
    packed: bool,
    fp8_dtype: str | torch.dtype = DEFAULT_FP8,
) -> Tensor:
    pages = -(-tokens // max(page_size, 1))
    if not packed:
        return make.normal(pages, page_size, head_dim, dtype=dtype)
    cache = make.empty(pages, page_size, PACKED_BYTES, dtype=torch.uint8)
    values, exponents = _pages.packed_parts(cache, VALUE_BYTES)
    values[..., :QUANTISED] = make.normal(pages, page_size, QUANTISED, dtype=fp8_dtype, std=32.0).view(torch.uint8)
    values[..., QUANTISED:] = make.normal(pages, page_size, GROUP, dtype="bf16").view(torch.uint8)
    exponents.copy_(make.integers(*exponents.shape, low=120, high=123))
    return cache
