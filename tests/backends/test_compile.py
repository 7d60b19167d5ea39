"""Our kernels compile for GPUs that CI does not have, within their shared memory and tensor memory."""

import pytest

import ops
from backends.nvidia.runtime import nvrtc
from hal.base import storage
from tests.support import nvrtc_builds
from tests.support.helpers import script

LANES = {
    "sm90": "nvidia",
    "sm100": "nvidia",
    "gfx942": "rocm",
    "gfx950": "rocm",
    "gfx90a": "hcu",
}  # The nearest to Hygon's.
SHARED_MEMORY = {"sm90": 227, "sm100": 227, "gfx942": 64, "gfx950": 160, "gfx90a": 64}
TENSOR_MEMORY_COLUMNS = 512  # Triton compiles a kernel that needs more, and then cannot load it.


@pytest.mark.parametrize("arch", [pytest.param(arch, marks=pytest.mark.lane(lane)) for arch, lane in LANES.items()])
def test_triton_kernels(arch):
    source = (
        f"import json; from tests.support.ahead_of_time import compile_all; print(json.dumps(compile_all({arch!r})))"
    )
    usage = script(source, forked=True, TRITON_INTERPRET=None, TRITON_DISABLE_LINE_INFO=1)
    assert len({name.split()[0] for name in usage}) == len(ops.names())
    for resource, most in {"shared": SHARED_MEMORY[arch] * 1024, "tensor memory": TENSOR_MEMORY_COLUMNS}.items():
        assert {name: used[resource] for name, used in usage.items() if used[resource] > most} == {}, resource
    assert any(used["tensor memory"] for used in usage.values()) == (arch == "sm100")
    # Twice as many, if every warp decodes each fp8 key for itself.
    assert usage["sparse_mla_decode portable.triton M=4 #0"]["vector instructions"] < 6000
    assert usage["mhc_post_pre portable.triton M=32 #0"]["has tf32"] == (arch == "gfx942")
    if arch == "gfx950":
        assert usage["gemm_bf16_fp32 portable.triton M=4096 #0"]["shared"] > 64 * 1024


@pytest.mark.lane("nvidia")
@pytest.mark.parametrize("op", sorted({kernel.op for kernel in nvrtc_builds.cuda_kernels()}))
def test_what_the_cuda_launchers_ask_for_keeps_to_an_sms_registers_and_shared_memory(op):
    launches = [launch for kernel in nvrtc_builds.cuda_kernels(op) for launch in nvrtc_builds.planned_launches(kernel)]
    assert launches
    for launch in launches:
        usage = nvrtc_builds.resource_usage(launch.source, launch.defines)[launch.entry]
        assert usage.spilled_bytes <= 16, launch  # An array that leaves the registers takes far more.
        assert usage.registers * launch.threads <= 2**16, launch
        assert usage.static_shared + launch.dynamic_shared <= SHARED_MEMORY["sm90"] * 1024, launch


@pytest.mark.lane("nvidia")
def test_a_launcher_that_asks_for_too_little_shared_memory_does_not_build():
    launch = next(nvrtc_builds.planned_launches(nvrtc_builds.cuda_kernels("indexer_logits")[0]))
    with pytest.raises(RuntimeError, match="static assertion failed"):
        nvrtc_builds.resource_usage(launch.source, tuple({**dict(launch.defines), "SHARED_BYTES": 1024}.items()))


@pytest.mark.lane("nvidia")
def test_a_cubin_is_compiled_again_only_for_other_text_or_macros_or_after_damage(tmp_path, monkeypatch):
    compiled, compile_source, source = [], nvrtc.compile_source, tmp_path / "tiny.cu"
    monkeypatch.setattr(nvrtc, "compile_source", lambda *a, **k: compiled.append(k) or compile_source(*a, **k))
    source.write_text('#include "value.cuh"\nextern "C" __global__ void set(int* to) { *to = VALUE * N; }')
    (tmp_path / "value.cuh").write_text("#define VALUE 3")
    first = nvrtc.cubin(source, N=1)
    assert nvrtc.cubin(source, N=1) == first != nvrtc.cubin(source, N=2)
    for path in (storage.cache_dir() / "cubins").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert nvrtc.cubin(source, N=1) == first
    (tmp_path / "value.cuh").write_text("#define VALUE 4")
    assert nvrtc.cubin(source, N=1) != first
    assert compiled == [{"N": 1}, {"N": 2}, {"N": 1}, {"N": 1}]
