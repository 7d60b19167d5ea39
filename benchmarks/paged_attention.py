"""`paged_attention` beside FlashAttention 3, at Llama-3-8B's and Qwen3-32B's heads. It needs Hopper, and vLLM's copy.

FlashAttention is called as vLLM calls it: with the exact longest query, and a schedule that is made once for all
layers. Its time is the better of its own choice of splits and vLLM's limit for graphs.
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

import hal
import ops
from hal.backend.binding import as_run
from hal.backend.comparison import relative_error
from hal.backend.results import Run
from hal.op.call import Call
from hal.op.registry import registry
from hal.tuner.timing import time_all

OP = registry["paged_attention"]
POLICIES: dict[str, dict[str, Any]] = {
    "ops.call": {},
    "ours": {"force": {OP.name: "nvidia.triton_pdl"}},
    "batch-invariant": {"determinism": "batch"},
}
_SPLITS = 0, 32


def flash_attention(call: Call, splits: int) -> Run:
    case, starts, lengths = call.case, call.values["query_starts"], call.values["seq_lens"]
    common = {"max_seqlen_q": int(starts.diff().max()), "max_seqlen_k": int(lengths.max())}
    common |= {"causal": True, "num_splits": splits}
    sizes = {"num_heads_q": case["heads"], "num_heads_kv": case["kv_heads"], "headdim": case["D"]}
    schedule = get_scheduler_metadata(
        case["B"], **sizes, cache_seqlens=lengths, cu_seqlens_q=starts, page_size=case["page_size"], **common
    )

    def run(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, starts: Tensor, *_: None) -> Any:
        pages = {"block_table": table, "seqused_k": lengths, "cu_seqlens_q": starts}
        return flash_attn_varlen_func(q, k, v, **pages, **common, scheduler_metadata=schedule, fa_version=3)

    return run


def under(policy: dict[str, Any], run: Run) -> Run:
    def scoped(*tensors: Tensor) -> Any:
        with hal.policy(**policy):
            return run(*tensors)

    return scoped


def row(call: Call) -> list[str]:
    case, is_decode = call.case, call.case["T"] == call.case["B"]
    peers = {f"FA3 {splits}": flash_attention(call, splits) for splits in _SPLITS[: 1 + is_decode]}
    ours = {name: under(policy, as_run(call, ops.paged_attention)) for name, policy in POLICIES.items()}
    for name, run in ours.items():
        if (error := relative_error(call.pass_tensors_to(run), call.pass_tensors_to(peers["FA3 0"]))) > 1e-2:
            raise RuntimeError(f"{name} differs from FlashAttention by {error:.2g}")
    timings, failures = time_all(peers | ours, call)
    if failures:
        raise RuntimeError(failures)
    peer, tokens = min(timings[name].median for name in peers), case["P"] * case["page_size"]
    return [
        f"{case['heads']} / {case['kv_heads']}",
        f"decode {case['B']} x {tokens}" if is_decode else f"prefill {case['T']}",
        f"{peer:.1f}",
        *(f"{timings[name].median:.1f} ({peer / timings[name].median:.2f}x)" for name in ours),
        call.pass_to(hal.explain, OP.name).eligible[0].kernel,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page-size", type=int, default=16, help="tokens (default: 16, as in vLLM)")
    page_size, device = parser.parse_args().page_size, torch.device("cuda", torch.cuda.current_device())
    print(f"{torch.cuda.get_device_name()}, bf16, D = 128, pages of {page_size}, microseconds by graph replay\n")
    columns = ["Heads", "Step", "FlashAttention 3", *POLICIES, "ops.call chose"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for case in OP.contract.benchmarks:
        print(f"| {' | '.join(row(OP.build(case | {'page_size': page_size}, device)))} |", flush=True)


if __name__ == "__main__":
    main()
