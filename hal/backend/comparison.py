"""Judges a kernel's outcome against the fp64 reference. An outcome is the results, then the written operands."""

import math
from collections.abc import Callable
from typing import Any

import torch

from hal.backend.kernel import Kernel
from hal.backend.results import Run
from hal.base.layout import bits, contiguous_copy, is_dense
from hal.op.call import Call
from hal.op.contract import Results
from hal.op.packed import PackedWeight
from hal.op.reference import as_own_tensors, result_specs, run_reference, widened
from hal.platforms.devices import platform_of, synchronize

LOSSY_TOLERANCE = 1e-2
_TOLERANCE_BY_BYTES = {1: 1e-1, 2: 1e-2, 4: 2e-5, 8: 1e-10}


def _returned_and_written(call: Call, action: Callable[[], Any]) -> tuple[Any, Results]:
    """The written operands come as plain copies, and are put back."""
    operands = call.written.values()
    before = [operand.clone() for operand in operands]
    try:
        returned = action()
        plain = (call.packed[name].unpack() if name in call.packed else t for name, t in call.written.items())
        return returned, tuple(map(contiguous_copy, plain))
    finally:
        for operand, old in zip(operands, before, strict=True):
            operand.copy_(old)


def results_of(call: Call, action: Callable[[], Any]) -> Results:
    returned, written = _returned_and_written(call, action)
    return *call.op.as_tuple(returned), *written


def expected_results(call: Call) -> Results:
    """References compute in their inputs' precision."""
    call = call.with_weights(PackedWeight.unpack)
    call = widened(call) if call.op.has_fp64_reference else call
    with torch.no_grad():
        return results_of(call, lambda: call.op.as_result(as_own_tensors(call, call.op.as_tuple(run_reference(call)))))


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
        return call.op.contract.error(call.with_weights(PackedWeight.unpack), results, expected)
    return max(map(relative_error, results, expected))


def tolerance_of(call: Call, results: Results) -> float:
    tolerance = call.op.contract.tolerance
    if tolerance is None:
        floats = (tensor for tensor in (*call.tensors.values(), *results) if tensor.is_floating_point())
        return _TOLERANCE_BY_BYTES[min((tensor.element_size() for tensor in floats), default=8)]
    return tolerance(call) if callable(tolerance) else tolerance


def same_bits(first: Results, second: Results) -> bool:
    return all(torch.equal(bits(a), bits(b)) for a, b in zip(first, second, strict=True))


def _malformed(call: Call, returned: Any) -> str | None:
    op, wanted = call.op, result_specs(call)
    results = returned if op.result_type else (returned,) * len(wanted)
    if not isinstance(results, tuple | list) or len(results) != len(wanted):
        return f"returned {type(returned).__name__}, not {len(wanted)} tensors"
    storages = {tensor.untyped_storage().data_ptr() for tensor in call.tensors.values()}
    for name, result, spec in zip(op.results if op.result_type else ["a result"], results, wanted, strict=False):
        if not isinstance(result, torch.Tensor):
            return f"returned {type(result).__name__} for {name}"
        got, want = (list(result.shape), result.dtype, result.device), (list(spec.shape), spec.dtype, call.device)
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
        unwatched = call.op.written if watch_large_inputs else call.op.never_copied
        self._before = {name: tensor.clone() for name, tensor in call.tensors.items() if name not in unwatched}

    def __call__(self, kernel: Kernel, run: Run) -> tuple[float, str | None]:
        """The error, and what is wrong, if anything."""
        call = self.call
        with torch.no_grad():
            returned, written = _returned_and_written(call, lambda: call.pass_tensors_to(run))
            synchronize(call.device)
            for name, before in self._before.items():
                if not same_bits((call.tensors[name],), (before,)):
                    call.tensors[name].copy_(before)
                    return math.inf, f"changed its input {name}"
        if problem := _malformed(call, returned):
            return math.inf, problem
        results, lossy = (*call.op.as_tuple(returned), *written), kernel.is_lossy(platform_of(call.device), call)
        error = error_of(call, results, self.expected)
        if error == 0 and call.op.contract.canonical and kernel.determinism != "none" and not lossy:
            has_nan = any(tensor.isnan().any() for tensor in call.tensors.values())
            if not has_nan and not same_bits(results, self.expected):
                return math.inf, "gave a right answer, but not in the order that its determinism promises"
        limit = max(tolerance_of(call, results), LOSSY_TOLERANCE if lossy else 0.0)
        return (error, None if error <= limit else f"gave a wrong answer (error {error:.2g}, allowed {limit:.2g})")
