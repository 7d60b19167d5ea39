"""The slow side of a call: check, select, remember, and recover from a kernel's error."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from hal import compat
from hal.backend.binding import Binder, binder
from hal.backend.kernel import Kernel
from hal.backend.preconditions import check_values
from hal.backend.results import Run, overwrites_an_input
from hal.base import memo
from hal.base.failures import describe, must_propagate
from hal.base.logs import info_once, logger, warn_once
from hal.dispatch import precedents
from hal.dispatch.new_rows import Key, NewRows
from hal.errors import ArgumentError, NoKernel
from hal.op.arguments import label, plain_value
from hal.op.call import Call
from hal.op.definition import Op
from hal.op.packed import PackedWeight
from hal.plans import store
from hal.platforms.devices import platform_of
from hal.probe import prober
from hal.selection import lifecycle, policies, ranking, set_aside
from hal.selection.policies import Policy
from hal.tuner import measurement

Choice = tuple[Any, ...]
"""A bound kernel, its declaration, and then its guards, if it has any."""


class Dispatcher:
    """Serves the calls that `choices` cannot. It gets the op's arguments by position, and then any buffers."""

    def __init__(self, op: Op, traced: Callable[..., Any]) -> None:
        self.op, self.traced = op, traced
        self.choices: memo.ChoiceTable[Choice] = memo.choice_table()
        self.guarded: memo.ChoiceTable[Choice] = memo.choice_table()
        self._new_rows = NewRows()

    def _checked(self, values: Sequence[Any]) -> Call:
        count = len(self.op.parameters)
        return self.op.checked_in_order(values[:count], values[count:] or None)

    def miss_or_trace(self, hint: Hashable, key: Key | None, *values: Any) -> Any:
        """A kernel reads memory behind torch's back, so whatever expects to see each op gets the torch op instead."""
        if key and key not in self.choices.older and (found := self._new_rows.find(key, values)):
            return self._serve_new_rows(hint, key, values, *found)  # It has met such tensors, so they are plain.
        held = (value.data if isinstance(value, PackedWeight) else value for value in values)
        tensors = [value for value in held if isinstance(value, torch.Tensor)]
        if not compat.is_intercepted() and all(compat.is_plain(t) and not compat.has_tangent(t) for t in tensors):
            return self.miss(hint, key, *values)
        count, given = len(self.op.parameters), compat.as_fakes(map(plain_value, values))
        named = dict(zip(self.op.parameters, values, strict=False))
        for name, value in [*((name, named[name]) for name in self.op.written), *(("out", v) for v in values[count:])]:
            if isinstance(value, torch.Tensor) and (value.is_neg() or value.is_conj()):
                raise ArgumentError(f"{self.op.name}: {name}: cannot write through a lazily negated or conjugated view")
        try:
            return self.traced(tuple(given[count:]) or None, *given[:count])
        except (RuntimeError, TypeError):
            if not compat.is_jit_tracing():  # There, sizes are tensors.
                self._checked(given)  # It names a wrong argument better than torch does.
            raise

    def miss(self, hint: Hashable, key: Key | None, *values: Any) -> Any:
        """`key` is None for arguments that make none, which the check then names."""
        generation = memo.generation()
        if choice := self.choices.older.get(key):
            self._remember(hint, key, choice, generation)
            try:
                return self._result(choice[0](*self._tensors_among(values)))
            except Exception as error:
                return self.recover(choice[1], error, *values)
        if key and (found := self._new_rows.find(key, values)):
            return self._serve_new_rows(hint, key, values, *found)
        return self._serve(self._checked(values), hint, key, [])

    def _serve_new_rows(
        self, hint: Hashable, key: Key, values: Sequence[Any], call: Call, kernel: Kernel, bind: Binder, generation: int
    ) -> Any:
        try:
            run = bind(call)
            result = self._result(call.pass_tensors_to(run))
        except Exception as error:
            return self.recover(kernel, error, *values)
        self._remember(hint, key, (run, kernel, *_guards_for(call)), generation)
        return result

    def _tensors_among(self, values: Sequence[Any]) -> list[Any]:
        named = dict(zip(self.op.parameters, values, strict=False))
        return [*(named[name] for name in self.op.tensors), *values[len(named) :]]

    def _result(self, returned: Any) -> Any:
        return self.op.as_result(self.op.as_tuple(returned))

    def _remember(self, hint: Hashable, key: Key | None, choice: Choice, generation: int) -> None:
        if not compat.is_in_forward_ad():  # No key tells a tensor with a tangent from one without.
            memo.remember(self.choices, key, choice, generation)
            if choice[2:]:
                memo.remember(self.guarded, hint, choice, generation)

    def _serve(self, call: Call, hint: Hashable, key: Key | None, failed: list[Kernel]) -> Any:
        """`failed` are the kernels that have raised on this very call."""
        while True:
            policy, may_remember = policies.current(), key is not None
            if policy.tuning:
                if policy.check_values or call.device.type == "cpu":
                    check_values(call)  # Before the tuner gives them to every kernel.
                may_remember &= measurement.tune_if_new(call.with_out(None), policy)
            generation, policy = memo.generation(), policies.current()
            precedent_key = precedents.key_of(call, policy)
            kernel, symbols, tactic = choice = _choose(precedent_key, call, policy)
            invariant, run = policy.determinism == "batch", None
            try:
                platform = platform_of(call.device)
                bind = binder(kernel, symbols, platform, call, tactic, invariant, policy.pdl, policy.check_values)
                run = bind(call)
                result = self._result(call.pass_tensors_to(run))
            except Exception as error:
                if not _set_aside(kernel, call, policy, error):
                    for other in failed:  # With all of them failing, the fault is none of theirs.
                        set_aside.pardon(other, call)
                    raise
                if run and not _may_repeat(kernel, call):
                    raise
                failed.append(kernel)
                continue
            if may_remember:
                self._remember(
                    hint, key, (_counting_strikes(run, kernel, call), kernel, *_guards_for(call)), generation
                )
                if key and not policy.tuning and not compat.is_in_forward_ad():
                    self._new_rows.add(key, call, precedent_key, choice, bind, generation)
            return result

    def recover(self, kernel: Kernel, error: Exception, *values: Any) -> Any:
        """Called while a remembered kernel's error is being handled."""
        call = self._checked(values)  # Buffers that overlap are no fault of the kernel's.
        if not _set_aside(kernel, call, policies.current(), error) or not _may_repeat(kernel, call):
            raise error
        return self._serve(call, None, None, [kernel])


