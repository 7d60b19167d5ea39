"""What the tests do inside a process that runs vLLM. It imports nothing of ours before vLLM's entry point does."""

import sys

from tests.engines import vllm_serving
from tests.engines.vllm_serving import draft_counts, engine, generate, random_tokens

LONG, SHORT, STEPS = random_tokens(262, seed=0), random_tokens(6, seed=1), 3
CHUNK = 135
V4 = {"kv_cache_dtype": "fp8", "block_size": 256, "max_model_len": 512, "max_num_seqs": 4, "enforce_eager": True}


def start(folder, settings):
    engine(folder, **V4 | settings)


def _chunk_and_cache_prefixes():
    """On a CPU without AMX, vLLM turns both off for the sake of its own kernels."""
    from vllm.platforms.cpu import CpuPlatform

    restrict = CpuPlatform.check_and_update_config

    def update(config):
        restrict(config)
        config.scheduler_config.enable_chunked_prefill = config.cache_config.enable_prefix_caching = True
        config.scheduler_config.max_num_batched_tokens = CHUNK

    CpuPlatform.check_and_update_config = staticmethod(update)


def serve(folder):
    from vllm import envs

    _chunk_and_cache_prefixes()
    llm = engine(folder, **V4)
    found = {"together": generate(llm, [LONG, SHORT], STEPS), "again": generate(llm, [LONG], STEPS)[0]}
    try:
        llm.collective_rpc(lambda worker: worker.get_model().load_weights([]))
    except Exception as error:
        found["reload"] = str(error)
    found |= {"state": llm.collective_rpc("hal_state"), "compile key": envs.compile_factors()["HAL_ROUTE"]}
    return found | {"lines": vllm_serving.lines}


def draft(folder):
    """Only two tokens are allowed, so that a fixed draft is right at times."""
    from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

    # Triton's interpreter cannot run vLLM's search for n-grams.
    NgramGPUSpeculator.propose = lambda self, *_, **__: self.drafts.new_tensor([[2, 2, 3]])
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    llm = engine(folder, **V4, speculative_config=drafts, disable_log_stats=False)
    return generate(llm, [SHORT], 6, allowed_token_ids=[2, 3])[0] | draft_counts(llm)


def on_two_ranks(folder):
    llm = engine(folder, **V4, tensor_parallel_size=2, distributed_executor_backend="mp")
    try:
        return generate(llm, [SHORT], STEPS)[0], llm.collective_rpc("hal_state")
    finally:
        llm.llm_engine.engine_core.shutdown()


def start_as_if_written_for(folder, version):
    from ops.integrations import vllm

    vllm.VERSION = version
    start(folder, {})


def start_with_a_changed_site(folder):
    from vllm.model_executor.layers.mhc import MHCPostOp

    MHCPostOp.forward_native = lambda self, residual, x, post_layer_mix, comb_res_mix: None
    start(folder, {})


def modules_after_plugins():
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return [name for name in sys.modules if name.split(".")[0] in ("hal", "ops", "backends", "hal_route")]
