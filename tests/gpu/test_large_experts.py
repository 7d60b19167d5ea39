"""Experts whose weights start past 2^31 bytes, as the last of V4 Pro's do."""

import pytest
import torch

import hal
from hal.backend.comparison import Judge
from tests.support.helpers import each_kernel, explain, run, sample

pytestmark = pytest.mark.gpu
UNUSED = 512


def after_unused(weight):
    large = weight.new_zeros(UNUSED + len(weight), *weight.shape[1:], dtype=torch.uint8)
    large[UNUSED:] = weight.view(torch.uint8)
    return large.view(weight.dtype)


@pytest.mark.parametrize("rows", [1, 40])
def test_the_last_of_many_mxfp4_experts(device, rows):
    call = sample("fused_moe", device, M=rows, E=3, k=2, H=4096, I=2048, w_dtype="uint8", fp8_activations=True)
    weights = {name: after_unused(call.values[name]) for name in ("w13", "w2", "w13_scale", "w2_scale")}
    moved, judge = call.with_tensors({**weights, "ids": call.values["ids"] + UNUSED}), Judge(call)
    with hal.policy(disable={"reference"}):
        for kernel in each_kernel(moved):
            assert judge(explain(moved).eligible[0].declared, lambda *_: run(moved))[1] is None, kernel
