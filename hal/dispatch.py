"""The slow side of a call: check, select, remember, and recover from a kernel's error."""

import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from hal import lifecycle, memo, policies, selection
from hal.backend import Kernel
from hal.binding import Run, bind
from hal.definition import Call, Op, label
from hal.errors import NoKernel, describe, must_propagate
from hal.logs import info_once, logger, warn_once
from hal.plans import book, tuner
from hal.platforms import platform_of
from hal.policies import Policy
from hal.probe import prober

# Private to torch, and it crashes when called wrongly. Later releases go by the full key until they are checked.
_HAS_TENSOR_GUARDS = tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 13)


class Dispatcher:
    """Serves one op's calls that `choices` cannot."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.choices: memo.BoundedDict[tuple[Run, Kernel]] = memo.choice_table()
        self.guarded: memo.BoundedDict[tuple[Any, ...]] = memo.choice_table()
        """A choice, then its guards."""
        self.traced: Any = None

    def miss(self, hint: Hashable, key: Hashable, *values: Any) -> Any:
        """`key` is None for arguments that make none, which the check then names."""
        call = self.op.checked_in_order(values)
        if any(isinstance(value, FakeTensor) for value in values):
            return self.op.as_result(self.op.as_tuple(self.traced(*values)))
        while True:
            may_remember = True
            if policies.current().tuning:
                may_remember = tuner.tune_if_new(call, policies.current())
            generation, policy = memo.generation(), policies.current()
            kernel, symbols, tactic = _choose(call, policy)
            try:
                run = bind(kernel, symbols, platform_of(call.device), call, tactic, policy.determinism == "batch")
                result = self.op.as_result(self.op.as_tuple(call.pass_tensors_to(run)))
            except Exception as error:
                if not _set_aside(kernel, call, policy, error):
                    raise
                continue
            if key is not None and may_remember:
                memo.remember(self.choices, key, (run, kernel), generation)
                if hint is not None and (guards := _guards_for(call)):
                    memo.remember(self.guarded, hint, (run, kernel, *guards), generation)
            return result

    def recover(self, kernel: Kernel, error: Exception, *values: Any) -> Any:
        """Called while a remembered kernel's error is being handled."""
        if not _set_aside(kernel, self.op.checked_in_order(values), policies.current(), error):
            raise error
        self.choices.clear()
        self.guarded.clear()
        return self.miss(None, None, *values)


def _guard_for(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Tells tensors of these types, shapes, strides, dtypes, devices and grad state from all others."""
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _guards_for(call: Call) -> list[Callable[..., bool] | None]:
    """One for the required tensors, then one for each optional tensor."""
    tensors, optional = call.tensors, call.op.optional
    if not _HAS_TENSOR_GUARDS or any(tensor.data_ptr() % 16 for tensor in tensors.values()):
        return []
    required = _guard_for(*(tensor for name, tensor in tensors.items() if name not in optional))
    return [required, *(_guard_for(tensors[name]) if name in tensors else None for name in optional)]


def _choose(call: Call, policy: Policy) -> tuple[Kernel, dict[str, Any], str | None]:
    while True:
        why = selection.rank(call, call.device, policy)
        if not why.eligible:
            raise NoKernel(f"no kernel can serve this call of {why}")
        best = why.eligible[0]
        symbols = prober.load(best.declared, why.platform, policy.disable)
        if symbols is None:
            continue  # It is now known as broken.
        if logger.isEnabledFor(logging.INFO):
            info_once(f"{why.op} runs {best.kernel} on {why.platform}, by {why.basis}, up to {label(call.bucket)}")
        return best.declared, symbols, best.tactic


def _set_aside(kernel: Kernel, call: Call, policy: Policy, error: Exception) -> bool:
    """Keep the kernel from these arguments. False where its error must reach the caller instead."""
    must_not_drift = lifecycle.is_frozen() or platform_of(call.device) in book.agreements
    is_pinned = policy.forced(call.op.name) or policy.determinism != "none"
    if kernel.is_reference or must_not_drift or is_pinned or must_propagate(error):
        return False
    selection.set_aside.put((kernel, call.layout), f"on these arguments it raised {describe(error)}")
    warn_once(
        f"{kernel.id} is set aside for {call.op.name} at {label(call.case)}: it raised {describe(error)}",
        key=(kernel.id, call.op.name, label(call.bucket)),
    )
    return True
