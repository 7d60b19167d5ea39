"""Our Triton kernels under the checks of `hal verify`: on the GPU, or else in the interpreter."""

import itertools

import pytest

import ops
from hal.backend import discovery
from hal.op.inputs import META
from hal.op.registry import registry
from hal.platforms import Platform
from hal.platforms.devices import platform_of
from hal.probe import conformance, prober
from tests.support.helpers import available_kernels

PORTABLE = [
    (op, k.id) for op in ops.names() for k in discovery.kernels_of(registry[op]) if k.id.startswith("portable.")
]
SLOW_TO_INTERPRET = {"output_projection", "mhc_pre_delayed", "mhc_post_pre_delayed", "sparse_mla_decode"}
"""Their cases above 4 MiB would take a minute in all, and are left to a GPU."""


def failures_of(kernel, device):
    checks = []
    conformance.check_kernel(kernel, prober.known(kernel, platform_of(device), frozenset()), device, checks.append)
    assert any(check["outcome"] == "passed" for check in checks)
    return [f"{check['name']}: {check['detail']}" for check in checks if check["outcome"] == "failed"]


@pytest.mark.parametrize(("op", "kernel_id"), PORTABLE)
def test_portable(device, op, kernel_id, monkeypatch):
    monkeypatch.setattr(conformance, "_REPEATS_ON_A_CPU", 2)  # The interpreter has no races.
    if op in SLOW_TO_INTERPRET:
        monkeypatch.setattr(conformance, "_LARGEST_ON_A_CPU", 2**22)
    if kernel_id.endswith("_invariant"):
        # The same code as its sibling, which takes the large cases. A CPU checks invariance on the small ones only.
        first = registry[op].size_of(registry[op].contract.samples[0])
        monkeypatch.setattr(conformance, "_LARGEST_ON_A_CPU", max(first, 2**16))
    (kernel,) = [kernel for kernel in available_kernels(op, device) if kernel.id == kernel_id]
    assert failures_of(kernel, device) == []


@pytest.mark.parametrize("op", ops.names())
def test_every_op_has_a_portable_batch_invariant_kernel(op):
    assert any(k.determinism == "batch" and (op, k.id) in PORTABLE for k in discovery.kernels_of(registry[op]))


@pytest.mark.parametrize("op", ops.names())
def test_every_form_of_our_triton_kernels_passes_its_trial(device, op):
    kernels = [k for k in discovery.kernels_of(registry[op]) if not k.unsupported_on(platform_of(device))]
    ours = {kernel.id for kernel in kernels if set(kernel.libraries) == {"triton", "backends"}}
    assert ours and ours <= {kernel.id for kernel in available_kernels(op, device)}


@pytest.mark.parametrize("op", ops.names())
def test_no_edge_of_a_batch_turns_a_batch_invariant_kernel_away(op):
    """A call that it refused would raise under "batch", since another kernel would change the bits."""
    hopper, contract = Platform("nvidia", "sm90", cores=132), registry[op].contract
    kernels = [k for k in discovery.kernels_of(registry[op]) if k.determinism == "batch" and not k.is_reference]
    for kernel, case in itertools.product(kernels, contract.edge_cases):
        call = registry[op].build(case, META)
        usual = registry[op].build(call.case | dict.fromkeys(registry[op].batch_dims, 16), META)
        if not call.is_empty and not kernel.refusal(hopper, usual):
            assert kernel.refusal(hopper, call) is None, (kernel.id, case)
