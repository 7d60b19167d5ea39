"""DeepSeek-V4's compressor, which pools every r tokens into one cache entry."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hal import Cache, SmallWeight
from hal.backend.comparison import same_bits
from hal.op.arguments import Arguments, Case, dtype_name
from hal.op.call import Call
from hal.op.contract import Built, Results
from hal.op.inputs import Inputs, dtype_named
from hal.platforms.devices import platform_of
from ops import _pages
from ops._common import ACTIVATIONS, define_op, is_readable, refuse_any
from ops.attention import entries
from ops.attention.cache import PACKED_BYTES, PACKED_D, is_packed
from ops.indexer.logits import SCALE_BYTES
from ops.indexer.query import check_storage, transformed
from ops.norm import normalised
from ops.rope import INDICES, check_rotary, make_cos_sin

_VALUES_AT_A_TIME = 2**24


def compress_kv_reference(
    kv: Tensor,
    score: Tensor,
    ape: SmallWeight,
    norm_weight: SmallWeight,
    positions: Tensor,
    cos_sin: Tensor,
    state: Cache,
    state_slots: Tensor,
    state_table: Tensor,
    requests: Tensor,
    cache: Cache,
    slots: Tensor,
    *,
    eps: float = 1e-6,
    hadamard: bool = False,
    fp8_dtype: torch.dtype | None = None,
) -> None:
    """Keeps each token's kv and score in `state`. A token that ends a window of r pools it into `cache`."""
    _compress(_VALUES_AT_A_TIME // (2 * ape.numel()), **locals())


def _compress(entries_at_a_time: int, **given: Any) -> None:
    kv, ape, cache, state = given["kv"], given["ape"], given["cache"], given["state"]
    tokens = _tokens(**given)
    # No more windows than this can end, which a GPU need not be asked.
    is_end, most = _ends_a_window(**given), min(len(kv), len(kv) // len(ape) + len(given["state_table"]))
    ends = is_end.nonzero()[:, 0] if is_readable(is_end) else is_end.int().argsort(descending=True, stable=True)[:most]
    for rows in ends.split(max(entries_at_a_time, 1)) if len(ends) else ():
        slots = given["slots"][rows].where(is_end[rows], -1)
        entries.store(_pooled(rows, tokens, **given), cache, slots, _fp8_of(**given))
    _pages.write(state, given["state_slots"], tokens.to(state.dtype))


def _fp8_of(cache: Tensor, norm_weight: Tensor, fp8_dtype: torch.dtype | None, **_: Any) -> torch.dtype:
    return fp8_dtype or entries.default_fp8(cache, len(norm_weight), platform_of(cache.device))


def _tokens(kv: Tensor, score: Tensor, ape: Tensor, positions: Tensor, **_: Any) -> Tensor:
    """As the state holds them."""
    return torch.cat([kv, score + ape[positions % len(ape)]], 1)


def _ends_a_window(ape: Tensor, positions: Tensor, cache: Tensor, slots: Tensor, **_: Any) -> Tensor:
    return (positions >= 0) & (positions % len(ape) == len(ape) - 1) & _pages.is_slot(slots, cache)


class _Windows(NamedTuple):
    """For some rows, where each token that they pool lies, oldest first."""

    positions: Tensor
    is_new: Tensor
    rows: Tensor
    """Of a token that is new in this call."""
    pages: Tensor
    """Of an older one, as the table has it."""


def _windows(
    rows: Tensor, ape: Tensor, norm_weight: Tensor, state: Tensor, state_table: Tensor, **given: Any
) -> _Windows:
    positions, requests = given["positions"].long(), given["requests"]
    ages = torch.arange(ape.numel() // len(norm_weight) - 1, -1, -1, device=rows.device)
    wanted, sources, request = positions[rows, None] - ages, (rows[:, None] - ages).clamp(min=0), requests[rows, None]
    continues = (rows[:, None] >= ages) & (requests[sources] == request) & (positions[sources] == wanted)
    is_new = continues.flip(1).cumprod(1).flip(1).bool()
    columns = (wanted // state.shape[1]).clamp(0, state_table.shape[1] - 1)
    return _Windows(wanted, is_new, sources, state_table[request.long().clamp(0, len(state_table) - 1), columns].long())


def _pooled(rows: Tensor, tokens: Tensor, **given: Any) -> Tensor:
    """The entries that these rows end, before they are rounded."""
    window, state, ratio, weight = _windows(rows, **given), given["state"], len(given["ape"]), given["norm_weight"]
    older = state[window.pages.clamp(0, len(state) - 1), window.positions % state.shape[1]]
    both = tokens[window.rows].where(window.is_new[..., None], older).unflatten(2, (2, -1))
    if both.shape[1] > ratio:
        both = torch.cat([both[:, :ratio, :, : len(weight)], both[:, ratio:, :, len(weight) :]], 1)
    exists = (window.positions >= 0)[..., None]
    entries = (both[:, :, 1].where(exists, -math.inf).softmax(1) * both[:, :, 0].where(exists, 0)).sum(1)
    entries = normalised(entries, weight, given["eps"])
    return transformed(entries, window.positions[:, -ratio], given["cos_sin"], given["hadamard"])


def _check_cache(args: Arguments, cache: Tensor) -> None:
    args.tensor("cache", cache, (..., "page_size", ...), (torch.uint8, *ACTIVATIONS))
    args.positive("cache", "page_size")
    head_dim = args.case["d"]
    if not is_packed(cache):
        args.tensor("cache", cache, (..., "page_size", "d"), None)
        args.case["cache_kind"] = dtype_name(cache.dtype)
        return
    widths = [head_dim + SCALE_BYTES, *([PACKED_BYTES] if head_dim == PACKED_D else [])]
    if cache.shape[2] not in widths:
        args.fail("cache", f"{' or '.join(map(str, widths))} bytes a token, since d is {head_dim}", cache.shape[2])
    _pages.check_packed(args, "cache", cache)
    args.case["cache_kind"] = "indexer" if cache.shape[2] == widths[0] else "packed"


def _check(args: Arguments, kv: Tensor, state: Tensor, state_table: Tensor, **given: Any) -> None:
    args.tensor("kv", kv, ("M", ...), torch.float32)
    args.tensor("norm_weight", given["norm_weight"], "d", ACTIVATIONS, dtype_as="weight_dtype")
    args.positive("norm_weight", "d")
    width, head_dim = kv.shape[1], args.case["d"]
    if width not in (head_dim, 2 * head_dim):
        args.fail("kv", f"d or 2d columns, where norm_weight has d={head_dim}", f"shape {list(kv.shape)}")
    args.case["overlap"] = bool(width != head_dim)
    args.tensor("score", given["score"], ("M", width), torch.float32)
    args.tensor("ape", given["ape"], ("r", width), torch.float32)
    args.positive("ape", "r")
    check_rotary(args, given["positions"], given["cos_sin"], head_dim)
    args.tensor("state", state, (..., "state_page_size", 2 * width), torch.float32)
    args.tensor("state_slots", given["state_slots"], "M", INDICES, dtype_as="state_slot_dtype")
    args.tensor("state_table", state_table, (..., ...), torch.int32)
    for name, tensor in {"state": state, "state_table": state_table}.items():
        if tensor.numel() == 0 and kv.shape[0]:
            args.fail(name, "at least one page", f"shape {list(tensor.shape)}")
    args.tensor("requests", given["requests"], "M", torch.int32)
    _check_cache(args, given["cache"])
    args.tensor("slots", given["slots"], "M", INDICES, dtype_as="slot_dtype")
    args.number("eps", given["eps"], least=0)
    check_storage(args, "d", given["hadamard"], given["fp8_dtype"])


def _check_values(args: Arguments, **given: Any) -> None:
    """Only rows that store an entry can break a precondition, so padding may hold anything."""
    is_end, positions, requests, state = _ends_a_window(**given), given["positions"], given["requests"], given["state"]
    (count, columns), (pages, page_size, _) = given["state_table"].shape, state.shape
    if not is_end.any():
        return
    reach = min(len(given["cos_sin"]) + len(given["ape"]) - 1, columns * page_size)
    refuse_any(args, "positions", positions, is_end & (positions >= reach), "tokens within cos_sin and state_table")
    is_wrong = is_end & ((requests < 0) | (requests >= count))
    refuse_any(args, "requests", requests, is_wrong, f"rows of state_table, from 0 to {count - 1}")
    window = _windows(is_end.nonzero()[:, 0], **given)
    is_read = ~window.is_new & (window.positions >= 0)
    if len(wrong := window.pages[is_read & ((window.pages < 0) | (window.pages >= pages))]):
        args.fail("state_table", f"pages from 0 to {pages - 1} for the tokens that are pooled", wrong[0].item())
    is_wrong = torch.isin(
        given["state_slots"].long(), (window.pages * page_size + window.positions % page_size)[is_read]
    )
    expected = "no slot that this call also pools from (a request's rows must be adjacent, with consecutive positions)"
    refuse_any(args, "state_slots", given["state_slots"], is_wrong, expected)


def _inputs(
    make: Inputs,
    M: int = 1,
    B: int | None = None,
    d: int = PACKED_D,
    r: int = 4,
    overlap: bool | None = None,
    R: int = 64,
    state_page_size: int | None = None,
    page_size: int | None = None,
    cache_kind: str = "packed",
    weight_dtype: str = "bfloat16",
    position_dtype: str = "int64",
    state_slot_dtype: str = "int64",
    slot_dtype: str = "int64",
    ends: str = "all",
    keeps_all: bool = True,
) -> Built:
    """B requests share the rows: by default one each, or one all of over 512. Pages are as large as vLLM's.

    The last token of "all" requests `ends` a window, or of "none" or "some". Unless it `keeps_all`, the state gets only
    the tokens that a later call will read.
    """
    parts = 1 + (r == 4 if overlap is None else overlap)
    page, requests = state_page_size or (4 if r == 4 else 8), max(B or (M if M <= 512 else 1), 1)
    each, rows = max(-(-M // requests), 1), torch.arange(M, device=make.device)
    owners, beyond = (
        rows // each,
        make.integers(requests, low=int(ends == "none"), high=max(r - 1, 1) * (ends != "all")),
    )
    beyond[::2] *= ends != "some"
    lengths = r * (-(-each // r) + (torch.arange(requests, device=make.device) + 1) % 3) + beyond
    positions, longest = lengths[owners] - each + rows % each, each + 4 * r
    # A request has pages only for the tokens that this call reads or writes. Page 0 is NaN, and nobody's.
    owned, first = (each + parts * r) // page + 2, (lengths - each - parts * r).clamp(min=0)[:, None] // page
    columns = torch.arange(longest // page + 1, device=make.device) - first
    table = (1 + make.permutation(requests, owned)).gather(1, columns.clamp(0, owned - 1))
    table = table.where((columns >= 0) & (columns < owned), -7)
    state = make.normal(1 + requests * owned, page, 2 * parts * d, std=2.0)
    state[0] = math.nan
    state_slots = table[owners, positions // page] * page + positions % page
    state_slots = state_slots.where((positions >= lengths[owners] - parts * r) | keeps_all, -1)
    kv, score, ape = (make.normal(count, parts * d, std=2.0) for count in (M, M, r))
    return (
        *(kv, score, ape, make.normal(d, dtype=weight_dtype, mean=1.0, std=0.3)),
        *(positions.to(dtype_named(position_dtype)), make_cos_sin(make, longest, R)),
        *(state, state_slots.to(dtype_named(state_slot_dtype)), table, owners.int()),
        *entries.make_cache(make, M, page_size or (64 if r == 4 else 2), d, cache_kind, slot_dtype),
    )


def _select(call: Call, rows: Tensor) -> dict[str, Tensor]:
    """Without its neighbours, a row can pool only the tokens that they left in the state."""
    window, slots, state_slots = _windows(rows, **call.values), call.values["slots"], call.values["state_slots"]
    is_lost = (window.is_new & (state_slots[window.rows] < 0)).any(1)
    # Nor may the same call store those again.
    pooled = window.rows[:, :-1][window.is_new[:, :-1] & _ends_a_window(**call.values)[rows, None]]
    return {
        "slots": slots[rows].where(~is_lost, -1),
        "state_slots": state_slots[rows].where(~torch.isin(rows, pooled), -1),
    }


def _error(call: Call, results: Results, expected: Results) -> float:
    """The state must be exact."""
    if not same_bits(results[:1], expected[:1]):
        return math.inf
    given = call.values | {name: call.values[name].double() for name in ("kv", "score")}
    rows = _ends_a_window(**given).nonzero()[:, 0]
    exact = _pooled(rows, _tokens(**given), **given) if len(rows) else given["kv"][:0, : call.case["d"]]
    return entries.error(results[1], expected[1], given["slots"][rows], exact, _fp8_of(**given))


def _traffic(call: Call) -> int:
    """Each new token is read and kept once. Of an older one, the channels that are pooled are read."""
    given, token = call.values, call.values["state"][:1, :1].nbytes
    window = _windows(_ends_a_window(**given).nonzero()[:, 0], **given)
    older, kept = int((~window.is_new & (window.positions >= 0)).sum()), int((given["state_slots"] >= 0).sum())
    return (
        (call.row_count + kept) * token + older * 8 * call.case["d"] + len(window.rows) * given["cache"][:1, :1].nbytes
    )


_INDEXER: Case = {"d": 128, "cache_kind": "indexer"}
_DRAFTS: Case = {"M": 6, "B": 2, "ends": "some", "page_size": 4}
_NARROW: Case = {"d": 24, "R": 6, "cache_kind": "float32", "ends": "some", "page_size": 5}
_PREFILL: Case = {"M": 8192, "keeps_all": False}


compress_kv = define_op(
    inputs=_inputs,
    tolerance=1e-4,
    check=_check,
    check_values=_check_values,
    error=_error,
    samples=[
        _DRAFTS,
        _DRAFTS | _INDEXER | {"hadamard": True, "page_size": 16},
        {"M": 2, "r": 128},
        {"M": 4500, "B": 3, "ends": "some"},
        {"M": 9000, "B": 3, "r": 128, "ends": "some"},
    ],
    edge_cases=[
        {"M": 0},
        {"M": 3, "ends": "none", "page_size": 1, **_INDEXER},
        {"M": 4, "page_size": 1, "fp8_dtype": "float8_e4m3fnuz", "slot_dtype": "int32", "position_dtype": "int32"},
        _NARROW | {"M": 20, "B": 2, "r": 3, "overlap": True, "state_page_size": 5, "keeps_all": False, "eps": 0.5},
        _NARROW | {"M": 4, "B": 2, "r": 1, "cache_kind": "bfloat16", "state_slot_dtype": "int32"},
        _NARROW | {"M": 9, "B": 3, "r": 40, "cache_kind": "indexer", "weight_dtype": "float32"},
        {"M": 20000, "B": 7, "ends": "some", "keeps_all": False, **_INDEXER},
    ],
    batch_dims=("M",),
    per_row=("kv", "score", "positions", "state_slots", "requests", "slots"),
    select=_select,
    batch_invariant=functools.partial(_compress, 1),
    traffic=_traffic,
    benchmarks=[
        *({"M": rows, "r": ratio} for rows, ratio in ((1, 4), (32, 4), (32, 128))),
        {"M": 32, "hadamard": True, **_INDEXER},
        {"M": 32, "r": 128, "ends": "none"},
        *(_PREFILL | more for more in ({}, {"r": 128}, _INDEXER)),
    ],
    as_stored=("state", "cache"),
)(compress_kv_reference)
