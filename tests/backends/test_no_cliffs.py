"""Untuned, no model's call falls to the reference or to a slow kernel, on any GPU and with any set of libraries.

Nothing runs: the calls are of meta tensors, and every kernel counts as having passed the probe. Triton is always there.
"""

import functools
import itertools

import pytest
import torch

import hal
from backends.rocm import _tables
from hal.backend import discovery
from hal.backend.kernel import IN_HOUSE, library_of
from hal.op.inputs import META
from hal.op.registry import registry
from hal.probe import prober
from hal.probe.verdict import Verdict
from hal.selection import policies, ranking
from ops.models import presets
from tests.support.helpers import CPU

SMS = {
    "nvidia": {"sm80": 108, "sm90": 132, "sm100": 148, "sm103": 160, "sm120": 188},
    "rocm": {"gfx90a": 104, "gfx942": 304, "gfx950": 256},
    "hcu": {"gfx928": 120, "gfx936": 80, "gfx938": 64},
}
ROWS = 1, 2, 4, 6, 16, 33, 64, 129, 256, 513, 1024, 2049, 4096, 16384
FEW_ROWS = 1, 33, 16384
ALWAYS_THERE = {"triton", IN_HOUSE}
PAGE_ALIGNMENT = 576  # vLLM and SGLang pad a packed page to a multiple of it.

# An op, kernels of it, the calls that they must not serve, and why. Times are from docs/performance.md.
SLOW = [
    ("mhc_post_pre", "nvidia.trtllm_fused nvidia.trtllm_allinone", lambda M, **_: M >= 128, "up to 4 times our time"),
    ("mhc_post_pre", "nvidia.flashinfer", lambda M, **_: M <= 64, "up to 3 times our time"),
    ("add_rms_norm", "nvidia.flashinfer hcu.lightop", lambda **_: True, "it works on two copies"),
    ("gemm_bf16_fp32", "hcu.blas", lambda **_: True, "Hygon reports 17 times the time of its rounding GEMM"),
    ("gemm_bf16_fp32", "rocm.aiter", lambda **_: True, "its split-K has wedged GPUs"),
    ("gemm_bf16_fp32", "portable.triton_invariant", lambda M, **_: M >= 1024, "4 times the usual kernel's time"),
    ("gemm_fp8_block", "rocm.aiter", lambda arch, **_: arch == "gfx942", "untuned: 16-row tiles and no split-K"),
    ("grouped_splits", "nvidia.transformer_engine", lambda **_: True, "five launches for our one"),
    ("topk_transform", "rocm.aiter", lambda L, **_: L <= 32768, "ten launches to map the pages"),
    ("mla_decode", "rocm.aiter", lambda B, **_: B <= 16, "23 torch ops, and at most 8 splits"),
    ("mla_decode", "nvidia.flash_mla hcu.flash_mla", lambda B, heads, **_: B * heads <= 32, "a 20 to 40 us schedule"),
    ("sparse_mla_decode", "nvidia.flash_mla hcu.flash_mla", lambda M, **_: M <= 2, "a 20 to 40 us schedule"),
    (
        "sparse_mla_decode",
        "nvidia.flash_mla_bf16 hcu.flash_mla_prefill",
        lambda M, **_: M <= 2,
        "it never splits a row",
    ),
    (
        "sparse_mla_decode",
        "rocm.aiter_paged rocm.aiter_v32",
        lambda M, **_: M <= 33,
        "seven launches a list to take the holes out",
    ),
    ("linear_fp8", "rocm.aiter", lambda **_: True, "no shape is tuned here: 16-row tiles and no split-K"),
    ("output_projection", "rocm.aiter", lambda **_: True, "five launches, and a slow kernel for most row counts"),
    ("indexer_query", "rocm.aiter", lambda **_: True, "six launches for our one"),
    ("indexer_prefill_logits", "rocm.aiter hcu.lightop", lambda **_: True, "a second pass over the scores"),
    ("qkv_prepare", "hcu.lightop hcu.lightop_plain_kv", lambda **_: True, "it works on a copy of q"),
    ("sparse_cache_write", "hcu.lightop", lambda **_: True, "twenty launches to skip rows"),
]

