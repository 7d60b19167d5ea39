"""Our Triton kernels under the checks of `hal verify`: on the GPU, or else in the interpreter."""

import pytest

import ops
from hal import conformance, discovery
from hal.definition import registry
from hal.platforms import platform_of
from hal.probe import prober
from tests.support.helpers import available_kernels

PORTABLE = [
    (op, k.id) for op in ops.names() for k in discovery.kernels_of(registry[op]) if k.id.startswith("portable.")
]


def failures_of(kernel, device):
    checks = []
    conformance.check_kernel(kernel, prober.known(kernel, platform_of(device), frozenset()), device, checks.append)
    assert any(check["outcome"] == "passed" for check in checks)
    return [f"{check['name']}: {check['detail']}" for check in checks if check["outcome"] == "failed"]


@pytest.mark.parametrize(("op", "kernel_id"), PORTABLE)
def test_portable(device, op, kernel_id):
    (kernel,) = [kernel for kernel in available_kernels(op, device) if kernel.id == kernel_id]
    assert failures_of(kernel, device) == []


@pytest.mark.parametrize("op", ops.names())
def test_every_op_has_a_portable_batch_invariant_kernel(op):
    assert any(k.determinism == "batch" and (op, k.id) in PORTABLE for k in discovery.kernels_of(registry[op]))
