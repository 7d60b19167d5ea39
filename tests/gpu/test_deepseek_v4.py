"""Two layers of DeepSeek-V4 at Flash's widths, whole and as one rank of four."""

import gc
import re
import shutil

import pytest
import torch

import hal
from benchmarks.timeline import embedding_to_norm, profiled
from ops.deepseek_v4 import Runner, load, write_random_checkpoint
from tests.deepseek_v4.faults import FAULTS, plant
from tests.deepseek_v4.sublayers import beyond, errors_of, record_transformers

pytestmark = pytest.mark.gpu
SHARES = pytest.mark.parametrize(
    "ranks", [pytest.param(ranks, marks=pytest.mark.xdist_group(f"v4 of {ranks} ranks")) for ranks in (1, 4)]
)
# Within three steps these start a page of each cache, wrap the window, outgrow the top k and complete entries.
LENGTHS = [2500, 2050, 700, 254, 126, 62, 3, 1, *range(130, 370, 10)]
PROMPTS = [torch.randint(1000, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in LENGTHS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flash")
    yield write_random_checkpoint(folder, (4, 128), tiny=False, device="cuda", num_hash_layers=1, vocab_size=16384)
    shutil.rmtree(folder)


def loaded(folder, device, ranks):
    return load(folder, device, max_length=2560, rows=[1, 32, 2048], ranks=ranks)


def three_steps(runner, prompts):
    """Logits [requests, 4, V]. The tokens are fixed, or one near tie would part two runs for good."""
    logits = [runner.feed(dict(enumerate(prompts)))]
    logits += [runner.feed({i: [prompt[0] + step] for i, prompt in enumerate(prompts)}) for step in range(3)]
    return torch.stack(logits, 1)


@SHARES
def test_no_torch_kernel_runs_inside_a_layer(device, folder, ranks):
    runner = Runner(loaded(folder, device, ranks), 32)
    three_steps(runner, PROMPTS)
    runner.rewind(0, 0)
    steps = {0: PROMPTS[0][:2048]}, {1: [5]}, {request: [5] for request in range(32)}, {2: [5, 6, 7], 3: [8, 9]}
    for tokens in steps:
        runner.feed(tokens)
        if len(tokens.get(0, ())) > 1:
            runner.rewind(0, 0)
        names = [kernel.name for kernel in embedding_to_norm(profiled(lambda tokens=tokens: runner.feed(tokens)))[1:]]
        assert len(names) > 30
        assert [name for name in names if re.search("at::|at_cuda|^Mem(cpy|set)", name)] == []


@SHARES
def test_decoding_takes_the_weights_the_caches_and_little_more(device, folder, ranks, record_property):
    gc.collect()
    torch.cuda.empty_cache()
    before, in_files = torch.cuda.memory_reserved(), sum(path.stat().st_size for path in folder.iterdir())
    runner = Runner(loaded(folder, device, ranks), 32)
    steps = runner.generate(PROMPTS, 4)
    next(steps)
    torch.cuda.empty_cache()  # The prefill's activations.
    torch.cuda.reset_peak_memory_stats()
    list(steps)
    caches = sum(c.nbytes for own in runner.caches for c in (own.window, *own.compressor, *(own.indexer or ())))
    # A rank has a share of the experts, which are nine tenths of the files, and at most all the rest.
    more = torch.cuda.max_memory_reserved() - before - caches - in_files * (0.9 / ranks + 0.1)
    record_property("bytes beyond weights and caches", more)
    assert more < 1e9


@SHARES
def test_a_request_has_the_same_bits_alone_among_31_others_and_in_a_prefill(device, folder, ranks):
    hal.configure(determinism="batch")
    model = loaded(folder, device, ranks)
    together, alone = three_steps(Runner(model, 32), PROMPTS), Runner(model)
    assert together.isfinite().all()
    for request, prompt in enumerate(PROMPTS[:8]):
        alone.rewind(0, 0)
        assert three_steps(alone, [prompt])[0].equal(together[request]), request
        alone.rewind(0, 0)
        whole = alone.feed({0: [*prompt, *range(prompt[0], prompt[0] + 3)]}, every_token=True)
        assert whole[-4:].equal(together[request]), request


@pytest.mark.xdist_group("v4 of 1 ranks")
def test_a_replay_gives_the_bits_of_eager_calls_which_never_wait(device, folder):
    hal.configure(determinism="run")
    model = loaded(folder, device, 1)
    eager = Runner(model, 32, graphs=False)
    assert three_steps(Runner(model, 32), PROMPTS).equal(three_steps(eager, PROMPTS))
    batch = eager.batch(torch.tensor([[0], [0], [-1]], dtype=torch.int32, device=device))
    model(batch, eager.caches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(batch, eager.caches)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_each_sublayer_agrees_with_transformers_and_planted_faults_show(device, tmp_path, monkeypatch):
    """With 16 experts, which transformers widens to fp32."""
    sizes = {"n_routed_experts": 16, "vocab_size": 1024, "index_topk": 64, "num_hash_layers": 1}
    folder, tokens = write_random_checkpoint(tmp_path / "v4", tiny=False, device="cuda", **sizes), PROMPTS[2][:400]
    recorded, model = record_transformers(folder, tokens, "cuda"), load(folder, device)
    bounds = {"mixers": 0.01, "attention": 0.1, "indexer": 0.4, "experts": 0.08, "head": 0.01}
    errors = errors_of(model, recorded, tokens)
    assert beyond(errors, bounds) == {}
    for fault in FAULTS:
        with monkeypatch.context() as patch:
            sublayer = plant(patch, fault)
            assert {name.split()[1] for name in beyond(errors_of(model, recorded, tokens), bounds)} == {sublayer}, fault
