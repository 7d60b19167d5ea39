"""Where a library outranks our portable kernels on NVIDIA GPUs, held to the times in docs/performance.md."""

import pytest

from hal.backend import discovery
from hal.op.inputs import META
from hal.op.registry import registry
from hal.platforms.devices import parse_simulation
from ops.attention.sparse import V32
from tests.support.nvrtc_builds import HOPPER

UNPACKED = {"heads": 64, "W": 0, "packed": False}


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm103"])
@pytest.mark.parametrize(
    ("op", "case", "ahead"),
    [
        ("mhc_post_pre", {"M": 1, "H": 7168}, ["trtllm_fused"]),
        ("mhc_post_pre", {"M": 32, "H": 4096}, []),
        ("mhc_post_pre", {"M": 128, "H": 7168}, []),
        ("mhc_post_pre", {"M": 4096, "H": 4096}, ["trtllm_composed", "flashinfer"]),
        ("mhc_post_pre", {"M": 4096, "H": 4096, "norm_dtype": "bfloat16"}, []),
        ("mhc_pre", {"M": 32, "H": 4096}, []),
        ("mhc_pre", {"M": 1024, "H": 4096}, ["trtllm_composed"]),
        ("mhc_post", {"M": 32, "H": 7168}, []),
        ("rms_norm", {"M": 16384, "H": 7168}, []),
        ("indexer_logits", {"M": 1, "heads": 64, "tokens": 2048}, []),
        ("sparse_mla_decode", {"M": 1, "C": 8192, **UNPACKED}, []),
        ("sparse_mla_decode", {"M": 4096, "C": 640, **UNPACKED}, ["flash_mla_bf16"]),
    ],
)
def test_only_libraries_that_are_faster_outrank_the_portable_kernel(arch, op, case, ahead):
    platform, call = parse_simulation(f"nvidia:{arch}"), registry[op].build(case, META)
    priorities = {
        kernel.id.removeprefix("nvidia."): kernel.priority_for(platform, call)
        for kernel in discovery.kernels_of(call.op, platform)
        if not (kernel.unsupported_on(platform) or kernel.refusal(platform, call) or "triton_" in kernel.id)
    }
    assert sorted(priorities, key=priorities.get, reverse=True)[: len(ahead) + 1] == [*ahead, "portable.triton"]


@pytest.mark.parametrize(
    ("case", "leader"),
    [
        (V32 | {"M": 8, "heads": 16}, "cuda"),
        (V32 | {"M": 32, "heads": 16}, "cuda_wgmma"),
        (V32 | {"M": 1024, "heads": 16}, "cuda_wgmma"),
        (V32 | {"M": 64, "heads": 64}, "cuda_wgmma"),
        (V32 | {"M": 128, "heads": 64}, "flash_mla_bf16"),
        (V32 | {"M": 1024, "heads": 128}, "flash_mla_bf16"),
        ({"M": 256, "heads": 16}, "cuda"),
        ({"M": 1024, "heads": 16}, "cuda_wgmma"),
        ({"M": 1024, "heads": 64}, "cuda_wgmma"),  # FlashMLA takes only one such cache.
    ],
    ids=str,
)
def test_the_fastest_kernel_over_plain_caches_leads_on_hopper(case, leader):
    call = registry["sparse_mla_decode"].build(case | {"packed": False}, META)
    kernels = [k for k in discovery.kernels_of(call.op, HOPPER) if not k.refusal(HOPPER, call)]
    assert max(kernels, key=lambda kernel: kernel.priority_for(HOPPER, call)).id == f"nvidia.{leader}"
