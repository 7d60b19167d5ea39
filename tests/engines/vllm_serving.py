"""Runs a function in a process of its own, in which it may start vLLM. Such processes import vLLM once for all."""

import gc
import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

if not torch.cuda.is_available():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # The CPU worker's only call of compiled code.

_IMPORTED_ONCE = [__name__, "vllm.entrypoints.llm", "vllm.v1.worker.gpu_worker", "vllm.v1.worker.gpu.model_runner"]
lines = []


def _keep_line(record):
    lines.append(record.getMessage())
    return True


def _run(function, arguments, settings):
    os.environ.update(settings)
    logging.getLogger("vllm.kernel_hal").addFilter(_keep_line)  # vLLM would drop a handler.
    return function(*arguments)


def apart(function, *arguments, **settings):
    """`settings` are environment variables."""
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(_IMPORTED_ONCE)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_run, function, arguments, settings).result()


class Inspector:
    """vLLM mixes it into each worker, which thereby imports this module too."""

    def hal_state(self):
        from hal.plans import store
        from hal.selection import lifecycle

        gc.unfreeze()
        gc.collect()
        tensors = (thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor))
        caches = {cache.untyped_storage().data_ptr() for cache in self.model_runner.kv_caches}
        narrow = [t.untyped_storage() for t in tensors if t.dtype in (torch.uint8, torch.float8_e4m3fn)]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in narrow if storage.data_ptr() not in caches}
        return {"frozen": lifecycle.is_frozen(), "shared": bool(store.agreements), "bytes": sum(sizes.values())}


def engine(folder, **settings):
    from vllm import LLM

    warm_ups = "enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune"
    defaults = {
        "skip_tokenizer_init": True,
        "tokenizer_mode": "hf",
        "distributed_executor_backend": "uni",
        "kernel_config": dict.fromkeys(warm_ups, False),
        "worker_extension_cls": f"{__name__}.Inspector",
    }
    return LLM(str(folder), **defaults | settings)


def generate(llm, prompts, steps, **sampling):
    """For each prompt its greedy tokens, their log-probabilities, and how much of it came from the prefix cache."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False, logprobs=0, **sampling)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)

    def only(steps):
        return [entry.logprob for step in steps or () if step for entry in step.values()]

    return [
        {
            "tokens": list(result.outputs[0].token_ids),
            "logprobs": only(result.prompt_logprobs) + only(result.outputs[0].logprobs),
            "cached": result.num_cached_tokens,
        }
        for result in results
    ]


def random_tokens(count, seed, vocabulary=1024):
    return torch.randint(2, vocabulary, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def draft_counts(llm):
    names = {"vllm:spec_decode_num_accepted_tokens": "accepted", "vllm:spec_decode_num_draft_tokens": "proposed"}
    return {names[metric.name]: metric.value for metric in llm.get_metrics() if metric.name in names}