FN, FNUZ, E8M0 = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e8m0fnu"
_EXACT = {"fp8_activations": False}
_LISTS = ("window", "compressed")
# How checkpoints and engines depart from the presets, on any GPU. The sizes are those of one rank of four.
FORMS = {
    "gemm_fp8_block": [{"b_dtype": FN, "b_scale_dtype": E8M0}, {"a_scale_dtype": E8M0, "b_scale_dtype": E8M0}],
    "grouped_gemm": [
        {"b_dtype": FN, "b_scale_dtype": E8M0},
        {"b_dtype": "int8"},
        {"dtype": "bfloat16", "b_dtype": "int8"},
    ],
    "linear_fp8": [{"scale_dtype": "float32"}, {"weight_dtype": FNUZ}, _EXACT],
    "output_projection": [{"scale_dtype": "float32", "heads": 16, "G": 2}, {"weight_dtype": FNUZ}, _EXACT],
    "fused_moe": [
        {"w_dtype": "int8", "I": 512},
        {"E": 64, "id_dtype": "int64"},
        {"w_dtype": FN},
        {"w_dtype": FNUZ, "limit": None},
        {"w_dtype": "bfloat16", **_EXACT},
        _EXACT,
    ],
    "qkv_prepare": [{"fp8_dtype": FNUZ, "heads": 16}, {"weight_dtype": "none"}, {"packed": False}],
    "compress_kv": [{"fp8_dtype": FNUZ}, {"hadamard": True, "page_size": 2}],
    "sparse_cache_write": [{"fp8_dtype": FNUZ, "slot_dtype": "int64"}],
    "sparse_mla_decode": [
        {"window_fp8_dtype": FNUZ},
        {f"{name}_fp8_dtype": FNUZ for name in _LISTS},
        {f"has_{name}_lens": True for name in _LISTS} | {f"{name}_slot_dtype": "int64" for name in _LISTS},
    ],
    "topk_transform": [{"paged": False}, {"paged": False, "shifted": True}],
}


def variants(op, case, fp8):
    """The preset's case in this platform's fp8, then as engines vary it. Each comes with its row counts."""
    if "float8" in str(case.get("dtype", op.case_defaults.get("dtype"))):
        case = case | {"dtype": str(fp8).removeprefix("torch.")}
    yield case, ROWS
    if "power_of_two" in op.fields:
        yield case | {"power_of_two": True}, ROWS
    if op.name == "sparse_mla_decode":
        yield from ((case | change, ROWS) for change in ({"heads": 16}, {"packed": False}))
    yield from ((case | change, FEW_ROWS) for change in FORMS.get(op.name, ()))


