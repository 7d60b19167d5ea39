"""What the tests do inside a process that runs vLLM on a GPU."""

import statistics

import pytest

from tests.engines import vllm_serving
from tests.engines.vllm_serving import draft_counts, engine, generate, random_tokens

SMALL = {"kv_cache_memory_bytes": 2**31, "gpu_memory_utilization": 0.05, "max_model_len": 4096, "max_num_seqs": 32}
V4 = SMALL | {"kv_cache_dtype": "fp8", "block_size": 256, "max_num_batched_tokens": 2048}
GRAPHS = {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": [1, 4, 32, 128]}
PROMPT = random_tokens(2555, seed=0)
"""Long enough for the indexer to choose. Its decoding starts a page, and completes an entry at each ratio."""
OTHERS = [random_tokens(length, seed=length) for length in (2200, 700, 254, 126, 3, 1, *range(40, 290, 10))]
STEPS = 12
TWO_TOKENS = {"allowed_token_ids": [2, 3]}
"""With these, a draft is right at times."""


def _report():
    from ops.integrations._engine import checking

    rows = {row.site: (row.error, row.passed) for row in checking.report()}
    checking.reset()
    return rows


def check_with_each_fault(folder):
    """For no fault and for each: the checked sites, and how far the prompt's log-probabilities moved."""
    from tests.deepseek_v4.faults import FAULTS, plant

    llm = engine(folder, **V4, enforce_eager=True, enable_prefix_caching=False)
    right = generate(llm, [PROMPT], STEPS, prompt_logprobs=0)[0]["logprobs"]
    generate(llm, OTHERS[:6], 4)
    found = {None: (_report(), 0.0)}
    for fault in FAULTS:
        with pytest.MonkeyPatch.context() as patch:
            plant(patch, fault)
            wrong = generate(llm, [PROMPT], 1, prompt_logprobs=0)[0]["logprobs"]
        found[fault] = _report(), statistics.median(abs(a - b) for a, b in zip(right, wrong, strict=False))
    return found


def alone_and_together(folder, settings):
    llm = engine(folder, **V4 | settings)
    (alone,) = generate(llm, [PROMPT], STEPS, prompt_logprobs=0)
    together = generate(llm, [*OTHERS[:9], PROMPT, *OTHERS[9:]], STEPS, prompt_logprobs=0)[9]
    (cached,) = generate(llm, [PROMPT], STEPS)
    return alone, together, cached


def generated(folder, settings):
    llm = engine(folder, **V4 | settings, compilation_config=GRAPHS, disable_log_stats=False)
    prompts = [PROMPT + random_tokens(40, seed=1, vocabulary=4), *OTHERS[1:4]]
    return generate(llm, prompts, 2 * STEPS, **TWO_TOKENS), draft_counts(llm), vllm_serving.lines


def llama(folder, settings):
    llm = engine(folder, **SMALL | settings)
    (result,) = generate(llm, [PROMPT[:200]], 4, prompt_logprobs=0, allowed_token_ids=[2])
    return result["logprobs"], _report(), vllm_serving.lines
