"""Attention over listed cache slots, as in DeepSeek-V4, DeepSeek-V3.2 and GLM-5, and the op that fills its caches."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hal import Cache, LargeInput
from hal.op.arguments import Arguments, Case, dtype_name
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs, dtype_named
from ops import _pages
from ops._common import ACTIVATIONS, define_op, fresh, refuse_any, widened
from ops._lengths import Rows, by_length
from ops.attention.cache import (
    DEFAULT_FP8,
    PACKED_D,
    PACKED_DIMS,
    V32_D,
    V32_QUANTISED,
    check_cache,
    check_encoding,
    gathered,
    is_v32,
    make_cache,
    v32_scales,
    write_rows,
)

LIST_NAMES = "window", "compressed"
LENGTHS = {"window_lens", "compressed_lens"}
WIDE_SLOTS = {"int64"}
ENCODINGS = {"window_fp8_dtype", "compressed_fp8_dtype"}
V32_CACHE = {"656_bytes"}
V32_OPTIONS = {"v_dim", "power_of_two"}
"""These five are the `extras` that a kernel may declare."""
_SLOT_DTYPES = torch.int32, torch.int64
_SLOTS_AT_A_TIME = 128


class SlotList(NamedTuple):
    cache: Tensor
    slots: Tensor
    lens: Tensor | None
    fp8_dtype: torch.dtype

    def with_holes(self) -> Tensor:
        """The slots, with -1 past each row's length."""
        if self.lens is None:
            return self.slots
        return self.slots.where(torch.arange(self.slots.shape[1], device=self.slots.device) < self.lens[:, None], -1)


def sparse_mla_decode_reference(
    q: Tensor,
    window_cache: LargeInput,
    window_slots: Tensor,
    compressed_cache: LargeInput | None = None,
    compressed_slots: Tensor | None = None,
    *,
    softmax_scale: float,
    sinks: Tensor | None = None,
    window_lens: Tensor | None = None,
    compressed_lens: Tensor | None = None,
    window_fp8_dtype: torch.dtype = DEFAULT_FP8,
    compressed_fp8_dtype: torch.dtype = DEFAULT_FP8,
    v_dim: int | None = None,
    power_of_two: bool = False,
) -> Tensor:
    """Attention of q [M, heads, D] over the cache rows that its lists name. -1 is a hole.

    A row is the key, and its first `v_dim` columns, by default all, are the value.
    """
    given = _filled(
        (window_cache, window_slots, window_lens, window_fp8_dtype),
        (compressed_cache, compressed_slots, compressed_lens, compressed_fp8_dtype),
    )
    scaled, lists = widened(q) * softmax_scale, [each._replace(slots=each.with_holes()) for each in given]

    def attend(some: Rows, longest: int, block: int) -> Tensor:
        rows = scaled[some]
        row_max = rows.new_full((*rows.shape[:2], 1), torch.finfo(rows.dtype).min)
        row_sum, accumulator = torch.zeros_like(row_max), torch.zeros_like(rows[..., :v_dim])
        for cache, slots, _, fp8_dtype in lists:
            for start in range(0, min(slots.shape[1], longest), block):
                listed = slots[some, start : start + block]
                listed = pad(listed, (0, block - listed.shape[1]), value=-1)
                is_key = _pages.is_slot(listed, cache)
                keys = gathered(cache, listed.where(is_key, 0), rows.dtype, fp8_dtype).where(is_key[..., None], 0)
                scores = (rows @ keys.mT).where(is_key[:, None], -math.inf)
                new_max = torch.maximum(row_max, scores.detach().amax(2, keepdim=True))
                weights, decay = (scores - new_max).exp(), (row_max - new_max).exp()
                row_sum = row_sum * decay + weights.sum(2, keepdim=True)
                accumulator, row_max = accumulator * decay + weights @ keys[..., :v_dim], new_max
        if sinks is not None:
            row_sum = row_sum + (sinks[:, None] - row_max.where(row_sum != 0, 0)).exp()
        return accumulator / row_sum.where(row_sum != 0, 1)

    ends, width = window_slots.new_zeros(q.shape[0]), 0
    for each in lists:
        ends, width = torch.maximum(ends, _ends(each.slots)), max(width, each.slots.shape[1])
    return fresh(by_length(attend, ends, width, _SLOTS_AT_A_TIME), q.dtype)


