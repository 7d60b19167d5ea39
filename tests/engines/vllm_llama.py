"""What test_vllm_paged_attention.py does inside a process that runs vLLM."""

from unittest import mock

import torch

from tests.engines import vllm_serving
from tests.engines.vllm_serving import engine, generate, random_tokens

PROMPTS, STEPS = [random_tokens(37, 0, 128), random_tokens(5, 1, 128)], 3
_SETTINGS = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 24, "block_size": 16}


def _start(folder, **settings):
    """A CPU gets the Triton backend too, in the interpreter: its own needs the compiled code that the wheel lacks."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if current_platform.is_cpu():
        path = AttentionBackendEnum.TRITON_ATTN.get_path()
        type(current_platform).get_attn_backend_cls = classmethod(lambda *_, **__: path)
        settings["compilation_config"] = {"custom_ops": ["none"]}
        torch.cuda.get_device_capability = lambda device: (9, 0)  # Its cache writer picks a tile by that.
    else:
        settings["attention_backend"] = "TRITON_ATTN"
    return engine(folder, **_SETTINGS, enforce_eager=True, **settings)


def _checked():
    from ops.integrations._engine import checking

    return {row.site: (row.calls, row.passed) for row in checking.report()}


def _warm_up_keeps_the_caches(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    used = [layer.kv_cache[:16].view(torch.uint8) for layer in layers]
    before = [pages.clone() for pages in used]
    for layer in layers:
        layer.impl.forward.__self__.warm_up(worker.vllm_config)
    return all(map(torch.equal, before, used))


def serve(folder, settings):
    llm = _start(folder, **settings)
    found = {"results": generate(llm, PROMPTS, STEPS), "lines": vllm_serving.lines, "checked": _checked()}
    return found | {"kept": llm.collective_rpc(_warm_up_keeps_the_caches)}


def serve_with_faults(folder):
    """For each op in turn, the sites that fail when it is wrong."""
    import ops
    from ops.integrations._engine import checking

    llm, failed, attend, write = _start(folder, dtype="float16"), {}, ops.paged_attention, ops.kv_cache_write
    faults = {
        "paged_attention": lambda *tensors, **options: attend(*tensors, **options | {"window": None}),
        "kv_cache_write": lambda k, v, *others: write(v, k, *others),
    }
    for op, fault in faults.items():
        checking.reset()
        with mock.patch.object(ops, op, fault):
            generate(llm, [PROMPTS[0][:15]], 1)
        failed[op] = [site for site, (_, passed) in _checked().items() if not passed]
    return failed


def start(folder, settings):
    _start(folder, **settings)
    return vllm_serving.lines