def with_padded_pages(call):
    padded = {}
    for name, cache in call.tensors.items():
        if name.endswith("cache") and cache.dtype == torch.uint8:
            stride = -(-cache.stride(0) // PAGE_ALIGNMENT) * PAGE_ALIGNMENT
            padded[name] = torch.empty_strided(
                cache.shape, (stride, *cache.stride()[1:]), dtype=cache.dtype, device=META
            )
    return [call.op.checked(call.with_tensors(padded).values)] if padded else []


@functools.cache
def calls_at(name, fields, row_counts):
    op, case = registry[name], dict(fields)
    rows_dim = next(iter(op.batch_dims), None)
    counts = {min(rows, case[rows_dim]) for rows in (*row_counts, case[rows_dim])} if rows_dim in case else ()
    calls = [op.build(case | {rows_dim: rows}, META) for rows in sorted(counts)] or [op.build(case, META)]
    return calls + [padded for call in calls for padded in with_padded_pages(call)]


def cases_on(platform):
    """The arguments of `calls_at`."""
    listed = ((name, case) for preset in presets().values() for name, cases in preset.items() for case in cases)
    varied = ((name, *one) for name, case in listed for one in variants(registry[name], case, platform.fp8_dtype))
    return list(dict.fromkeys((name, tuple(case.items()), rows) for name, case, rows in varied))


def winners(eligible):
    """Each kernel that leads under some set of libraries, with the smallest such set."""
    libraries, found = sorted({name for kernel in eligible for name in kernel.libraries} - ALWAYS_THERE), {}
    for count in range(len(libraries) + 1):
        for installed in itertools.combinations(libraries, count):
            present = {*installed, *ALWAYS_THERE}
            usable = (k for k in eligible if all(present & set(map(library_of, paths)) for paths in k.needs.values()))
            found.setdefault(next(usable).id, installed)
    return found


def cliff(call, kernel, platform):
    if kernel == "reference":
        return "plain torch"
    rows = (row for row in SLOW if row[0] == call.op.name and kernel in row[1].split())
    return next((why for *_, applies, why in rows if applies(**call.case, arch=platform.arch)), None)


def supplied_verdict(kernel, platform, disabled):
    reason = kernel.unsupported_on(platform)
    return Verdict("unsupported", reason) if reason else Verdict("available")


def pretend_to_be(monkeypatch, vendor, arch):
    platform = hal.Platform(vendor, arch, cores=SMS[vendor][arch])  # Not `simulated`, which would hide our CUDA.
    monkeypatch.setattr(ranking, "platform_of", lambda device: platform)
    monkeypatch.setattr(prober, "known", supplied_verdict)
    for step in ("probe", "awaits_trial"):
        monkeypatch.setattr(prober, step, lambda *_, **__: None, raising=False)
    return platform


@pytest.mark.parametrize(("vendor", "arch"), [(vendor, arch) for vendor in SMS for arch in SMS[vendor]])
def test_no_call_falls_off_a_cliff(monkeypatch, vendor, arch):
    platform, cliffs, served = pretend_to_be(monkeypatch, vendor, arch), {}, set()
    for call in (call for key in cases_on(platform) for call in calls_at(*key)):
        why = ranking.rank(call, CPU, policies.current(), use_plan=False)
        for kernel, installed in winners([candidate.declared for candidate in why.eligible]).items():
            served.add(kernel.partition(".")[0])
            if reason := cliff(call, kernel, platform):
                cliffs.setdefault(f"{call.op.name}={kernel} with {installed}: {reason}", why.sizes)
    assert cliffs == {}
    assert vendor in served or arch == "gfx90a", "none of the vendor's kernels was in the running"


_PAGE_USERS = {"indexer_logits", "indexer_cache_write", "indexer_cache_gather", "compress_kv"}
_GEMMS = {"gemm_fp8_block", "linear_fp8"}


@pytest.mark.parametrize(
    ("vendor", "arch", "expected"),
    [
        ("rocm", "gfx942", {*_GEMMS, *_PAGE_USERS, "fused_moe"}),
        ("rocm", "gfx950", {*_GEMMS, *_PAGE_USERS, "fused_moe"}),
        ("hcu", "gfx938", _GEMMS),
    ],
    ids=["gfx942", "gfx950", "gfx938"],
)
def test_a_format_that_is_served_at_one_row_count_is_served_at_all(monkeypatch, vendor, arch, expected):
    """Otherwise the reference would unpack it on every such call. AITER counts as having tuned every shape."""
    platform, served, gaps = pretend_to_be(monkeypatch, vendor, arch), set(), set()
    monkeypatch.setattr(_tables.Table, "row_counts", lambda *_: {str(2**n) for n in range(16)})
    for name, fields, _ in cases_on(platform):
        kernels = (k for k in discovery.kernels_of(registry[name], platform) if not k.unsupported_on(platform))
        for formats in {tuple(kernel.format_fields.items()) for kernel in kernels if kernel.formats}:
            calls = calls_at(name, (*fields, *formats), (1,))
            chosen = {ranking.rank(call, CPU, policies.current(), use_plan=False).chosen for call in calls}
            served |= {name} if "reference" not in chosen else set()
            gaps |= {(name, fields, formats)} if "reference" in chosen and len(chosen) > 1 else set()
    assert (served, gaps) == (expected, set())


def test_the_table_names_kernels_that_exist():
    for op, kernels, *_ in SLOW:
        for kernel in kernels.split():
            assert discovery.find_kernel(registry[op], kernel)
