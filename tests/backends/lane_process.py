"""One process of test_vendor_lanes.py: makes the calls that its argument lists, and prints who served them.

Its second argument says where the probe runs: "here", which spares an import of torch, or "in a child".

A call is an op, a case, and optionally {argument: the name of a function in CHANGES}. Such a call is one that
`hal verify` does not make, so every vendor's kernel that takes it is held to the contract.
"""

import json
import os
import sys

import torch

import hal
from hal.probe import runner
from tests.support.helpers import CPU, assert_meets_contract, explain, pages_apart, reasons, sample, with_padded_pages
from tests.support.probing import run_here

CHANGES = {
    "as built": lambda tensor: tensor,
    "transposed": lambda matrix: matrix.T.contiguous().T,
    "3-D": lambda rows: rows.unflatten(0, (2, -1)),
    "1-D": lambda rows: rows[0],
    "padded pages": with_padded_pages,
    "all -1": lambda slots: torch.full_like(slots, -1),
    "pages in units of 576": lambda cache: pages_apart(cache, 576),
    "past both ends": lambda offsets: torch.cat([offsets[:1] - 5, offsets[1:-1], offsets[-1:] + 2**40]),
}


def build(op, case, changes=None):
    call = sample(op, **case)
    changed = {name: CHANGES[change](call.values[name]) for name, change in (changes or {}).items()}
    return call.op.checked({**call.values, **changed})


def main(listed):
    calls = [build(*description) for description in listed]
    hal.prepare(dict.fromkeys(call.op.name for call in calls), CPU)
    whys = []
    for call, (_, _, *changes) in zip(calls, listed, strict=True):
        whys.append(explain(call))
        if not changes:
            assert_meets_contract(call)
        for candidate in whys[-1].eligible if changes else ():
            if not candidate.kernel.startswith(("portable", "reference")):
                with hal.policy(force={call.op.name: candidate.kernel}):
                    assert_meets_contract(call)
    return {
        "order": [[candidate.kernel for candidate in why.eligible] for why in whys],
        "reasons": [reasons(why) for why in whys],
        "modules": [name for name, module in sys.modules.items() if module is not None],
    }


if __name__ == "__main__":
    if sys.argv[2] == "here":
        runner.run = run_here
    print(json.dumps(main(json.loads(sys.argv[1]))), flush=True)
    os._exit(0)  # Taking torch down in order takes most of a second.
