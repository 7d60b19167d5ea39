"""Checks what an op requires of its tensors' values. On a GPU that is a wait, so there only the policy asks for it."""

from typing import Any

import torch

from hal import compat
from hal.backend.results import Run
from hal.base.logs import warn_once
from hal.op.arguments import Arguments
from hal.op.call import Call
from hal.op.packed import PackedWeight
from hal.platforms.devices import is_capturing


def check_values(call: Call) -> None:
    check = call.op.contract.check_values
    if check is None or call.device.type == "meta" or any(map(compat.is_fake, call.tensors.values())):
        return
    if is_capturing(call.device):
        warn_once("check_values: values cannot be read during graph capture, so a graph's calls are not checked")
        return
    with torch.no_grad():
        check(Arguments(call.op.name), **call.with_weights(PackedWeight.unpack).values)


def checking_values(run: Run, call: Call) -> Run:
    if call.op.contract.check_values is None:
        return run
    remake = call.remaker()

    def checked(*tensors: torch.Tensor) -> Any:
        check_values(remake(tensors))
        return run(*tensors)

    return checked