def sparse_cache_write_reference(
    kv: Tensor, cache: Cache, slots: Tensor, *, fp8_dtype: torch.dtype = DEFAULT_FP8
) -> None:
    """Store rows kv [M, D] in a cache of `sparse_mla_decode`, packing them if it is uint8. -1 skips a row."""
    write_rows(kv, cache, slots, fp8_dtype=fp8_dtype)


def lists_of(*caches_and_slots: Tensor | None, **keywords: Any) -> list[SlotList]:
    """The lists of a call that can name a token, from its arguments after q."""
    return _filled(
        *(
            (cache, slots, keywords.get(f"{name}_lens"), keywords.get(f"{name}_fp8_dtype", DEFAULT_FP8))
            for name, cache, slots in zip(LIST_NAMES, caches_and_slots[::2], caches_and_slots[1::2], strict=True)
        )
    )


def value_width(q: Tensor, v_dim: int | None = None, **_: Any) -> int:
    return v_dim or q.shape[2]


def _filled(*lists: tuple[Any, ...]) -> list[SlotList]:
    return [
        each
        for each in map(SlotList._make, lists)
        if each.cache is not None and len(each.cache) and each.slots.shape[1]
    ]


def _ends(slots: Tensor) -> Tensor:
    """Past each row's last slot that is no hole."""
    counts = torch.arange(1, slots.shape[1] + 1, dtype=slots.dtype, device=slots.device)
    return pad(counts.where(slots >= 0, 0), (1, 0)).amax(1)


def _check_list(args: Arguments, name: str, width: str, given: dict[str, Any]) -> None:
    """What release 0.1.0 lacked joins the case only where it is used."""
    slots, lens = given[f"{name}_slots"], given[f"{name}_lens"]
    args.tensor(f"{name}_slots", slots, ("M", width), _SLOT_DTYPES)
    if slots.dtype != torch.int32:
        args.case[f"{name}_slot_dtype"] = dtype_name(slots.dtype)
    if lens is not None:
        args.tensor(f"{name}_lens", lens, "M", torch.int32)
        args.case[f"has_{name}_lens"] = True


def _check(args: Arguments, q: Tensor, window_cache: Tensor, **given: Any) -> None:
    args.tensor("q", q, "M heads D", ACTIVATIONS, dtype_as="dtype")
    args.positive("q", "heads", "D")
    check_cache(args, "window_cache", window_cache, "page_size", (torch.uint8, q.dtype), PACKED_DIMS)
    _check_list(args, "window", "W", given)
    args.case["compressed"] = given["compressed_cache"] is not None or given["compressed_slots"] is not None
    if args.case["compressed"]:
        cache = given["compressed_cache"]
        check_cache(args, "compressed_cache", cache, "compressed_page_size", (window_cache.dtype,), PACKED_DIMS)
        _check_list(args, "compressed", "C", given)
    elif given["compressed_lens"] is not None:
        args.fail(
            "compressed_lens", "None, since there are no compressed_slots", type(given["compressed_lens"]).__name__
        )
    args.number("softmax_scale", given["softmax_scale"])
    args.case["has_sinks"] = given["sinks"] is not None
    if args.case["has_sinks"]:
        args.tensor("sinks", given["sinks"], "heads", torch.float32)
    for name in LIST_NAMES:
        check_encoding(args, f"{name}_fp8_dtype", given[f"{name}_fp8_dtype"])
    if given["v_dim"] is not None:
        args.integer("v_dim", given["v_dim"], least=1, most=args.case["D"])
    if given["power_of_two"] is not False:
        args.flag("power_of_two", given["power_of_two"])


