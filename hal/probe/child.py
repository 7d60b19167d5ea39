"""The probe's child process."""

import importlib
import json
import os
import resource
import signal
import threading
import time
from dataclasses import replace
from typing import Any

import torch

from hal import conformance, discovery
from hal.definition import registry
from hal.errors import UnknownKernel
from hal.probe import symbols, trial
from hal.probe.verdict import Finding, Verdict


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def main(order: dict[str, Any]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is an expected outcome here.
    threading.Thread(target=_end_with, args=(order["parent"],), daemon=True).start()
    os.set_inheritable(order["events"], False)
    events = os.fdopen(order["events"], "w")

    output = os.dup(2)  # A library may close or redirect stderr.

    def send(**event: Any) -> None:
        print(json.dumps({**event, "output_size": os.fstat(output).st_size}), file=events, flush=True)

    importlib.import_module("ops")
    discovery.backends()
    device = torch.device(order["device"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)  # A failure to get a context is no kernel's fault.
    fatal = {module: Finding(**finding) for module, finding in order["fatal"].items()}
    importer = symbols.Importer(fatal, announce=lambda module: send(importing=module))
    send(ready=True)

    for job in order["jobs"]:
        try:
            kernel = discovery.find_kernel(registry[job["op"]], job["kernel"])
        except (KeyError, UnknownKernel):
            reason = "a new process does not find this kernel; one defined at run time needs hal.register"
            send(result=Verdict("unverified", reason).to_json(), is_last=False)
            continue
        found = importer.resolve(kernel, job["homes"])
        if job["task"] == "verify":
            found = replace(found, refusals=job["refusals"])
            healthy = conformance.check_kernel(kernel, found, device, lambda step: send(progress=step))
            result = None
        else:
            send(progress=found.to_json())  # What is known of the libraries outlives a crash in the trial.
            verdict = trial.examine(kernel, found, device, job["case"])
            result, healthy = verdict.to_json(), found.status != "available" or verdict.status == "available"
        # A kernel that failed on a GPU may have spoilt the context for those after it.
        is_last = not healthy and device.type != "cpu"
        send(result=result, is_last=is_last)
        if is_last:
            break
    os._exit(0)
