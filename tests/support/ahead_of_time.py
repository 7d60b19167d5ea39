"""Compiles the launches that a kernel would make, for a GPU that is not there."""

import functools
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import hal
import ops
from backends.portable.runtime.launch import Launch, as_stored
from hal.backend import discovery
from hal.backend.binding import bind
from hal.op.arguments import label
from hal.op.inputs import META
from hal.op.registry import registry
from hal.probe import symbols
from tests.support import shapes

TARGETS = {
    "sm90": (hal.Platform("nvidia", "sm90", cores=132), GPUTarget("cuda", 90, 32)),
    "sm100": (hal.Platform("nvidia", "sm100", cores=148), GPUTarget("cuda", 100, 32)),
    "gfx942": (hal.Platform("rocm", "gfx942", cores=304), GPUTarget("hip", "gfx942", 64)),
    "gfx950": (hal.Platform("rocm", "gfx950", cores=256), GPUTarget("hip", "gfx950", 64)),
    "gfx90a": (hal.Platform("rocm", "gfx90a", cores=104), GPUTarget("hip", "gfx90a", 64)),
}


@functools.cache
def _binder(kernel, target):
    """Of Triton's JIT, which specialises on a launch's arguments. The interpreter's kernels have none."""
    function = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(function.signature, function.params, make_backend(target))


def specialised(launch, tensors, target):
    """The bound arguments, and then all that the JIT keys a build on: their specialisation, and the options."""
    return _binder(launch.kernel, target)(*map(as_stored, tensors), **launch.arguments)


def _compile(launch, tensors, target):
    kernel, bound = launch.kernel, specialised(launch, tensors, target)
    options, *source = kernel._pack_args(make_backend(target), launch.arguments, *bound)
    return triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))


def our_kernels(op, platform):
    kernels = (kernel for kernel in discovery.declared_for(op, platform) if not kernel.unsupported_on(platform))
    return [kernel for kernel in kernels if kernel.planned and set(kernel.libraries) <= {"backends", "triton", "cuda"}]


def launches_of(kernel, call, platform, tactic=None):
    """Each Triton launch that the call makes or builds, with its tensors."""
    loaded, launches = {symbol: symbols.fetch(paths[0]) for symbol, paths in kernel.needs.items()}, []

    def note(launch, *tensors):
        launches.append((launch, tensors))

    with mock.patch.multiple(Launch, __call__=note, build=note):
        call.pass_tensors_to(bind(kernel, loaded, platform, call, tactic))
    return launches


def compile_launches(kernel, case, arch, tactic=None):
    platform, target = TARGETS[arch]
    call = registry[kernel.op].build(case, META)
    assert kernel.refusal(platform, call) is None
    return [_compile(launch, tensors, target) for launch, tensors in launches_of(kernel, call, platform, tactic)]


# They differ in tiling or in a prologue, so one GPU with each kind of limit will do.
_INVARIANT = "portable.triton_invariant"
_VARIANTS = {"sm90": (_INVARIANT, "nvidia.triton_pdl"), "sm100": (_INVARIANT,), "gfx90a": (_INVARIANT,)}


def _is_telling(case, arch):
    """For an op's further cases, which take minutes in all. The targets with 64 KiB share their tilings."""
    dtype = case.get("dtype", "")
    if arch.startswith("sm"):  # They have one limit, so sm100 stands for both. fp32 is far below it.
        return arch == "sm100" and dtype != "float32"
    return arch == "gfx90a" or ("fnuz" in dtype if arch == "gfx942" else not dtype)


def builds(arch):
    """The op, kernel and case of all that the compile test builds for a target."""
    for op in ops.names():
        cases = shapes.compiled(op)
        kernels = {kernel.id: kernel for kernel in discovery.kernels_of(registry[op])}
        wanted = [("portable.triton", case) for case in cases if case is cases[0] or _is_telling(case, arch)]
        for name, case in [*wanted, *((name, cases[0]) for name in _VARIANTS.get(arch, ()))]:
            if name in kernels:
                yield op, kernels[name], case


def _usage(compiled):
    amd = compiled.asm.get("amdgcn", "")
    return {
        "shared": compiled.metadata.shared,
        "tensor memory": getattr(compiled.metadata, "tmem_size", None) or 0,
        "vector instructions": amd.count("\n\tv_"),
        "has tf32": "xf32" in amd,
    }


def compile_all(arch):
    """What each launch takes, by op, kernel, case and the launch's number."""
    return {
        f"{op} {kernel.id} {label(case)} #{index}": _usage(compiled)
        for op, kernel, case in builds(arch)
        for index, compiled in enumerate(compile_launches(kernel, case, arch))
    }