def _counting_strikes(run: Run, kernel: Kernel, call: Call) -> Run:
    """For a kernel that has just served. While it does so in another's place, that one's wait runs down."""
    set_aside.pardon(kernel, call)
    strikes = [] if lifecycle.is_frozen() else list(set_aside.strikes_on(call).values())

    def counting(*tensors: Any) -> Any:
        for strike in strikes:
            strike.count_call()
        return run(*tensors)

    return counting if strikes else run


def _guards_for(call: Call) -> list[Callable[..., bool] | None]:
    """One for the required tensors, then one for each optional tensor and each buffer."""
    tensors = call.tensors
    required = [tensor for name, tensor in tensors.items() if name not in call.op.optional]
    optional = [*map(tensors.get, call.op.optional), *(call.out or ())]
    is_aligned = not any(tensor.data_ptr() % 16 for tensor in (*required, *optional) if tensor is not None)
    if not compat.HAS_TENSOR_GUARDS or not is_aligned or call.packed:
        return []
    return [compat.tensor_guard(*required), *(None if t is None else compat.tensor_guard(t) for t in optional)]


def _choose(key: Hashable, call: Call, policy: Policy) -> precedents.Choice:
    if choice := precedents.find(key, call):
        return choice
    while True:
        generation = memo.generation()
        why = ranking.rank(call, call.device, policy, only_best=True)
        if not why.eligible:
            raise NoKernel(f"no kernel can serve this call of {why}")
        best = why.eligible[0]
        symbols = prober.load(best.declared, why.platform, policy.disable)
        if symbols is None:
            continue  # It is now known as broken.
        if logger.isEnabledFor(logging.INFO):
            info_once(f"{why.op} runs {best.kernel} on {why.platform}, by {why.basis}, up to {label(call.bucket)}")
        choice = best.declared, symbols, best.tactic
        precedents.add(key, call, policy, why, choice, generation)
        return choice


def _may_repeat(kernel: Kernel, call: Call) -> bool:
    """After a kernel has raised, perhaps midway: a second one would apply part of an update twice."""
    return call.op.is_repeatable and not (kernel.in_place and overwrites_an_input(call))


def _set_aside(kernel: Kernel, call: Call, policy: Policy, error: Exception) -> bool:
    """Keep the kernel from these arguments. False where its error must reach the caller instead."""
    if policy.check_values and isinstance(error, ArgumentError):
        return False
    is_retry = kernel in set_aside.strikes_on(call)  # Before the freeze, another kernel served these arguments.
    must_not_drift = (lifecycle.is_frozen() and not is_retry) or platform_of(call.device) in store.agreements
    is_pinned = policy.forced(call.op.name) or policy.determinism != "none"
    if kernel.is_reference or must_not_drift or is_pinned or must_propagate(error):
        return False
    set_aside.add(kernel, call, f"on these arguments it raised {describe(error)}")
    warn_once(
        f"{kernel.id} is set aside for {call.op.name} at {label(call.case)}: it raised {describe(error)}",
        key=(kernel.id, call.op.name, label(call.bucket)),
    )
    return True
