"""After a warm-up at powers of two, no size in between makes one of our kernels compile. Nothing is compiled here."""

import functools
import itertools

import pytest

import ops
from hal.backend import discovery
from hal.op.arguments import label
from hal.op.inputs import META
from hal.op.registry import registry
from ops.models import presets
from tests.support import ahead_of_time, nvrtc_builds

# The case's field that grows with the context, where an op has one.
CONTEXT = {"mla_decode": "tokens", "indexer_logits": "tokens", "topk_transform": "L", "sparse_mla_decode": "C"}
CONTEXT |= {"paged_attention": "tokens"}
# Scores and logits are read where they lie, so transposed ones have a stride that follows the rows.
TRANSPOSED = {"topk_transform": "scores", "markov_greedy_step": "base_logits"}


def between(low):
    """Both ends of the sizes above a power of two, and some of each divisibility."""
    return sorted({low + 1, low * 5 // 4, low * 3 // 2, low * 7 // 4 + 1, 2 * low - 1} - {low, 2 * low})


def sweeps(op):
    """Cases that serving may meet, each after the two of the warm-up that lie around it."""
    rows, context = registry[op].batch_dims[0], CONTEXT.get(op)
    cases = {label(case): case for preset in presets().values() for case in preset.get(op, ())}
    cases = cases or {"in no model's preset": registry[op].contract.samples[0] | {rows: 4096}}
    for case in cases.values():
        for low in (1 << bit for bit in range(1, (case[rows] - 1).bit_length())):
            yield [case | {rows: size} for size in (low, 2 * low)], [case | {rows: size} for size in between(low)]
    for count, low in itertools.product((1, 32) if context else (), (128, 1024, 4096, 32768)):
        case = next(iter(cases.values())) | {rows: count}
        yield [case | {context: size} for size in (low, 2 * low)], [case | {context: size} for size in between(low)]


class Builds:
    """What an op's calls would compile on one platform."""

    def __init__(self, op, arch, transposed):
        self.op, (self.platform, self.target), self.transposed = registry[op], ahead_of_time.TARGETS[arch], transposed
        self.kernels = [k for k in discovery.declared_for(op) if not k.unsupported_on(self.platform)]
        self.ours = ahead_of_time.our_kernels(op, self.platform)
        self.at = functools.cache(self._at)

    def _of(self, kernel, call, tactic=None):
        with nvrtc_builds.recording() as launches:
            triton = ahead_of_time.launches_of(kernel, call, self.platform, tactic)
        keys = (
            (launch.kernel, *ahead_of_time.specialised(launch, tensors, self.target)[1:]) for launch, tensors in triton
        )
        return {*map(repr, keys), *(repr((launch.source.name, launch.defines)) for launch in launches)}

    def _at(self, *fields):
        """By the way that a kernel comes to serve: forced or tuned, or by its priority beside some libraries."""
        call = self.op.build(dict(fields), META)
        if self.transposed:
            call = call.with_tensors({self.transposed: call.values[self.transposed].T.contiguous().T})
        able = [kernel for kernel in self.kernels if not kernel.refusal(self.platform, call)]
        able.sort(key=lambda kernel: -kernel.priority_for(self.platform, call))
        found = {kernel.id: self._of(kernel, call) for kernel in able if kernel in self.ours}
        for kernel in (kernel for kernel in able if kernel in self.ours and "pdl" not in kernel.id):
            found |= {f"{kernel.id} {tactic}": self._of(kernel, call, tactic) for tactic in kernel.tactics}
        exact = [kernel for kernel in able if not kernel.is_lossy(self.platform, call)]
        for library, absent in itertools.product({None, *(n for k in self.kernels for n in k.libraries)}, ("cuda", "")):
            present = {"backends", "triton", "cuda", library} - {absent}
            best = next((kernel.id for kernel in exact if set(kernel.libraries) <= present), None)
            found[f"the default with {sorted(filter(None, present))}"] = found.get(best, set())
        return found


@pytest.mark.parametrize(
    "arch", [pytest.param(a, marks=pytest.mark.lane(lane)) for a, lane in (("sm90", "nvidia"), ("gfx942", "rocm"))]
)
@pytest.mark.parametrize(("op", "transposed"), [*((op, None) for op in ops.names()), *TRANSPOSED.items()])
def test_sizes_between_powers_of_two_need_no_new_build(op, transposed, arch):
    builds, late, seen = Builds(op, arch, transposed), {}, 0
    for warm_up, served in sweeps(op):
        for case in served:
            for way, needed in builds.at(*case.items()).items():
                if case.get("L", 0) % 4:  # For rows that are not 16-byte aligned, this kernel has a build of its own.
                    needed = {build for build in needed if "topk.cu" not in build}
                seen += len(needed)
                if needed.difference(*(builds.at(*power.items()).get(way, ()) for power in warm_up)):
                    late.setdefault(way, []).append(label(case))
    assert seen
    assert not late, "\n".join(f"{way}: {len(cases)} cases, as {cases[0]}" for way, cases in late.items())
