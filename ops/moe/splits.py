"""The offsets that a grouped GEMM needs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hal.op.arguments import Arguments
from hal.op.contract import Built
from hal.op.inputs import Inputs
from hal.platforms.devices import is_capturing, resolve_device, vendor_of
from ops._common import define_op, fresh, is_readable, refuse_any

_INT32_MAX = 2**31 - 1


class GroupedSplits(NamedTuple):
    sizes: Tensor
    base_offsets: Tensor
    split_points: Tensor
    tensor_offsets: Tensor


def grouped_splits_reference(
    split_sizes: Tensor, *, last_dim: int, device: torch.device | str | None = None
) -> GroupedSplits:
    """The sizes as int64, their running sums from 0, the sums as int32 split points, and the sums times last_dim."""
    return _offsets(split_sizes, last_dim=last_dim)


def _offsets(split_sizes: Tensor, *, last_dim: int, **_: Any) -> GroupedSplits:
    sizes = fresh(split_sizes, torch.int64)
    ends = sizes.cumsum(0)
    base_offsets = pad(ends, (1, 0))
    return GroupedSplits(sizes, base_offsets, ends.where(ends <= _INT32_MAX, -1).int(), base_offsets * last_dim)


def _check_splits(args: Arguments, split_sizes: Tensor, last_dim: int, **_: Any) -> None:
    args.tensor("split_sizes", split_sizes, "G", (torch.int32, torch.int64), dtype_as="dtype")
    args.integer("last_dim", last_dim, least=1)


def _check_splits_values(args: Arguments, split_sizes: Tensor, **_: Any) -> None:
    refuse_any(args, "split_sizes", split_sizes, split_sizes < 0, "no negative size")


def _stage_splits(split_sizes: Tensor, *, last_dim: int, device: Any) -> Tensor:
    """Check sizes that are on the host, and bring the sizes to `device`."""
    if not isinstance(split_sizes, Tensor) or (device is None and not split_sizes.is_cpu):
        return split_sizes
    target = split_sizes.device if device is None else resolve_device(device)
    if not is_readable(split_sizes):
        return split_sizes.to(target)
    args = Arguments("grouped_splits")
    _check_splits(args, split_sizes, last_dim)
    sizes = split_sizes.tolist()
    if min(sizes, default=0) < 0:
        args.fail("split_sizes", "no negative size", min(sizes))
    if sum(sizes) > _INT32_MAX:
        args.fail("split_sizes", f"a total of at most {_INT32_MAX}", sum(sizes))
    if not hasattr(vendor_of(target).runtime, "Stream"):
        return split_sizes.to(target)
    if is_capturing(target):
        args.fail(
            "split_sizes", "sizes on the GPU during graph capture, since a replay keeps the old ones", "host sizes"
        )
    # Through pinned memory of our own: the copy then neither waits for the GPU nor races with the caller.
    pinned = torch.empty(split_sizes.shape, dtype=split_sizes.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(split_sizes).to(target, non_blocking=True)


def _outputs_splits(split_sizes: Tensor, *, device: Any = None, **_: Any) -> GroupedSplits:
    groups = split_sizes.shape[0]
    outlines = ((groups, torch.int64), (groups + 1, torch.int64), (groups, torch.int32), (groups + 1, torch.int64))
    return GroupedSplits(*(split_sizes.new_empty(size, dtype=dtype, device=device) for size, dtype in outlines))


def _inputs_splits(make: Inputs, G: int = 256, dtype: str = "int64", last_dim: int = 4096, largest: int = 40) -> Built:
    sizes = make.integers(G, low=-largest // 4, high=largest, dtype=dtype).clamp(min=0)
    return sizes, {"last_dim": last_dim}


def _eager_splits(split_sizes: Tensor, *, last_dim: int, **_: Any) -> GroupedSplits:
    sizes = split_sizes.long()
    base_offsets = pad(sizes.cumsum(0), (1, 0))
    return GroupedSplits(sizes, base_offsets, base_offsets[1:].int(), base_offsets * last_dim)


grouped_splits = define_op(
    inputs=_inputs_splits,
    tolerance=0.0,
    check=_check_splits,
    check_values=_check_splits_values,
    stage=_stage_splits,
    outputs=_outputs_splits,
    samples=[{"G": 9, "dtype": "int32"}, {"G": 9}, {"G": 256}, {"G": 384}],
    edge_cases=[
        {"G": 0},
        {"G": 1},
        {"G": 5000, "dtype": "int32"},
        {"G": 12, "dtype": "int32", "largest": 2**31 - 1},
    ],
    batch_dims=("G",),
    per_row=(),
    batch_invariant=_offsets,
    eager=_eager_splits,
    benchmarks=[{"G": 256}],
)(grouped_splits_reference)