def _check_values(args: Arguments, **given: Any) -> None:
    for name in LIST_NAMES:
        if (cache := given[f"{name}_cache"]) is not None:
            slots = SlotList(cache, given[f"{name}_slots"], given.get(f"{name}_lens"), DEFAULT_FP8).with_holes()
            is_wrong, count = (slots != -1) & ~_pages.is_slot(slots, cache), cache.shape[0] * cache.shape[1]
            refuse_any(args, f"{name}_slots", slots, is_wrong, f"-1 or one of the {count} slots of {name}_cache")
            if is_v32(cache) and count:
                scales = v32_scales(cache, slots.clamp(min=0))
                is_wrong, expected = scales.signbit(), "tokens without a negative scale"
                if given.get("power_of_two"):
                    is_wrong, expected = scales.frexp().mantissa != 0.5, "tokens whose scales are powers of two"
                refuse_any(args, f"{name}_slots", slots, is_wrong.any(2) & (slots != -1), expected)


def _lengths(make: Inputs, slots: Tensor, longest: int | None, ragged: bool) -> Tensor:
    """If `ragged`, some are out of range, and past each lie slots of NaN and slots outside the cache."""
    (rows, width), longest = slots.shape, slots.shape[1] if longest is None else longest
    lens = make.integers(rows, low=0 if ragged else longest, high=longest)
    if ragged and make.has_values:
        lens[2:3], lens[3:4], lens[4:5] = width + 9, -3, 0
        places = torch.arange(width, device=make.device)
        slots.copy_(slots.where(places < lens[:, None], places % 2 * torch.iinfo(slots.dtype).max))
    return lens


def _inputs(
    make: Inputs,
    M: int = 1,
    heads: int = 64,
    D: int = PACKED_D,
    W: int = 128,
    C: int = 512,
    page_size: int = 64,
    compressed_page_size: int = 64,
    dtype: str = "bfloat16",
    packed: bool = True,
    compressed: bool = True,
    has_sinks: bool = True,
    softmax_scale: float = PACKED_D**-0.5,
    ragged: bool = False,
    prefill: bool = False,
    has_window_lens: bool = False,
    has_compressed_lens: bool = False,
    used: int | None = None,
    window_slot_dtype: str = "int32",
    compressed_slot_dtype: str = "int32",
    window_fp8_dtype: str = "float8_e4m3fn",
    compressed_fp8_dtype: str = "float8_e4m3fn",
    v_dim: int | None = None,
    power_of_two: bool = False,
) -> Built:
    """With `prefill` the rows draw on one request's slots. Otherwise each has its own. `used` caps compressed_lens."""
    lists, keywords = [], dict[str, Any](softmax_scale=softmax_scale, v_dim=v_dim, power_of_two=power_of_two)
    for name, width, size, has_lens, longest, slot_dtype, fp8_dtype in [
        ("window", W, page_size, has_window_lens, None, window_slot_dtype, window_fp8_dtype),
        ("compressed", C, compressed_page_size, has_compressed_lens, used, compressed_slot_dtype, compressed_fp8_dtype),
    ][: 1 + compressed]:
        tokens = M + width if prefill else M * width
        cache = make_cache(make, size + tokens, size, D, dtype, packed, fp8_dtype, power_of_two)
        slots = size + (make.integers(M, width, high=tokens - 1) if prefill else make.permutation(M, width))
        slots, keywords[f"{name}_fp8_dtype"] = slots.to(dtype_named(slot_dtype)), dtype_named(fp8_dtype)
        if ragged and make.has_values:  # Holes anywhere, a row of nothing else, and NaN where a hole might lead.
            slots[make.uniform(M, width) < 0.2], slots[1:2], slots[2:3, 5:] = -1, -1, -1
            cache[0] = 0xFF if packed else math.nan
        if has_lens:
            keywords[f"{name}_lens"] = _lengths(make, slots, longest, ragged)
        lists += [cache, slots]
    keywords["sinks"] = make.normal(heads, mean=4.0, std=2.0) if has_sinks else None
    return make.normal(M, heads, D, dtype=dtype), *lists, keywords


