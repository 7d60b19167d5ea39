"""ops.call beside two NVIDIA libraries at their best, spared the work that their adapters do to meet the contract.

`hal bench` times the adapters. Here FlashMLA reuses its schedule and FlashInfer's lengths are not clamped.
"""

from typing import Any

import flash_mla
import flashinfer
import torch
from torch import Tensor

import hal
import ops
from hal.binding import Run, as_run
from hal.definition import Call, label, registry
from hal.plans.timing import time_all


def flash_mla_peers(call: Call) -> dict[str, Run]:
    schedule, scale = flash_mla.get_mla_metadata()[0], call.values["softmax_scale"]

    def decode(q: Tensor, kv_cache: Tensor, page_table: Tensor, seq_lens: Tensor, *_: None) -> Any:
        return flash_mla.flash_mla_with_kvcache(
            q, kv_cache.unsqueeze(2), page_table, seq_lens, 512, schedule, softmax_scale=scale
        )

    return {"FlashMLA": decode}


def flashinfer_peers(call: Call) -> dict[str, Run]:
    def topk(**mode: Any) -> Run:
        return lambda scores, seq_lens, page_table: flashinfer.top_k_page_table_transform(
            scores, page_table, seq_lens, call.values["k"], page_size=call.values["page_size"], **mode
        )

    return {"FlashInfer": topk(), "FlashInfer deterministic": topk(deterministic=True)}


def batch_invariant(run: Run) -> Run:
    def under_policy(*tensors: Tensor) -> Any:
        with hal.policy(determinism="batch"):
            return run(*tensors)

    return under_policy


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, microseconds by graph replay")
    for name, peers in (("mla_decode", flash_mla_peers), ("topk_transform", flashinfer_peers)):
        for case in registry[name].contract.benchmarks:
            call = registry[name].build(case, torch.device("cuda", torch.cuda.current_device()))
            ours = as_run(call, getattr(ops, name))
            # In pairs with the peers: a third, slow kernel in the same rounds would heat the GPU for one of them.
            for runs in ({"ops.call": ours}, {"batch-invariant": batch_invariant(ours)}):
                timings, failures = time_all({**runs, **peers(call)}, call)
                print(
                    name, label(case), *(f"| {who} {time.median:.1f}" for who, time in timings.items()), failures or ""
                )


if __name__ == "__main__":
    main()
