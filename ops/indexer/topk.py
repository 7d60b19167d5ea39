"""The top-k of the indexer's scores, as cache slots."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hal import LargeInput
from hal.backend.comparison import relative_error
from hal.errors import ArgumentError
from hal.op.arguments import Arguments
from hal.op.call import Call
from hal.op.contract import Built, Results
from hal.op.inputs import Inputs
from ops import _pages
from ops._common import define_op, fresh
from ops._lengths import Rows, by_length


class TopK(NamedTuple):
    slots: Tensor
    positions: Tensor


def topk_transform_reference(
    scores: LargeInput,
    seq_lens: Tensor,
    page_table: Tensor | None,
    *,
    k: int = 512,
    page_size: int = 64,
    starts: Tensor | None = None,
) -> TopK:
    """The k highest-scoring of each row's first seq_len positions, and their slots in the paged cache.

    A row's position 0 is at column `starts`. Without a table, the slot is the column.
    """
    return _select(scores, seq_lens, page_table, k=k, page_size=page_size, starts=starts)


def _select(
    scores: Tensor, seq_lens: Tensor, page_table: Tensor | None, *, k: int, page_size: int, starts: Tensor | None = None
) -> TopK:
    scores, lengths, firsts = _from_starts(scores, usable_lengths(scores, seq_lens, page_table, page_size), starts)

    def choose(some: Rows, longest: int, _: int) -> Tensor:
        ends = lengths[some][:, None]
        owned = torch.arange(longest, device=scores.device) < ends
        # Adding 0 turns -0.0 into 0.0; the stable sort then gives each tie to the lower position.
        best = (scores[some, :longest] + 0.0).where(owned, -math.inf).argsort(dim=1, descending=True, stable=True)
        ascending = best[:, :k].sort(1).values
        return pad(ascending.where(ascending < ends, -1), (0, k - ascending.shape[1]), value=-1)

    positions = fresh(by_length(choose, lengths, scores.shape[1], scores.shape[1]), torch.int32)
    return TopK(slots_of(positions, page_table, page_size, firsts), positions)


def _from_starts(scores: Tensor, lengths: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The scores with each row's start moved to column 0, the lengths that are left, and the starts as they count."""
    if starts is None:
        return scores, lengths, None
    width = scores.shape[1]
    firsts = starts.clamp(0, width)
    columns = (firsts[:, None] + torch.arange(width, device=scores.device)).clamp(max=width - 1)
    return scores.gather(1, columns), torch.minimum(lengths, width - firsts), firsts


def longest_row(scores: Tensor, page_table: Tensor | None, page_size: int) -> int:
    return scores.shape[1] if page_table is None else min(scores.shape[1], page_table.shape[1] * page_size)


def usable_lengths(scores: Tensor, seq_lens: Tensor, page_table: Tensor | None, page_size: int) -> Tensor:
    return seq_lens.clamp(0, longest_row(scores, page_table, page_size))