def _traffic(call: Call) -> int:
    q = call.values["q"]
    total = q.nbytes + q[..., : call.values["v_dim"]].nbytes
    for each in call.pass_to(lambda q, *lists, **keywords: lists_of(*lists, **keywords)):
        count = int((each.with_holes() >= 0).sum())
        total += min(count * each.cache[:1, :1].nbytes, each.cache.nbytes) + count * each.slots.element_size()
    return total


def _tolerance(call: Call) -> float:
    return 2e-5 if call.case["dtype"] == "float32" else 1e-2


_SMALL: Case = {"M": 3, "W": 64, "C": 64, "ragged": True}
_UNPACKED: Case = {"packed": False}
_PRO_SIZES: Case = {"heads": 128, "C": 1024}
_LENGTHS: Case = {"has_window_lens": True, "has_compressed_lens": True}
_RATIO_128: Case = {"C": 8192, "used": 64, "compressed_page_size": 2, "has_compressed_lens": True}
_FNUZ = "float8_e4m3fnuz"
V32: Case = {"D": V32_D, "v_dim": V32_QUANTISED, "W": 2048, "compressed": False, "has_sinks": False}
"""The call of DeepSeek-V3.2, which has 128 heads, and of GLM-5, which has 64."""
_V32_CALLS = dict.fromkeys(V32_CACHE, lambda call: call.case["packed"] and call.case["D"] == V32_D)


sparse_mla_decode = define_op(
    inputs=_inputs,
    tolerance=_tolerance,
    check=_check,
    check_values=_check_values,
    outputs=lambda q, *_, **options: q.new_empty(*q.shape[:2], value_width(q, **options)),
    samples=[
        _SMALL,
        _SMALL | _UNPACKED,
        {"M": 3, "ragged": True, "compressed": False, **_UNPACKED},
        _SMALL | _LENGTHS | {"heads": 16, "window_slot_dtype": "int64"},
        _SMALL | {"heads": 16, "window_fp8_dtype": _FNUZ},
        # V4's lists: few rows of them are split, and each split still has whole tiles of 64 with holes.
        {"M": 3, "heads": 16, "ragged": True},
        {"M": 2, "heads": 16, "ragged": True, **_UNPACKED},
        V32 | {"M": 3, "heads": 16, "W": 200, "ragged": True},
        V32 | {"M": 3, "heads": 16, "W": 200, "ragged": True, "power_of_two": True, "has_window_lens": True},
        V32 | {"M": 3, "heads": 16, "W": 200, "ragged": True, **_UNPACKED},
        {"M": 20, "ragged": True},
        {"M": 70, "ragged": True, **_PRO_SIZES},
        {"M": 70, "ragged": True, **_UNPACKED},
        V32 | {"M": 40, "heads": 128, "ragged": True},
    ],
    edge_cases=[
        {"M": 0},
        {"M": 2, "heads": 2, "W": 0, "C": 0},
        {"M": 5, "heads": 3, "D": 40, "W": 7, "C": 150, "page_size": 5, "dtype": "float32", "ragged": True} | _UNPACKED,
        {"M": 3, "heads": 8, "W": 30, "C": 9, "compressed_page_size": 2, "dtype": "float16", "ragged": True},
        {"M": 3, "heads": 16, "compressed": False, "has_sinks": False, "ragged": True},
        {"M": 1, "heads": 16, "W": 20, "C": 20, "dtype": "float32"},
        {"M": 6, "heads": 4, "W": 40, "C": 200, "ragged": True, "compressed_slot_dtype": "int64", **_LENGTHS},
        {"M": 5, "heads": 4, "ragged": True, "compressed": False, "has_window_lens": True, **_UNPACKED},
        {"M": 2, "heads": 4, "W": 9, "C": 40, "window_fp8_dtype": _FNUZ, "compressed_fp8_dtype": _FNUZ},
        {"M": 3, "heads": 3, "D": 40, "v_dim": 17, "W": 7, "C": 50, "dtype": "float32", "ragged": True} | _UNPACKED,
        {"M": 2, "heads": 2, "W": 9, "C": 9, "v_dim": 300},
        V32 | {"M": 5, "heads": 5, "W": 40, "page_size": 3, "ragged": True, "window_fp8_dtype": _FNUZ},
        V32 | {"M": 5, "heads": 4, "W": 9, "C": 40, "compressed": True, "has_sinks": True, "ragged": True, **_LENGTHS},
        V32 | {"M": 2, "heads": 4, "W": 20, "dtype": "float32", "window_slot_dtype": "int64"},
        V32 | {"M": 3, "heads": 4, "W": 70, "dtype": "float16", "ragged": True, **_UNPACKED},
        {"M": 1100, "prefill": True},
        V32 | {"M": 500, "prefill": True, "ragged": True},
    ],
    batch_dims=("M", "C"),
    per_row=("q", "window_slots", "compressed_slots", "window_lens", "compressed_lens"),
    traffic=_traffic,
    benchmarks=[
        *({"M": rows} for rows in (1, 32, 256)),
        {"M": 32, **_PRO_SIZES},
        {"M": 32, "heads": 16},
        {"M": 32, **_RATIO_128},
        {"M": 4096, "prefill": True},
        {"M": 32, **_UNPACKED},
        {"M": 4096, "W": 640, "compressed": False, "prefill": True, **_UNPACKED},
        *(V32 | {"M": 32, "heads": heads} for heads in (16, 64, 128)),
        V32 | {"M": 1024, "heads": 128, "prefill": True, **_UNPACKED},
    ],
    as_stored=("window_cache", "compressed_cache"),
    extras=(*sorted(LENGTHS), *sorted(ENCODINGS), "v_dim", "power_of_two"),
    features={"int64": lambda call: any(f"{name}_slot_dtype" in call.case for name in LIST_NAMES), **_V32_CALLS},
)(sparse_mla_decode_reference)


