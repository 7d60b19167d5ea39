"""Every kernel against its reference, over shapes, strides and lengths."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ops
from hal.backend.comparison import Judge
from hal.probe.conformance import with_gaps
from tests.support import shapes
from tests.support.helpers import assert_meets_contract, each_kernel, sample, with_padded_pages

LAYOUTS = {
    "dense": lambda tensor: tensor,
    "gaps": with_gaps,
    "reversed": lambda tensor: (
        tensor.permute(*reversed(range(tensor.dim()))).contiguous().permute(*reversed(range(tensor.dim())))
    ),
    "padded rows": lambda tensor: tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] + 16)[..., 16:].copy_(tensor),
}
PACKED_LAYOUTS = {"dense": LAYOUTS["dense"], "padded pages": with_padded_pages}


@pytest.mark.parametrize("op", ops.names())
@given(data=st.data())
def test_kernels_meet_the_contract(device, op, data):
    case = data.draw(shapes.drawn(op))
    call = sample(op, device, seed=data.draw(st.integers(0, 99)), **case)
    if "seq_lens" in call.values:
        longest = case.get("L") or case["tokens"]
        count = len(call.values["seq_lens"])
        lengths = data.draw(st.lists(st.integers(-3, longest + 80), min_size=count, max_size=count))
        call.values["seq_lens"].copy_(torch.tensor(lengths))
    for name, tensor in call.tensors.items():
        layouts = PACKED_LAYOUTS if tensor.dtype == torch.uint8 else LAYOUTS
        call = call.with_tensors({name: layouts[data.draw(st.sampled_from(list(layouts)), name)](tensor)})
    judge = Judge(call)
    for _ in each_kernel(call):
        assert_meets_contract(call, judge)
