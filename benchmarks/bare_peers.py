"""ops.call beside NVIDIA's libraries at their best, spared the work that their adapters do to meet the contract.

`hal bench` times the adapters. Here schedules are reused, lengths are not clamped, tails are not cleaned, the add and
norm works in place, and scales and groups come in the layouts that the library wants.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import deep_gemm
import flash_mla
import torch
from torch import Tensor
from torch.nn.functional import pad

import hal
import ops
from hal.backend.binding import as_run
from hal.backend.results import Run
from hal.op.arguments import label
from hal.op.call import Call
from hal.op.reference import allocate
from hal.op.registry import registry
from hal.tuner.timing import time_all
from ops.moe.weights import MXFP4

Peers = dict[str, Run]


def mla_decode(call: Call) -> Peers:
    schedule, scale = flash_mla.get_mla_metadata()[0], call.values["softmax_scale"]

    def decode(q: Tensor, kv_cache: Tensor, page_table: Tensor, seq_lens: Tensor, *_: None) -> Any:
        return flash_mla.flash_mla_with_kvcache(
            q, kv_cache.unsqueeze(2), page_table, seq_lens, 512, schedule, softmax_scale=scale
        )

    return {"FlashMLA": decode}


def topk_transform(call: Call) -> Peers:
    import flashinfer

    def topk(**mode: Any) -> Run:
        return lambda scores, seq_lens, page_table, _: flashinfer.top_k_page_table_transform(
            scores, page_table, seq_lens, call.values["k"], page_size=call.values["page_size"], **mode
        )

    return {"FlashInfer": topk(), "FlashInfer deterministic": topk(deterministic=True)}


def rms_norm(call: Call) -> Peers:
    import flashinfer

    return {"FlashInfer": flashinfer.rmsnorm}


def add_rms_norm(call: Call) -> Peers:
    import flashinfer

    return {"FlashInfer": flashinfer.fused_add_rmsnorm}


def swiglu(call: Call) -> Peers:
    import flashinfer

    return {"FlashInfer, no limit": lambda x, _: flashinfer.silu_and_mul(x)}


def _by_columns(scales: Tensor) -> Tensor:
    return pad(scales, (0, 0, 0, -len(scales) % 4)).T.contiguous().T[: len(scales)]


def quant_fp8(call: Call) -> Peers:
    from flashinfer.gemm.gemm_base import get_fp8_blockscale_gemm_runner_sm90

    runner, (values, scales) = get_fp8_blockscale_gemm_runner_sm90(), allocate(call)
    room = scales.new_empty(scales.shape[1], len(scales) + 128)
    return {"TRT-LLM's, in FlashInfer": lambda x: runner.fp8_quantize_1x128(x, torch.empty_like(values), room, False)}


def gemm_fp8_block(call: Call) -> Peers:
    from flashinfer.gemm import fp8_blockscale_gemm_sm90

    scales = _by_columns(call.values["a_scale"])

    def deep(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> None:
        deep_gemm.fp8_gemm_nt((a, scales), (b, b_scale), a.new_empty(len(a), len(b), dtype=torch.bfloat16))

    return {"DeepGEMM": deep, "FlashInfer": lambda a, _, b, b_scale: fp8_blockscale_gemm_sm90(a, b, scales, b_scale)}


def grouped_gemm(call: Call) -> Peers:
    offsets, a_scale = call.values["offsets"], call.values["a_scale"]
    if call.values["b"].dtype in MXFP4:
        return {}
    rows, groups = [], []
    for group, (start, size) in enumerate(zip(offsets.tolist(), offsets.diff().tolist(), strict=False)):
        rows += [*range(start, start + size), *[0] * (-size % 128)]
        groups += [group] * size + [-1] * (-size % 128)
    padded, layout, ends = call.values["a"][rows], offsets.new_tensor(groups).int(), offsets[1:].int()
    scales = None if a_scale is None else _by_columns(a_scale[rows])

    def deep(a: Tensor, b: Tensor, offsets: Tensor, a_scale: Tensor | None, b_scale: Tensor | None) -> None:
        out = a.new_empty(len(padded), b.shape[1], dtype=torch.bfloat16)
        if scales is None:
            deep_gemm.m_grouped_bf16_gemm_nt_contiguous(padded, b, out, layout)
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous((padded, scales), (b, b_scale), out, layout)

    if a_scale is not None:
        return {"DeepGEMM": deep}
    return {"DeepGEMM": deep, "CUTLASS, in torch": lambda a, b, *_: torch._grouped_mm(a, b.mT, ends)}


def indexer_logits(call: Call) -> Peers:
    lengths = call.values["seq_lens"][:, None]
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())

    def logits(q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, _: Tensor) -> Any:
        width, cache = 64 * page_table.shape[1], k_cache[:, :, None]
        return deep_gemm.fp8_paged_mqa_logits(q[:, None], cache, weights, lengths, page_table, schedule, width)

    return {"DeepGEMM": logits}


def indexer_prefill_logits(call: Call) -> Peers:
    def logits(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor, starts: Tensor, ends: Tensor) -> Any:
        width = call.values["width"] or len(keys)
        return deep_gemm.fp8_mqa_logits(q, (keys, scales.view(-1)), weights, starts, ends, False, width)

    return {"DeepGEMM": logits}


def sparse_mla_decode(call: Call) -> Peers:
    schedule, scale = flash_mla.get_mla_metadata()[0], call.values["softmax_scale"]
    missing, sinks = -call.case["heads"] % 64, call.values["sinks"]
    wide, sinks = pad(call.values["q"], (0, 0, 0, missing)), None if sinks is None else pad(sinks, (0, missing))

    def decode(q: Tensor, cache: Tensor, slots: Tensor, more: Tensor | None, more_slots: Tensor, *rest: Any) -> Any:
        options = {"softmax_scale": scale, "is_fp8_kvcache": True, "attn_sink": sinks, "indices": slots[:, None]}
        if more is not None:
            options |= {"extra_k_cache": more[:, :, None], "extra_indices_in_kvcache": more_slots[:, None]}
            options["extra_topk_length"] = rest[2]
        queries = (wide if missing else q)[:, None]
        return flash_mla.flash_mla_with_kvcache(queries, cache[:, :, None], None, None, 512, schedule, **options)

    def prefill(q: Tensor, cache: Tensor, slots: Tensor, *_: Any) -> Any:
        rows = cache.flatten(0, 1)[:, None]
        return flash_mla.flash_mla_sparse_fwd(wide if missing else q, rows, slots[:, None], scale, attn_sink=sinks)

    return {"FlashMLA": decode} if call.case["packed"] else {} if call.case["compressed"] else {"FlashMLA": prefill}


PEERS: dict[str, Callable[[Call], Peers]] = {
    peers.__name__: peers
    for peers in (
        mla_decode,
        topk_transform,
        rms_norm,
        add_rms_norm,
        swiglu,
        quant_fp8,
        gemm_fp8_block,
        grouped_gemm,
        indexer_logits,
        indexer_prefill_logits,
        sparse_mla_decode,
    )
}


def under_batch_policy(run: Run, *tensors: Tensor) -> Any:
    with hal.policy(determinism="batch"):
        return run(*tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=list(PEERS), help=f"some of {', '.join(PEERS)}")
    print(f"{torch.cuda.get_device_name()}, microseconds by graph replay")
    for name in parser.parse_args().ops:
        for case in registry[name].contract.benchmarks:
            call = registry[name].build(case, torch.device("cuda", torch.cuda.current_device()))
            ours, peers = as_run(call, getattr(ops, name)), PEERS[name](call)
            # In pairs with the peers: a third, slow kernel in the same rounds would heat the GPU for one of them.
            for runs in ({"ops.call": ours}, {"batch-invariant": functools.partial(under_batch_policy, ours)}):
                timings, failures = time_all({**runs, **peers}, call)
                print(
                    name, label(case), *(f"| {who} {time.median:.2f}" for who, time in timings.items()), failures or ""
                )


if __name__ == "__main__":
    main()
