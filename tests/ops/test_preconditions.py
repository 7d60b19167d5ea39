"""Indices that break an op's preconditions: who says so, and what our kernels touch all the same."""

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

import hal
from backends.portable.runtime.launch import Launch
from hal.base.layout import span
from hal.selection import policies
from tests.support.helpers import CPU, explain, run, sample
from tests.support.indices import INDEXED, with_wild_indices

_MLA = {"B": 2, "heads": 2, "D": 32, "v_dim": 16, "tokens": 100}
_LOGITS = {"M": 2, "heads": 2, "D": 32, "tokens": 100}
_SPARSE = {"M": 2, "heads": 2, "D": 32, "W": 8, "C": 8, "packed": False}
_GROUPED = {"M": 9, "G": 4, "N": 8, "K": 16}
_PROMISED = {"M": 2, "N": 8, "K": 16, "power_of_two": True}
_PAGED = {"T": 2, "heads": 2, "kv_heads": 1, "D": 16, "tokens": 30}
BROKEN = [
    ("paged_attention", _PAGED, "page_table", (1, 1), 5, r"page_table: expected pages from 0 to 4 .* 5 at \[1, 1\]"),
    ("paged_attention", _PAGED, "query_starts", 2, 0, "query_starts: expected entries from 0 to 2 that never decrease"),
    ("paged_attention", _PAGED, "query_starts", 2, 3, "query_starts: .* got 3 at"),
    ("mla_decode", _MLA, "page_table", (1, 1), -1, r"page_table: expected pages from 0 to 4 .* -1 at \[1, 1\]"),
    ("mla_decode", _MLA, "page_table", (0, 0), 5, "got 5 at"),
    ("indexer_logits", _LOGITS, "page_table", (1, 1), -1, "page_table: expected pages"),
    ("indexer_logits", _LOGITS, "page_table", (0, 0), 10**6, "got 1000000 at"),
    ("indexer_logits", _LOGITS, "k_cache", (slice(None), -1, -1), 0xBF, "k_cache: expected no negative scale"),
    ("topk_transform", {"L": 100, "k": 4}, "page_table", (0, 1), -1, "page_table: expected pages"),
    ("topk_transform", {"L": 100, "k": 4}, "page_table", (0, 1), 2**25, "pages from 0 to 33554431"),
    ("sparse_mla_decode", _SPARSE, "window_slots", (1, 3), -2, "window_slots: expected -1 or one of the 128 slots"),
    ("sparse_mla_decode", _SPARSE, "compressed_slots", (1, 3), 128, "compressed_slots: .* got 128 at"),
    ("grouped_gemm", _GROUPED, "offsets", 0, 9, "offsets: expected entries that never decrease"),
    ("grouped_gemm", _PROMISED | {"G": 2, "dtype": "fp8"}, "b_scale", 1, 3.0, "b_scale: expected powers of two"),
    ("gemm_fp8_block", _PROMISED, "a_scale", 1, -2.0, "a_scale: expected powers of two"),
]


@pytest.mark.parametrize(("op", "case", "name", "place", "value", "message"), BROKEN)
@pytest.mark.parametrize("checker", ["the reference on a CPU", "a kernel under the setting"])
def test_a_broken_precondition_is_named_also_on_a_warm_call(request, checker, op, case, name, place, value, message):
    has_kernel = checker != "the reference on a CPU"
    call = sample(op, request.getfixturevalue("device") if has_kernel else CPU, **case)
    with hal.policy(check_values=has_kernel):
        best = explain(call).eligible[0].kernel
        assert (best != "reference") == has_kernel
        run(call)
        call.values[name][place] = value
        for strict in ({}, {"determinism": "run"}):  # The second is a first call again.
            with hal.policy(**strict), pytest.raises(hal.ArgumentError, match=f"^{op}: .*{message}"):
                run(call)
        assert explain(call).eligible[0].kernel == best  # It was not blamed.


def test_a_plugins_kernel_gets_bad_values_only_while_the_setting_is_off(monkeypatch):
    call, calls, backend = sample("mla_decode", **_MLA), [], hal.Backend("test", {"cpu"})

    @backend.kernel("mla_decode", "trusting")
    def trusting(lib, *tensors, **options):
        calls.append(tensors)
        return call.op.reference(*tensors, **options)

    hal.register(backend)
    hal.prepare(["mla_decode"], CPU)
    call.values["page_table"][0, 0] = -1
    calls.clear()
    run(call)
    with hal.policy(check_values=True):
        with hal.tuning(), pytest.raises(hal.ArgumentError, match="page_table"):
            run(call)
        assert len(calls) == 1
        monkeypatch.setattr("hal.backend.preconditions.is_capturing", lambda device: True)
        run(call)
    assert len(calls) == 2


def test_the_variable(monkeypatch):
    assert not policies.current().check_values
    monkeypatch.setenv("HAL_CHECK_VALUES", "1")
    policies.reset()
    assert policies.current().check_values
    with pytest.raises(hal.ArgumentError, match="check_values: unknown value 1"):
        hal.configure(check_values=1)


@pytest.fixture
def accesses(monkeypatch):
    """For each load and store in Triton's interpreter, whether all of it lay within the launch's tensors."""
    builder, launch, extents, found = interpreter.interpreter_builder, Launch.__call__, [], []

    def launching(self, *tensors):
        extents[:] = [(t.data_ptr(), t.data_ptr() + span(t) * t.element_size()) for t in tensors if t is not None]
        launch(self, *tensors)

    def watch(name, mask_at):
        access = getattr(builder, name)

        def watched(pointers, *rest):
            used, size = pointers.data[rest[mask_at].data.astype(bool)], pointers.get_element_ty().itemsize
            found.append(np.any([(start <= used) & (used + size <= end) for start, end in extents], 0).all())
            return access(pointers, *rest) if found[-1] else pytest.fail(f"{name} outside every operand")

        monkeypatch.setattr(builder, name, watched)

    monkeypatch.setattr(Launch, "__call__", launching)
    watch("create_masked_load", mask_at=0)
    watch("create_masked_store", mask_at=1)
    return found


@pytest.mark.parametrize(("op", "case"), INDEXED)
def test_our_triton_kernels_stay_within_their_operands(device, accesses, op, case):
    call = sample(op, device, **case)
    with hal.policy(force={op: "portable.triton"}):
        for wild in with_wild_indices(call):
            run(wild)
    assert accesses or device != CPU
    torch.ones(1, device=device).item()  # On a GPU, a stray access would surface here.
