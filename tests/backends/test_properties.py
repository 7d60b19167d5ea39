"""Every kernel against its reference, over shapes, strides and lengths."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ops
from hal.comparison import Judge
from hal.conformance import with_gaps
from tests.support.helpers import assert_meets_contract, each_kernel, sample

FLOATS = st.sampled_from(["bfloat16", "float16", "float32"])
FP8 = st.sampled_from(["float8_e4m3fn", "float8_e4m3fnuz"])


def fields(**strategies):
    return st.fixed_dictionaries({k: st.integers(*v) if isinstance(v, tuple) else v for k, v in strategies.items()})


MHC = st.one_of(
    fields(M=(0, 20), n=st.sampled_from([4, 8]), H=(1, 100), dtype=FLOATS),
    fields(M=(0, 20), H=st.sampled_from([8, 64, 200, 384])),
)
CASES = {
    **dict.fromkeys(["mhc_post", "mhc_pre", "mhc_post_pre", "hc_head"], MHC),
    "hc_combine": fields(M=(0, 9), n=(1, 8), H=(1, 1500), dtype=FLOATS, pre_dtype=FLOATS | FP8 | st.just("float64")),
    "gemm_bf16_fp32": fields(M=(0, 40), N=(1, 130), K=(1, 600)),
    "topk_transform": fields(
        M=(1, 4),
        L=(1, 12000),
        k=(1, 700),
        page_size=st.sampled_from([1, 7, 64]),
        scores=st.sampled_from(["normal", "close", "tied", "nan"]),
    ),
    "markov_greedy_step": fields(
        B=(1, 20),
        V=(1, 900),
        R=(1, 70),
        padding=(0, 9),
        dtype=FLOATS,
        w1_dtype=FLOATS,
        gathered=st.booleans(),
        tied=st.booleans(),
    ),
    "mla_decode": st.one_of(
        fields(
            B=(1, 3),
            S=(1, 8),
            heads=(1, 9),
            D=(24, 70),
            v_dim=(1, 24),
            page_size=(1, 70),
            tokens=(1, 400),
            dtype=FLOATS | FP8,
            kv_dtype=FLOATS | FP8,
        ),
        fields(
            B=(1, 3),
            S=(1, 3),
            heads=st.sampled_from([8, 16]),
            page_size=st.sampled_from([1, 16, 50, 64]),
            tokens=(1, 300),
            max_splits=st.none() | st.integers(1, 3),
        ),
    ),
    "grouped_splits": fields(G=(0, 1500), dtype=st.sampled_from(["int32", "int64"]), last_dim=(1, 2**30)),
}
LAYOUTS = {
    "dense": lambda tensor: tensor,
    "gaps": with_gaps,
    "reversed": lambda tensor: (
        tensor.permute(*reversed(range(tensor.dim()))).contiguous().permute(*reversed(range(tensor.dim())))
    ),
    "padded rows": lambda tensor: tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] + 16)[..., 16:].copy_(tensor),
}


@pytest.mark.parametrize("op", ops.names())
@given(data=st.data())
def test_kernels_meet_the_contract(device, op, data):
    case = data.draw(CASES[op])
    if op in ("mhc_pre", "mhc_post_pre"):
        case["sinkhorn_iters"] = data.draw(st.integers(1, 4))
    call = sample(op, device, seed=data.draw(st.integers(0, 99)), **case)
    if "seq_lens" in call.values:
        longest = case.get("L") or case["tokens"]
        lengths = data.draw(st.lists(st.integers(-3, longest + 80), min_size=call.row_count, max_size=call.row_count))
        call.values["seq_lens"].copy_(torch.tensor(lengths))
    layouts = {name: data.draw(st.sampled_from(list(LAYOUTS)), name) for name in call.tensors}
    call = call.with_tensors({name: LAYOUTS[layout](call.values[name]) for name, layout in layouts.items()})
    judge = Judge(call)
    for _ in each_kernel(call):
        assert_meets_contract(call, judge)
