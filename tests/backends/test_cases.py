"""Situations that broke other libraries, on every kernel that takes them."""

import pytest
import torch

import hal
import ops
from backends.portable.kernels.launch import Launch
from hal.comparison import relative_error, same_bits
from hal.definition import registry
from tests.support.helpers import each_kernel, explain, results, run, sample


def ints(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def test_topk_with_negative_and_tiny_lengths(device):
    page_table = ints([[7] * 16] * 4, device)
    call = registry["topk_transform"].call(
        torch.randn(4, 1024, device=device), ints([-4, -1, 0, 1], device), page_table
    )
    for _ in each_kernel(call):
        assert run(call).slots.tolist() == [[-1] * 512] * 3 + [[448] + [-1] * 511]


def test_topk_is_exact_on_close_scores(device):
    call = sample("topk_transform", device, M=2, L=32768, scores="close")
    expected = call.values["scores"].topk(512).indices.sort().values.int()
    for _ in each_kernel(call):
        assert torch.equal(run(call).positions.sort().values, expected)


def test_equal_scores_give_the_first_positions_under_run(device):
    call = sample("topk_transform", device)
    call.values["scores"].fill_(0.0)[:, ::2] = -0.0
    with hal.policy(determinism="run"):
        for _ in each_kernel(call):
            assert all(run(call).positions[0].tolist() == list(range(512)) for _ in range(3))


def test_mla_ignores_what_a_row_does_not_own(device):
    call = sample("mla_decode", device, B=4, tokens=128)
    _, kv_cache, page_table, seq_lens = call.tensors.values()
    seq_lens.copy_(ints([5, 3, 7, 0], device))
    expected = run(call.rows(slice(3)))
    kv_cache[page_table[:, 1].long()] = kv_cache[page_table[3, 0].long()] = kv_cache[0] = float("nan")
    for kernel in each_kernel(call):
        poisoned = kv_cache.clone()
        if "flash_mla" not in kernel:  # Vendors' kernels may want the rest of a last page finite.
            poisoned[:, 7:] = float("nan")
        result = run(call.with_tensors({"kv_cache": poisoned}))
        assert relative_error(result[:3], expected) < 1e-2
        assert not result[3].any()


def test_mla_bits_do_not_depend_on_neighbours_or_the_tables_width(device):
    on_gpu = device.type == "cuda"
    call = sample(
        "mla_decode", device, B=32, tokens=8192 if on_gpu else 700, **{} if on_gpu else {"D": 32, "v_dim": 16}
    )
    call.values["seq_lens"][:-1] = torch.arange(31, device=device) * (250 if on_gpu else 3)
    wide = call.with_tensors({"page_table": torch.nn.functional.pad(call.values["page_table"], (0, 16000), value=-1)})
    with hal.policy(determinism="batch"):
        for candidate in explain(call).eligible:
            if candidate.kernel == "reference" and on_gpu:
                continue  # It would walk the whole wide table.
            with hal.policy(force={"mla_decode": candidate.kernel}):
                alone = run(call.rows(slice(31, 32)))
                for others in (0, 1, 7, 31):
                    assert same_bits((run(wide.rows(slice(31 - others, 32)))[-1:],), (alone,)), candidate.kernel


@pytest.mark.parametrize("kernel", ["portable.triton", "portable.triton_invariant"])
def test_a_wider_page_table_launches_no_more_programs(device, kernel, monkeypatch):
    hal.prepare(["mla_decode"], device)
    launched = []
    monkeypatch.setattr(Launch, "__call__", lambda launch, *tensors: launched[-1].append(launch.programs))
    with hal.policy(force={"mla_decode": kernel}):
        for pages in (2**9, 2**14):
            launched.append([])
            run(sample("mla_decode", device, B=16, tokens=64, P=pages))
    assert len(launched[0]) == 2
    assert launched[0] == launched[1]


def test_gemm_does_not_round(device):
    ones = torch.ones(2, 257, dtype=torch.bfloat16, device=device)
    call = registry["gemm_bf16_fp32"].call(ones, ones)
    for _ in each_kernel(call):
        assert run(call).tolist() == [[257.0] * 2] * 2


@pytest.mark.parametrize(
    ("sizes", "step", "offsets"), [([3, 9, 0, 9, 5, 9], 2, [0, 3, 3, 8]), ([0, 0], 1, [0, 0, 0]), ([], 1, [0])]
)
def test_grouped_splits(device, sizes, step, offsets):
    call = registry["grouped_splits"].call(ints(sizes, device, torch.int64)[::step], last_dim=10)
    for _ in each_kernel(call):
        assert [part.tolist() for part in run(call)] == [sizes[::step], offsets, offsets[1:], [10 * o for o in offsets]]


@pytest.mark.parametrize("fill", [float("-inf"), float("nan"), 1.0])
def test_markov_with_no_clear_winner_gives_the_first_token(device, fill):
    call = sample("markov_greedy_step", device, B=2, V=1500, R=16, padding=12)
    call.values["base_logits"].fill_(fill)
    call.values["prev_tokens"].fill_(-1)
    for _ in each_kernel(call):
        result = run(call)
        assert result.tokens.tolist() == [0, 0]
        torch.testing.assert_close(result.logits.cpu(), torch.full((2,), fill), equal_nan=True)


def test_markov_on_shards_agrees_with_the_whole(device):
    call = sample("markov_greedy_step", device, B=5, V=600, R=32)
    base_logits, prev_tokens, w1, w2 = call.tensors.values()
    for _ in each_kernel(call):
        low, high = (
            ops.markov_greedy_step(base_logits[:, at:], None, w1[prev_tokens], w2[at : at + 300]) for at in (0, 300)
        )
        assert torch.equal(torch.where(high.logits > low.logits, high.tokens + 300, low.tokens), run(call).tokens)


@pytest.mark.filterwarnings("ignore:All-NaN")  # From NumPy, in the interpreter.
def test_a_nan_token_stays_in_its_row(device):
    call = sample("mhc_post_pre", device, M=5, H=512)
    call.values["residual"][2] = float("nan")
    for _ in each_kernel(call):
        assert all(
            result.flatten(1).isfinite().all(1).tolist() == [True, True, False, True, True] for result in run(call)
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From NumPy, in the interpreter.
@pytest.mark.parametrize(
    ("op", "name", "case"),
    [
        ("rms_norm", "x", {"H": 64}),
        ("add_rms_norm", "residual", {"H": 64}),
        ("swiglu", "x", {"D": 64, "limit": 1.0}),
        ("quant_fp8", "x", {"K": 256}),
        ("gemm_fp8_block", "a_scale", {"N": 128, "K": 256}),
        ("grouped_gemm", "a", {"G": 2, "N": 128, "K": 256}),
        ("grouped_gemm", "a", {"G": 2, "N": 128, "K": 256, "dtype": "fp8"}),
        ("indexer_logits", "weights", {"tokens": 64}),
        ("sparse_mla_decode", "q", {"heads": 16, "W": 20, "C": 20}),
    ],
)
def test_a_row_of_nan_changes_no_other(device, op, name, case):
    call = sample(op, device, M=3, **case)
    poisoned = call.values[name].float().index_fill(0, ints([1], device, torch.int64), float("nan"))
    poisoned = call.with_tensors({name: poisoned.to(call.values[name].dtype)})
    for kernel in each_kernel(call):
        assert same_bits(*([result[::2] for result in results(one)] for one in (call, poisoned))), kernel


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("power_of_two", [False, True])
def test_infinity_spoils_only_its_own_fp8_group(device, power_of_two):
    call = sample("quant_fp8", device, M=1, K=384, power_of_two=power_of_two)
    poisoned = call.with_tensors({"x": call.values["x"].clone()})
    poisoned.values["x"][0, 130] = float("inf")
    for kernel in each_kernel(call):
        assert same_bits(*([result.view(3, -1)[::2] for result in run(one)] for one in (call, poisoned))), kernel


@pytest.mark.parametrize("op", ["rms_norm", "add_rms_norm", "swiglu", "quant_fp8"])
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda memory: memory[:, :, 128:256], id="a slice of a projection"),
        pytest.param(lambda memory: memory[:, 1:, :128], id="some of the heads"),
        pytest.param(lambda memory: memory.transpose(0, 1)[..., :128], id="heads first"),
        pytest.param(lambda memory: memory[:1, :, :128].expand(3, -1, -1), id="expanded"),
        pytest.param(lambda memory: memory[0, 0, 3:131], id="one misaligned row"),
    ],
)
def test_rows_in_any_leading_dimensions(device, op, view):
    x = view(sample("rms_norm", device, M=6, H=384).values["x"].view(2, 3, 384))
    call = registry[op].call(*[x] * (1 + (op == "add_rms_norm")))
    flat = registry[op].call(*(tensor.reshape(-1, 128).contiguous() for tensor in call.tensors.values()))
    for kernel in each_kernel(call):
        found = results(call)
        assert all(result.shape[:-1] == x.shape[:-1] and result.is_contiguous() for result in found)
        assert max(map(relative_error, [r.view(-1, r.shape[-1]) for r in found], results(flat))) < 5e-3, kernel


def test_sparse_bits_do_not_depend_on_neighbours_or_trailing_holes(device):
    on_gpu = device.type == "cuda"
    sizes = {"M": 40} if on_gpu else {"M": 3, "heads": 2, "D": 32, "W": 20, "C": 150, "packed": False}
    call = sample("sparse_mla_decode", device, **sizes)
    padded = torch.nn.functional.pad(call.values["compressed_slots"], (0, 700), value=-1)
    with hal.policy(determinism="batch"):
        for candidate in explain(call).eligible:
            with hal.policy(force={"sparse_mla_decode": candidate.kernel}):
                among_others = run(call.with_tensors({"compressed_slots": padded}))[-1:]
                assert same_bits((among_others,), (run(call.rows(slice(-1, None))),)), candidate.kernel