def slots_of(positions: Tensor, page_table: Tensor | None, page_size: int, starts: Tensor | None = None) -> Tensor:
    """Positions of -1 stay -1."""
    if page_table is None or page_table.shape[1] == 0:
        return positions.clone() if starts is None else torch.where(positions < 0, -1, positions + starts[:, None])
    pages = page_table.gather(1, (positions.clamp(min=0) // page_size).long())
    return torch.where(positions < 0, -1, pages * page_size + positions % page_size)


def _check_topk(
    args: Arguments,
    scores: Tensor,
    seq_lens: Tensor,
    page_table: Tensor | None,
    k: int,
    page_size: int,
    starts: Tensor | None,
) -> None:
    args.tensor("scores", scores, "M L", torch.float32)
    args.tensor("seq_lens", seq_lens, "M", torch.int32)
    if page_table is None:
        args.case["paged"] = False
    else:
        args.tensor("page_table", page_table, "M P", torch.int32)
    if starts is not None:
        args.tensor("starts", starts, "M", torch.int32)
        args.case["shifted"] = True
    args.integer("k", k, least=1)
    args.integer("page_size", page_size, least=1)


def _check_topk_values(args: Arguments, page_table: Tensor | None, page_size: int, **given: Any) -> None:
    """It has no cache to hold the pages to, but their slots must fit in int32."""
    if page_table is None:
        return
    scores, starts = given["scores"], given.get("starts")
    lengths = usable_lengths(scores, given["seq_lens"], page_table, page_size)
    if starts is not None:
        lengths = torch.minimum(lengths, scores.shape[1] - starts.clamp(min=0))
    _pages.check_table(args, page_table, lengths, page_size, 2**31 // page_size)


def _outputs_topk(scores: Tensor, seq_lens: Tensor, *_: Any, k: int, **__: Any) -> TopK:
    return TopK(seq_lens.new_empty(scores.shape[0], k), seq_lens.new_empty(scores.shape[0], k))


def _scores(make: Inputs, M: int, L: int, kind: str) -> Tensor:
    scores = make.normal(M, L)
    if kind == "close":
        return 1 + scores.argsort(1) / 2**22
    if kind == "tied":  # Both zeros, with the k-th score among them.
        return torch.where(scores < -1.5, -math.inf, torch.where(scores > 1.5, 1.0, scores * 0))
    if kind == "nan":
        return torch.where(scores > 1, math.nan, scores)
    if kind != "normal":
        raise ArgumentError(f"topk_transform: scores: expected normal, close, tied or nan, got {kind!r}")
    return scores


def _inputs_topk(
    make: Inputs,
    M: int = 1,
    L: int = 4096,
    P: int | None = None,
    page_size: int = 64,
    ragged: bool = False,
    scores: str = "normal",
    paged: bool = True,
    shifted: bool = False,
) -> Built:
    seq_lens = make.integers(M, low=L // 2 if ragged else L, high=L)
    if ragged:
        unusual = seq_lens.new_tensor([L + 9, min(L, 5), -4, 0, 1])[: max(M - 1, 0)]
        seq_lens[1 : 1 + len(unusual)] = unusual
    pages = -(-L // max(page_size, 1)) if P is None else P
    tensors = _scores(make, M, L, scores), seq_lens, make.permutation(M, pages) if paged else None
    starts = make.integers(M, high=L // 3) if shifted else None
    if starts is not None and ragged and M > 7:
        starts[6:8] = starts.new_tensor([-5, L + 3])
    return *tensors, {"page_size": page_size, "starts": starts}


def _error_topk(call: Call, results: Results, expected: Results) -> float:
    """Order and ties are free, so the chosen scores are compared, once the positions are known to be valid."""
    (slots, positions), (scores, seq_lens, page_table, _, page_size, starts) = results, call.values.values()
    scores, lengths, firsts = _from_starts(scores, usable_lengths(scores, seq_lens, page_table, page_size), starts)
    is_chosen, ordered = expected[1] >= 0, positions.sort(1).values
    in_range = torch.where(is_chosen, (positions >= 0) & (positions < lengths[:, None]), positions == -1)
    repeated = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    if repeated.any() or not (in_range.all() and slots.equal(slots_of(positions, page_table, page_size, firsts))):
        return math.inf
    if not is_chosen.any():
        return 0.0
    owned = torch.arange(scores.shape[1], device=scores.device) < lengths[:, None]
    counts = is_chosen & ~(scores.isnan() & owned).any(1, keepdim=True)
    got, want = (
        scores.gather(1, p.clamp(min=0).long()).where(counts, 0).sort(1).values for p in (positions, expected[1])
    )
    return relative_error(got, want)


def _eager_topk(
    scores: Tensor, seq_lens: Tensor, page_table: Tensor | None, *, k: int, page_size: int, starts: Tensor | None = None
) -> TopK:
    scores, seq_lens, firsts = _from_starts(scores, seq_lens, starts)
    owned = torch.arange(scores.shape[1], device=scores.device) < seq_lens[:, None]
    positions = scores.where(owned, -math.inf).topk(k, sorted=False).indices.int()
    positions = positions.where(positions < seq_lens[:, None], -1)
    return TopK(slots_of(positions, page_table, page_size, firsts), positions)


topk_transform = define_op(
    inputs=_inputs_topk,
    tolerance=0.0,
    check=_check_topk,
    check_values=_check_topk_values,
    outputs=_outputs_topk,
    error=_error_topk,
    canonical=True,
    samples=[
        {"M": 4, "L": 200, "k": 16, "page_size": 16, "ragged": True},
        {"M": 4, "L": 2048, "ragged": True},
        {"M": 4, "L": 4096, "k": 1024, "ragged": True},
        {"M": 4, "L": 6000, "k": 2048, "ragged": True},
        {"M": 32, "L": 2**18, "ragged": True},
    ],
    edge_cases=[
        {"M": 0},
        {"M": 2, "L": 0},
        {"M": 6, "L": 300, "ragged": True},
        {"M": 3, "L": 1001, "k": 384, "page_size": 7, "ragged": True},
        {"M": 2, "L": 4096, "P": 20},
        {"M": 3, "L": 300, "k": 32, "paged": False, "ragged": True},
        {"M": 8, "L": 300, "k": 32, "P": 3, "shifted": True, "ragged": True},
        {"M": 1, "L": 9000, "paged": False, "shifted": True},
        {"M": 3, "L": 2**17, "k": 5000, "ragged": True},
        {"M": 2, "L": 4096, "scores": "tied"},
        {"M": 2, "L": 4096, "scores": "close"},
        {"M": 2, "L": 2048, "scores": "nan"},
        {"M": 1, "L": 32768, "scores": "close"},
        {"M": 9, "L": 2**20, "k": 2048, "ragged": True},
    ],
    batch_dims=("M", "L", "P"),
    per_row=("scores", "seq_lens", "page_table", "starts"),
    extras=("starts",),
    features={"page_table=None": lambda call: call.values["page_table"] is None},
    batch_invariant=_select,
    eager=_eager_topk,
    benchmarks=[{"M": 6, "L": 4096}, {"M": 64, "L": 32768}, {"M": 6, "L": 262144}, {"M": 8192, "L": 2048}],
    as_stored=("scores",),
)(topk_transform_reference)
