"""One process of test_hip_adapters.py: calls each adapter of the simulated platform, and prints what it did amiss."""

import gc
import json
import os

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ops  # noqa: F401
from hal.backend import discovery
from hal.backend.binding import bind
from hal.op.inputs import META
from hal.op.registry import registry
from hal.platforms.devices import platform_of
from hal.probe import symbols
from tests.backends.scenarios import SCENARIOS
from tests.support.helpers import CPU

_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Watch(TorchDispatchMode):
    """Notes the adapter's ops that would wait for a GPU, and the memory that it or its library allocates."""

    def __init__(self):
        super().__init__()
        self.waits, self.allocated, self.in_library = [], [], False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        is_plain_gather = op is torch.ops.aten.index.Tensor and all(t.dtype != torch.bool for t in given)
        if _WAITING & set(op.tags) and not is_plain_gather and not self.in_library:
            self.waits.append(str(op))
        result, old = op(*args, **kwargs or {}), {tensor.untyped_storage().data_ptr() for tensor in given}
        storages = (value.untyped_storage() for value in tree_leaves(result) if isinstance(value, torch.Tensor))
        self.allocated += [StorageWeakRef(s) for s in storages if s.data_ptr() not in old and op.is_view is False]
        return result

    def excusing(self, symbol):
        """A stand-in reads values where the real kernel would on the GPU."""

        def excused(*args, **kwargs):
            self.in_library = True
            try:
                return symbol(*args, **kwargs)
            finally:
                self.in_library = False

        return excused if callable(symbol) and not isinstance(symbol, type) else symbol


def faults(kernel, platform):
    op, watch = registry[kernel.op], Watch()
    served = (call for *_, calls, _ in SCENARIOS for call, *kernels in calls if kernel.id in kernels)
    cases = [*op.contract.samples, *(case for name, case, *_ in served if name == op.name)]
    calls = ((case, op.build(case | kernel.format_fields, META)) for case in cases)
    case = next((case for case, call in calls if not kernel.refusal(platform, call)), None)
    if case is None:
        return None
    call = op.build(case | kernel.format_fields, CPU)
    lib = {name: watch.excusing(symbols.fetch(paths[0])) for name, paths in kernel.needs.items()}
    with watch:
        run = bind(kernel, lib, platform, call)
        call.pass_tensors_to(run)
    gc.collect()
    return watch.waits + ["keeps a tensor"] * any(not storage.expired() for storage in watch.allocated)


if __name__ == "__main__":
    here = platform_of(CPU)
    kernels = [k for op in registry.values() for k in discovery.kernels_of(op, here) if k.id.startswith(here.vendor)]
    gc.freeze()
    found = {f"{kernel.op}={kernel.id}": faults(kernel, here) for kernel in kernels if not kernel.unsupported_on(here)}
    print(json.dumps(found), flush=True)
    os._exit(0)
