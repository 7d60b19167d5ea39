"""Every kernel against its reference, over shapes, strides and lengths."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ops
from hal.comparison import Judge
from hal.conformance import with_gaps
from tests.support.helpers import assert_meets_contract, each_kernel, sample, with_padded_pages

FLOATS = st.sampled_from(["bfloat16", "float16", "float32"])
FP8 = st.sampled_from(["float8_e4m3fn", "float8_e4m3fnuz"])


def fields(**strategies):
    return st.fixed_dictionaries({k: st.integers(*v) if isinstance(v, tuple) else v for k, v in strategies.items()})


MHC = st.one_of(
    fields(M=(0, 20), n=st.sampled_from([4, 8]), H=(1, 100), dtype=FLOATS),
    fields(M=(0, 20), H=st.sampled_from([8, 64, 200, 384])),
)
NORM = fields(M=(0, 20), H=(1, 1500), dtype=FLOATS, weight_dtype=FLOATS | st.none())
SLOTS = {"M": (0, 40), "page_size": (1, 70), "slot_dtype": st.sampled_from(["int32", "int64"])}
LISTS = {"M": (1, 3), "W": (0, 70), "C": (0, 140), "page_size": (1, 70), "dtype": FLOATS, "ragged": st.just(True)}
LISTS |= {"compressed_page_size": (1, 70), "compressed": st.booleans(), "has_sinks": st.booleans()}
GEMM = {"M": (0, 40), "N": (1, 260), "K": (1, 300), "out_dtype": FLOATS}
FOURS = st.integers(1, 32).map(lambda count: 4 * count)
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
    **dict.fromkeys(["rms_norm", "add_rms_norm"], NORM),
    "swiglu": fields(M=(0, 20), D=(1, 1500), dtype=FLOATS, separate=st.booleans(), limit=st.none() | st.floats(0.1, 9)),
    "quant_fp8": fields(
        M=(0, 20),
        K=(1, 700),
        dtype=FLOATS,
        group_size=st.sampled_from([1, 48, 64, 128, 1000]),
        power_of_two=st.booleans(),
        fp8_dtype=FP8,
        tiny=st.booleans(),
    ),
    "gemm_fp8_block": fields(**GEMM, dtype=FP8, b_dtype=FP8, power_of_two=st.booleans()),
    "grouped_gemm": fields(**GEMM, G=(1, 5), dtype=FLOATS | FP8, ragged=st.booleans()),
    "indexer_logits": fields(M=(1, 3), heads=(1, 70), D=FOURS, page_size=(1, 70), tokens=(1, 300), dtype=FP8),
    "indexer_cache_write": fields(**SLOTS, D=FOURS, dtype=FP8),
    "sparse_mla_decode": fields(**LISTS, heads=(1, 20))
    | fields(**LISTS, heads=(1, 20), D=(1, 70), packed=st.just(False)),
    "sparse_cache_write": fields(**SLOTS, dtype=FLOATS)
    | fields(**SLOTS, dtype=FLOATS, D=(1, 70), packed=st.just(False)),
}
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
    case = data.draw(CASES[op])
    if op in ("mhc_pre", "mhc_post_pre"):
        case["sinkhorn_iters"] = data.draw(st.integers(1, 4))
        case["norm_dtype"] = data.draw(st.none() | FLOATS)
    call = sample(op, device, seed=data.draw(st.integers(0, 99)), **case)
    if "seq_lens" in call.values:
        longest = case.get("L") or case["tokens"]
        lengths = data.draw(st.lists(st.integers(-3, longest + 80), min_size=call.row_count, max_size=call.row_count))
        call.values["seq_lens"].copy_(torch.tensor(lengths))
    for name, tensor in call.tensors.items():
        layouts = PACKED_LAYOUTS if tensor.dtype == torch.uint8 else LAYOUTS
        call = call.with_tensors({name: layouts[data.draw(st.sampled_from(list(layouts)), name)](tensor)})
    judge = Judge(call)
    for _ in each_kernel(call):
        assert_meets_contract(call, judge)
