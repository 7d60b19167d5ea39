"""Judges a kernel's results against the reference computed in float64."""

import math
from collections.abc import Callable
from typing import Any

import torch

from hal.backend import Kernel
from hal.binding import Run, run_reference
from hal.definition import Call, Results
from hal.layout import is_dense
from hal.platforms import platform_of, synchronize

LOSSY_TOLERANCE = 1e-2


def outcome_of(call: Call, action: Callable[[], Any]) -> Any:
    """What the action returns. For an op that writes, what it makes of that operand, which is then put back."""
    name = call.op.contract.writes
    if name is None:
        return action()
    operand = call.values[name]
    before = operand.clone()
    try:
        action()
        return operand.clone(memory_format=torch.contiguous_format)
    finally:
        operand.copy_(before)


def _as_results(call: Call, outcome: Any) -> Results:
    return tuple(outcome) if call.op.result_type else (outcome,)


def results_of(call: Call, action: Callable[[], Any]) -> Results:
    return _as_results(call, outcome_of(call, action))


def expected_results(call: Call) -> Results:
    """References compute in their inputs' precision, and widen the large operands piece by piece."""
    kept = *call.op.contract.large, *call.op.contract.encodings
    wide = {n: t.double() for n, t in call.tensors.items() if t.is_floating_point() and n not in kept}
    with torch.no_grad():
        return results_of(call, lambda: run_reference(call.with_tensors(wide)))


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """Whole-tensor relative L2. Integers must be equal, and NaN never passes."""
    if not result.is_floating_point():
        return 0.0 if torch.equal(result, expected) else math.inf
    result, expected = result.double(), expected.double()
    difference = torch.where(result == expected, 0, result - expected).norm().item()
    if difference == 0:
        return 0.0
    norm = expected.nan_to_num(0, 0, 0).norm().item()
    return difference / norm if norm and math.isfinite(difference) else math.inf


def error_of(call: Call, results: Results, expected: Results) -> float:
    if call.op.contract.error:
        return call.op.contract.error(call, results, expected)
    return max(map(relative_error, results, expected))


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def same_bits(first: Results, second: Results) -> bool:
    return all(torch.equal(bits(a), bits(b)) for a, b in zip(first, second, strict=True))


def _malformed(call: Call, returned: Any) -> str | None:
    op = call.op
    wanted = op.as_tuple(call.pass_to(op.contract.allocate))
    results = returned if op.result_type else (returned,)
    if not isinstance(results, tuple | list) or len(results) != len(wanted):
        return f"returned {type(returned).__name__}, not {len(wanted)} tensors"
    storages = {tensor.untyped_storage().data_ptr() for tensor in call.tensors.values()}
    for name, result, like in zip(getattr(op.result_type, "_fields", ["a result"]), results, wanted, strict=True):
        if not isinstance(result, torch.Tensor):
            return f"returned {type(result).__name__} for {name}"
        got, want = ((list(t.shape), t.dtype, t.device) for t in (result, like))
        if got != want:
            return "returned {} of {} {} on {}, not {} {} on {}".format(name, *got, *want)
        if result.numel() == 0:
            continue
        if not is_dense(result):
            return f"returned {name} that is not contiguous and aligned"
        if result.untyped_storage().data_ptr() in storages:
            return f"returned {name} that shares storage with an input or another result"
        storages.add(result.untyped_storage().data_ptr())
    return None


class Judge:
    """Holds kernels to the contract on one call."""

    def __init__(self, call: Call, watch_large_inputs: bool = True) -> None:
        self.call = call
        self.expected = expected_results(call)
        unwatched = () if watch_large_inputs else call.op.contract.large
        self._before = {name: tensor.clone() for name, tensor in call.tensors.items() if name not in unwatched}

    def __call__(self, kernel: Kernel, run: Run) -> tuple[float, str | None]:
        """The error, and what is wrong, if anything."""
        call = self.call
        with torch.no_grad():
            returned = outcome_of(call, lambda: call.pass_tensors_to(run))
            synchronize(call.device)
            for name, before in self._before.items():
                if not same_bits((call.values[name],), (before,)):
                    call.values[name].copy_(before)
                    return math.inf, f"changed its input {name}"
        problem = None if call.op.contract.writes else _malformed(call, returned)
        if problem:
            return math.inf, problem
        results, lossy = _as_results(call, returned), kernel.is_lossy(platform_of(call.device), call)
        error = error_of(call, results, self.expected)
        if error == 0 and call.op.contract.canonical and kernel.determinism != "none" and not lossy:
            has_nan = any(tensor.isnan().any() for tensor in call.tensors.values())
            if not has_nan and not same_bits(results, self.expected):
                return math.inf, "gave a right answer, but not in the order that its determinism promises"
        limit = max(call.op.contract.tolerance(call), LOSSY_TOLERANCE if lossy else 0.0)
        return (error, None if error <= limit else f"gave a wrong answer (error {error:.2g}, allowed {limit:.2g})")