def _check_write(args: Arguments, kv: Tensor, cache: Tensor, slots: Tensor, fp8_dtype: torch.dtype) -> None:
    args.tensor("kv", kv, "M D", ACTIVATIONS, dtype_as="dtype")
    args.positive("kv", "D")
    check_cache(args, "cache", cache, "page_size", (torch.uint8, kv.dtype), PACKED_DIMS)
    args.tensor("slots", slots, "M", _SLOT_DTYPES, dtype_as="slot_dtype")
    check_encoding(args, "fp8_dtype", fp8_dtype)


def _inputs_write(
    make: Inputs,
    M: int = 1,
    D: int = PACKED_D,
    page_size: int = 64,
    dtype: str = "bfloat16",
    packed: bool = True,
    slot_dtype: str = "int32",
) -> Built:
    cache, kv = make_cache(make, M + page_size, page_size, D, dtype, packed), make.normal(M, D, dtype=dtype)
    kv[1:2, : D // 2] = 0
    return (kv, cache, _pages.make_slots(make, M, len(cache), page_size, slot_dtype))


sparse_cache_write = define_op(
    inputs=_inputs_write,
    tolerance=0.0,
    check=_check_write,
    samples=[{"M": 5}, {"M": 5, **_UNPACKED}, {"M": 5, "fp8_dtype": _FNUZ}, {"M": 5, "D": V32_D}, {"M": 25000}],
    edge_cases=[
        {"M": 0},
        {"M": 9, "page_size": 1, "dtype": "float32", "slot_dtype": "int64"},
        {"M": 9, "page_size": 2, "dtype": "float16"},
        {"M": 9, "D": V32_D, "page_size": 3, "dtype": "float32", "slot_dtype": "int64", "fp8_dtype": _FNUZ},
        {"M": 70, "D": 37, "page_size": 5, "dtype": "float32", **_UNPACKED},
    ],
    batch_dims=("M",),
    per_row=("kv", "slots"),
    batch_invariant=write_rows,
    traffic=_pages.bytes_written,
    benchmarks=[{"M": 32}, {"M": 2**18}, {"M": 32, "D": V32_D}, {"M": 2**18, "D": V32_D}],
    as_stored=("cache",),
    extras=("fp8_dtype",),
    features=_V32_CALLS,
)(sparse_cache_write_reference)
