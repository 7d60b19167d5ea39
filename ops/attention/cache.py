"""The rows of sparse attention's caches, packed or not, for every op that reads or writes them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hal.op.arguments import Arguments
from hal.op.inputs import Inputs
from ops import _pages
from ops._common import FP8, fresh
from ops.quant import quantised, spread

# DeepSeek-V4's packed token: 448 values in fp8, each 64 with a one-byte power of two, and the 64 rotary values in bf16.
PACKED_D, QUANTISED, GROUP = 512, 448, 64
VALUE_BYTES, PACKED_BYTES = 576, 584
# DeepSeek-V3.2's is in one piece: 512 values in fp8, an f32 scale for each 128, and the 64 rotary values in bf16.
V32_D, V32_QUANTISED, V32_GROUP = 576, 512, 128
V32_ROTARY_START, V32_BYTES = 528, 656
PACKED_DIMS = PACKED_D, V32_D
DEFAULT_FP8 = torch.float8_e4m3fn


def is_packed(cache: Tensor) -> bool:
    return cache.dtype == torch.uint8


def is_v32(cache: Tensor) -> bool:
    return is_packed(cache) and cache.shape[2] == V32_BYTES


def v32_scales(cache: Tensor, slots: Tensor) -> Tensor:
    return _pages.read(cache[..., V32_QUANTISED:V32_ROTARY_START], slots).contiguous().view(torch.float32)


def gathered(cache: Tensor, slots: Tensor, dtype: torch.dtype, fp8_dtype: torch.dtype = DEFAULT_FP8) -> Tensor:
    """The rows in these slots, unpacked."""
    if not is_packed(cache):
        return _pages.read(cache, slots).to(dtype)
    if is_v32(cache):
        tokens, scales = _pages.read(cache, slots), spread(v32_scales(cache, slots), V32_QUANTISED, V32_GROUP)
        values, rotary = tokens[..., :V32_QUANTISED], tokens[..., V32_ROTARY_START:]
    else:
        tokens, exponents = (_pages.read(part, slots) for part in _pages.packed_parts(cache, VALUE_BYTES))
        scales = spread((exponents.int() << 23).view(torch.float32), QUANTISED, GROUP)
        values, rotary = tokens[..., :QUANTISED], tokens[..., QUANTISED:]
    return torch.cat([values.view(fp8_dtype).to(dtype) * scales, rotary.view(torch.bfloat16).to(dtype)], -1)


def write_rows(kv: Tensor, cache: Tensor, slots: Tensor, *, fp8_dtype: torch.dtype = DEFAULT_FP8) -> None:
    """Stores kv [M, D] of any float dtype."""
    if not is_packed(cache):
        _pages.write(cache, slots, kv.to(cache.dtype))
    elif is_v32(cache):
        values, scales = quantised(kv[:, :V32_QUANTISED].detach(), V32_GROUP, True, fp8_dtype)
        _pages.write(cache, slots, _as_bytes(values, scales, fresh(kv[:, V32_QUANTISED:].detach(), torch.bfloat16)))
    else:
        for part, rows in zip(_pages.packed_parts(cache, VALUE_BYTES), _packed(kv, fp8_dtype), strict=True):
            _pages.write(part, slots, rows)


def _as_bytes(*parts: Tensor) -> Tensor:
    return torch.cat([part.view(torch.uint8) for part in parts], -1)


def _packed(kv: Tensor, fp8_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The value bytes and the scale bytes of rows [..., 512]."""
    values, scales = quantised(kv[..., :QUANTISED].detach(), GROUP, True, fp8_dtype)
    rotary = fresh(kv[..., QUANTISED:].detach(), torch.bfloat16)
    exponents = pad((scales.view(torch.int32) >> 23).to(torch.uint8), (0, 1))
    return _as_bytes(values, rotary), exponents


def check_cache(
    args: Arguments,
    name: str,
    cache: Tensor,
    page_size: str,
    dtypes: tuple[torch.dtype, ...],
    packed_dims: tuple[int, ...] = (PACKED_D,),
) -> None:
    """The case must have D already."""
    args.tensor(name, cache, (..., page_size, ...), dtypes)
    args.positive(name, page_size)
    args.case["packed"] = is_packed(cache)
    head_dim = args.case["D"]
    if is_packed(cache) and head_dim not in packed_dims:
        valid = " or ".join(map(str, packed_dims))
        args.fail(name, f"an unpacked cache, since D is {head_dim} and not {valid}", "dtype uint8")
    if is_packed(cache) and cache.shape[2] != (token_bytes := V32_BYTES if head_dim == V32_D else PACKED_BYTES):
        width = f"shape [any, {page_size}={cache.shape[1]}, {token_bytes}], since D is {head_dim}"
        args.fail(name, width, f"shape {list(cache.shape)}")
    args.tensor(name, cache, (..., page_size, ... if is_packed(cache) else "D"), dtypes)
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
    power_of_two: bool = False,
) -> Tensor:
    pages = -(-tokens // max(page_size, 1))
    if not packed:
        return make.normal(pages, page_size, head_dim, dtype=dtype)
    if head_dim == V32_D:
        exponents = make.uniform(pages, page_size, V32_QUANTISED // V32_GROUP) * 3 - 7.5
        return _as_bytes(
            make.normal(pages, page_size, V32_QUANTISED, dtype=fp8_dtype, std=32.0),
            (exponents.round() if power_of_two else exponents).exp2(),
            make.normal(pages, page_size, V32_D - V32_QUANTISED, dtype="bf16"),
        )
    cache = make.empty(pages, page_size, PACKED_BYTES, dtype=torch.uint8)
    values, exponents = _pages.packed_parts(cache, VALUE_BYTES)
    values[..., :QUANTISED] = make.normal(pages, page_size, QUANTISED, dtype=fp8_dtype, std=32.0).view(torch.uint8)
    values[..., QUANTISED:] = make.normal(pages, page_size, GROUP, dtype="bf16").view(torch.uint8)
    exponents.copy_(make.integers(*exponents.shape, low=120, high=123))
    return cache
