"""Our kernels compile for GPUs that CI does not have, within their shared memory."""

import shutil
import subprocess

import pytest

import ops
from tests.support.helpers import ROOT, script

LANES = {
    "sm90": "nvidia",
    "sm100": "nvidia",
    "gfx942": "rocm",
    "gfx950": "rocm",
    "gfx90a": "hcu",
}  # The nearest to Hygon's.
SHARED_MEMORY = {"sm90": 227, "sm100": 227, "gfx942": 64, "gfx950": 160, "gfx90a": 64}


@pytest.mark.parametrize("arch", [pytest.param(arch, marks=pytest.mark.lane(lane)) for arch, lane in LANES.items()])
def test_triton_kernels(arch):
    source = (
        f"import json; from tests.support.ahead_of_time import compile_all; print(json.dumps(compile_all({arch!r})))"
    )
    shared_memory = script(source, TRITON_INTERPRET=None)
    assert len({name.split()[0] for name in shared_memory}) == len(ops.names())
    assert {name: size for name, size in shared_memory.items() if size > SHARED_MEMORY[arch] * 1024} == {}


CUDA = [
    "mhc.cu H=7168 MIXES=24 HAS_POST=1 WARPS=7 STAGES=4 STAYS_IN_L2=1 FINISH_THREADS=512 NORM_BYTES=2",
    "mla.cu S=1 HEADS=16 PAGE_SIZE=64 IS_FP16=1 CHUNK=256 RUN=4 MOST_SPLITS=64 HAS_DENSE_GROUPS=1 STAGES=3",
    "topk.cu BLOCKS=8 PAGE_SIZE=64 COLUMN_STRIDE=1 IN_FLIGHT=16",
    "grouped_gemm.cu N=4096 K_BYTES=2048 IS_SCALED=1 MOST_GROUPS=2047",
    "thin_gemm.cu N=4096 K=8192 ROWS=128 COLUMNS=128 SPLITS=3 IS_PAIRED=0 STAGES=4",
    "indexer.cu HEADS=64 SUM_COLUMNS=64 PAGE_SIZE=64 STAGES=3",
    "sparse_mla.cu HEADS=16 SPLITS=4 IS_PACKED=1 WINDOW_PAGE_SIZE=64 COMPRESSED_PAGE_SIZE=64",
]


@pytest.mark.lane("nvidia")
@pytest.mark.parametrize("build", CUDA, ids=lambda build: build.split()[0])
def test_cuda_kernels_keep_to_their_registers(build, tmp_path):
    name, *macros = build.split()
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc") or pytest.skip("needs nvcc")
    options = (
        "-std=c++17",
        "-cubin",
        "-gencode=arch=compute_90a,code=sm_90a",
        "-Xptxas=--warn-on-spills,--warning-as-error",
    )
    defines = [f"-D{macro}" for macro in (*macros, "SHARED_BYTES=232448")]
    source = ROOT / "backends" / "nvidia" / "kernels" / name
    done = subprocess.run([nvcc, *options, *defines, source, "-o", tmp_path / "out"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
