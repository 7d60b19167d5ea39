"""A whole DeepSeek-V4 decode step as an engine would write it, with small random weights.

The same code runs on a CPU and on any vendor's GPU. There it is captured as one CUDA graph, replayed while the
requests grow, and compared with eager calls. Torch is left with the rotation, the routing and the bookkeeping.
Random weights leave many near ties, which fp8 rounding can turn, so two devices may print different tokens.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import hal
import ops

STREAMS = 4
HEADS, DEPTH, ROTARY, RANK, OUTPUT_GROUPS = 64, 512, 64, 128, 8
INDEX_HEADS, INDEX_DEPTH, TOP_K = 64, 128, 512
PAGE, WINDOW, RATIO = 64, 128, 4  # RATIO tokens make one compressed entry.
EXPERTS, CHOSEN, INNER, LIMIT = 8, 2, 256, 10.0
VOCABULARY, DRAFTS = 1024, 3
OPS = [
    *("mhc_pre", "mhc_post_pre", "mhc_post", "hc_head", "hc_combine", "rms_norm", "add_rms_norm", "swiglu"),
    *("quant_fp8", "gemm_fp8_block", "gemm_bf16_fp32", "grouped_splits", "grouped_gemm", "markov_greedy_step"),
    *("indexer_cache_write", "indexer_logits", "topk_transform", "sparse_cache_write", "sparse_mla_decode"),
]


class Source:
    """Stands for a checkpoint. It draws on the CPU, so that a seed gives every device the same model."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(seed)
        self.fp8 = ops.quant_fp8(torch.ones(1, 128, device=device)).values.dtype  # The kind that this platform has.

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.normal(mean, std, shape, generator=self.generator).to(dtype).to(self.device)

    def powers_of_two(self, *shape: int, near: float) -> Tensor:
        return torch.normal(math.log2(near), 0.3, shape, generator=self.generator).round().exp2().to(self.device)

    def norm(self, size: int) -> Tensor:
        return self.normal(size, mean=1.0, std=0.2)

    def matrix(self, rows: int, columns: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return self.normal(rows, columns, std=columns**-0.5, dtype=dtype)

    def mixer(self, hidden: int, mixes: int, parts: int) -> tuple[Tensor, Tensor, Tensor]:
        """A hyper-connection's weight, scale and base."""
        scale = self.normal(parts, mean=0.7, std=0.1, dtype=torch.float32)
        return self.matrix(mixes, STREAMS * hidden, torch.float32), scale, self.normal(mixes, dtype=torch.float32)


class Linear:
    """An fp8 weight [N, K], or [groups, N, K], with a power of two for each 128 x 128 block."""

    def __init__(self, source: Source, *shape: int) -> None:
        *groups, columns, depth = shape
        self.weight = source.normal(*shape, std=16.0, dtype=source.fp8)
        self.scale = source.powers_of_two(*groups, columns // 128, depth // 128, near=depth**-0.5 / 16)

    def __call__(self, x: Tensor) -> Tensor:
        values, scales = ops.quant_fp8(x, power_of_two=True)
        return ops.gemm_fp8_block(values, scales, self.weight, self.scale, power_of_two=True)

    def grouped(self, x: Tensor, offsets: Tensor) -> Tensor:
        values, scales = ops.quant_fp8(x, power_of_two=True)
        return ops.grouped_gemm(values, self.weight, offsets, a_scale=scales, b_scale=self.scale, power_of_two=True)


class Pages:
    """Each request's pages of a cache, in no order, as an allocator hands them out."""

    def __init__(self, source: Source, requests: int, entries: int) -> None:
        self.count = requests * math.ceil(entries / PAGE)
        self.table = torch.randperm(self.count, generator=source.generator).view(requests, -1).int().to(source.device)
        self.slots = (self.table[:, :, None] * PAGE + torch.arange(PAGE, device=source.device)).flatten(1).int()

    def slot_at(self, places: Tensor) -> Tensor:
        return self.slots.gather(1, places[:, None])[:, 0]

    def first_slots(self, counts: Tensor) -> Tensor:
        """Each request's first `count` slots, then holes."""
        return self.slots.where(torch.arange(self.slots.shape[1], device=counts.device) < counts[:, None], -1)

    def cache(self, token_bytes: int) -> Tensor:
        return torch.zeros(self.count, PAGE, token_bytes, dtype=torch.uint8, device=self.table.device)


class Batch:
    """What every layer needs to know of a step. It is worked out on the device, so a replay follows the positions."""

    def __init__(self, positions: Tensor, window: Pages, compressed: Pages, frequencies: Tensor) -> None:
        self.window_slot, self.window_slots = window.slot_at(positions % WINDOW), window.first_slots(positions + 1)
        self.phase = positions % RATIO
        # A graph cannot skip a launch, so the requests that complete no entry write to slot -1.
        self.entry_slot = compressed.slot_at(positions // RATIO).where(self.phase == RATIO - 1, -1)
        self.entry_counts, self.page_table = ((positions + 1) // RATIO).int(), compressed.table
        angles = positions[:, None, None] * frequencies
        self.cos, self.sin = angles.cos(), angles.sin()

    def rotated(self, x: Tensor, sign: int = 1) -> Tensor:
        """The last ROTARY values of each head in x [M, heads, D], turned by the position."""
        first, second = x[..., -ROTARY:].chunk(2, dim=-1)
        turned = first * self.cos - sign * second * self.sin, second * self.cos + sign * first * self.sin
        return torch.cat([x[..., :-ROTARY], *(half.to(x.dtype) for half in turned)], dim=-1)


class Attention:
    """Over the last WINDOW tokens, and the TOP_K compressed entries that the indexer picks."""

    def __init__(self, source: Source, hidden: int, window: Pages, compressed: Pages, lengths: Tensor) -> None:
        self.widths = [RANK, DEPTH, DEPTH + INDEX_DEPTH]
        self.down, self.up = Linear(source, sum(self.widths), hidden), Linear(source, HEADS * DEPTH, RANK)
        self.q_norm, self.kv_norm, self.entry_norm, self.key_norm = map(source.norm, (RANK, DEPTH, DEPTH, INDEX_DEPTH))
        self.index_up = Linear(source, INDEX_HEADS * INDEX_DEPTH, RANK)
        self.index_weights = source.matrix(INDEX_HEADS, hidden)
        self.sinks = source.normal(HEADS, dtype=torch.float32)
        self.out_down = Linear(source, OUTPUT_GROUPS, RANK, HEADS * DEPTH // OUTPUT_GROUPS)
        self.out_up = Linear(source, hidden, OUTPUT_GROUPS * RANK)

        self.window_cache, self.compressed_cache = window.cache(584), compressed.cache(584)
        self.index_cache = compressed.cache(INDEX_DEPTH + 4)
        # Random history stands for a prefill.
        self.recent = source.normal(len(lengths), RATIO, DEPTH + INDEX_DEPTH)
        slots = window.first_slots(lengths).flatten()
        ops.sparse_cache_write(source.normal(len(slots), DEPTH), self.window_cache, slots)
        slots = compressed.first_slots(lengths // RATIO).flatten()
        self.store_entries(source.normal(len(slots), DEPTH + INDEX_DEPTH), slots)

    def store_entries(self, entries: Tensor, slots: Tensor) -> None:
        kv, keys = entries.split([DEPTH, INDEX_DEPTH], dim=1)
        ops.sparse_cache_write(ops.rms_norm(kv, self.entry_norm), self.compressed_cache, slots)
        values, scales = ops.quant_fp8(ops.rms_norm(keys, self.key_norm), group_size=INDEX_DEPTH)
        ops.indexer_cache_write(values, scales, self.index_cache, slots)

    def picked_slots(self, x: Tensor, low_rank: Tensor, batch: Batch) -> Tensor:
        q = batch.rotated(self.index_up(low_rank).view(-1, INDEX_HEADS, INDEX_DEPTH))
        values, scales = ops.quant_fp8(q, group_size=INDEX_DEPTH)
        weights = ops.gemm_bf16_fp32(x, self.index_weights) * scales[..., 0] * (INDEX_HEADS * INDEX_DEPTH) ** -0.5
        scores = ops.indexer_logits(values, weights, self.index_cache, batch.page_table, batch.entry_counts)
        return ops.topk_transform(scores, batch.entry_counts, batch.page_table, k=TOP_K, page_size=PAGE).slots

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        low_rank, kv, pooled = self.down(x).split(self.widths, dim=1)  # The norms read these views without a copy.
        low_rank, kv = ops.rms_norm(low_rank, self.q_norm), ops.rms_norm(kv, self.kv_norm)
        ops.sparse_cache_write(batch.rotated(kv[:, None])[:, 0], self.window_cache, batch.window_slot)
        self.recent[torch.arange(len(x), device=x.device), batch.phase] = pooled
        self.store_entries(self.recent.mean(1), batch.entry_slot)  # The real compressor's mean is a weighted one.

        q = batch.rotated(ops.rms_norm(self.up(low_rank).view(-1, HEADS, DEPTH)))
        lists = self.window_cache, batch.window_slots, self.compressed_cache, self.picked_slots(x, low_rank, batch)
        out = batch.rotated(ops.sparse_mla_decode(q, *lists, softmax_scale=DEPTH**-0.5, sinks=self.sinks), sign=-1)
        # Each group of heads has its own low-rank projection.
        by_group = out.view(len(x), OUTPUT_GROUPS, -1).transpose(0, 1).flatten(0, 1)
        reduced = self.out_down.grouped(by_group, torch.arange(OUTPUT_GROUPS + 1, device=x.device) * len(x))
        return self.out_up(reduced.view(OUTPUT_GROUPS, len(x), RANK).transpose(0, 1).flatten(1))


class Experts:
    """The routed experts and the shared one. How many tokens each gets is never known to the host."""

    def __init__(self, source: Source, hidden: int) -> None:
        self.router = source.matrix(EXPERTS, hidden)
        self.up, self.down = Linear(source, EXPERTS, 2 * INNER, hidden), Linear(source, EXPERTS, hidden, INNER)
        self.shared_up, self.shared_down = Linear(source, 2 * INNER, hidden), Linear(source, hidden, INNER)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        gates, chosen = torch.nn.functional.softplus(ops.gemm_bf16_fp32(x, self.router)).sqrt().topk(CHOSEN)
        order = chosen.flatten().argsort(stable=True)
        sizes = (chosen.view(-1, 1) == torch.arange(EXPERTS, device=x.device)).sum(0)  # bincount would wait.
        offsets = ops.grouped_splits(sizes, last_dim=x.shape[1]).base_offsets
        inner = ops.swiglu(self.up.grouped(x[order // CHOSEN], offsets), limit=LIMIT)
        outputs = self.down.grouped(inner, offsets)[order.argsort()].view(len(x), CHOSEN, -1)
        routed = ops.hc_combine(outputs, gates / gates.sum(1, keepdim=True))
        return routed + self.shared_down(ops.swiglu(self.shared_up(x), limit=LIMIT))


class Output(NamedTuple):
    logits: Tensor
    tokens: Tensor
    drafts: Tensor


class Model:
    """The weights, and the caches of requests that hold `lengths` tokens and have room for `steps` more."""

    def __init__(self, source: Source, lengths: Sequence[int], steps: int, hidden: int = 512, layers: int = 2) -> None:
        self.lengths = torch.tensor(lengths, device=source.device)
        self.window = Pages(source, len(lengths), WINDOW)
        self.compressed = Pages(source, len(lengths), math.ceil((max(lengths) + steps) / RATIO))
        self.frequencies = (1e4 ** (-torch.arange(0, ROTARY, 2) / ROTARY)).to(source.device)
        self.embedding = source.normal(VOCABULARY, hidden)
        self.blocks: list[Attention | Experts] = []
        for _ in range(layers):
            self.blocks.append(Attention(source, hidden, self.window, self.compressed, self.lengths))
            self.blocks.append(Experts(source, hidden))
        self.mixers = [source.mixer(hidden, STREAMS * (STREAMS + 2), 3) for _ in self.blocks]
        self.norms = [source.norm(hidden) for _ in self.blocks]
        self.head_mixer, self.head_norm = source.mixer(hidden, STREAMS, 1), source.norm(hidden)
        self.head, self.drafter = source.matrix(VOCABULARY, hidden), Linear(source, hidden, hidden)
        self.markov = source.normal(VOCABULARY, RANK), source.matrix(VOCABULARY, RANK)

    def step(self, tokens: Tensor, positions: Tensor) -> Output:
        """Takes one token of each request. Nothing in it waits for the device."""
        batch = Batch(positions, self.window, self.compressed, self.frequencies)
        residual = self.embedding[tokens][:, None].repeat(1, STREAMS, 1)
        x, post, comb = ops.mhc_pre(residual, *self.mixers[0], norm_weight=self.norms[0])
        x = self.blocks[0](x, batch)
        for block, mixer, norm in zip(self.blocks[1:], self.mixers[1:], self.norms[1:], strict=True):
            residual, x, post, comb = ops.mhc_post_pre(x, residual, post, comb, *mixer, norm_weight=norm)
            x = block(x, batch)
        state = ops.hc_head(ops.mhc_post(x, residual, post, comb), *self.head_mixer)
        x = ops.rms_norm(state, self.head_norm)
        logits = ops.gemm_bf16_fp32(x, self.head)

        chain = [logits.argmax(1)]
        for _ in range(DRAFTS):  # A small draft model's logits, corrected for the token before.
            x, state = ops.add_rms_norm(self.drafter(x), state, self.head_norm)
            chain.append(ops.markov_greedy_step(ops.gemm_bf16_fp32(x, self.head), chain[-1], *self.markov).tokens)
        return Output(logits, chain[0], torch.stack(chain[1:], dim=1))


Step = Callable[[Tensor, Tensor], Output]


def captured(model: Model) -> Step:
    """`model.step` as one CUDA graph. The graph holds only addresses, so the model must outlive it."""
    graph, inputs = torch.cuda.CUDAGraph(), (torch.zeros_like(model.lengths), model.lengths.clone())
    model.step(*inputs)  # Kernels compile now. The first real step overwrites what this one stores.
    with torch.cuda.graph(graph):
        output = model.step(*inputs)

    def replay(tokens: Tensor, positions: Tensor) -> Output:
        inputs[0].copy_(tokens)
        inputs[1].copy_(positions)
        graph.replay()
        return Output(*(tensor.clone() for tensor in output))  # The next replay overwrites them.

    return replay


def decode(step: Step, lengths: Tensor, steps: int) -> Iterator[Output]:
    tokens = lengths % VOCABULARY  # Any will do for the prompts' last.
    for index in range(steps):
        output = step(tokens, lengths + index)
        tokens = output.tokens
        yield output


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=positive, nargs="+", default=[2600, 254, 126, 1], help="of the prompts")
    parser.add_argument("--steps", type=positive, default=6)
    parser.add_argument("--layers", type=positive, default=2)
    parser.add_argument("--hidden", type=int, choices=[512, 4096, 7168], default=512)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() and not arguments.cpu else "cpu")

    hal.configure(determinism="run")  # Only so that the graph can be compared bit for bit.
    hal.prepare(OPS, device)
    hal.freeze()
    sizes = arguments.lengths, arguments.steps, arguments.hidden, arguments.layers
    model = Model(Source(device, arguments.seed), *sizes)
    outputs = list(decode(model.step, model.lengths, arguments.steps))
    for index, output in enumerate(outputs):
        print(f"step {index}: tokens {output.tokens.tolist()}, the first request's draft {output.drafts[0].tolist()}")

    if device.type == "cuda":
        model = Model(Source(device, arguments.seed), *sizes)  # With the caches as they were.
        for index, output in enumerate(decode(captured(model), model.lengths, arguments.steps)):
            if not all(map(torch.equal, output, outputs[index])):
                raise SystemExit(f"step {index}: the graph's results differ from the eager ones")
        print(f"One CUDA graph, replayed {arguments.steps} times, gave the same bits.")


if __name__ == "__main__":
    main()
