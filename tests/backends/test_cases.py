"""Situations that broke other libraries, on every kernel that takes them."""

import pytest
import torch

import hal
import ops
from backends.portable.kernels.launch import Launch
from hal.comparison import relative_error, same_bits
from hal.definition import registry
from tests.support.helpers import each_kernel, explain, run, sample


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
