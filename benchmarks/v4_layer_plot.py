"""Draws where a layer's time goes, from the JSON of v4_layer.py and of v4_layer_vllm.py."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

# A kernel belongs to the first part that matches its name.
PARTS = {
    "Routed experts": "moe_(?!route)|moe::|humming|process_input",
    "Hyper-connections": "mhc|hc_head|hc_prenorm",
    "Indexer, compressor, RoPE": "indexer|mqa_logits|(?<!dsv4_)topk|compress|qkv|rope",
    "Attention": "mla|sparse_attn",
    "Dense GEMMs and quantising": "gemm|linear|nvjet|cublas|quant|act_and_mul",
    "Other kernels and gaps": "",
}


def parts_of(result: dict[str, Any]) -> dict[str, float]:
    spent = dict.fromkeys(PARTS, 0.0)
    for name, us in result["kernels"].items():
        spent[next(part for part, pattern in PARTS.items() if re.search(pattern, name, re.IGNORECASE))] += us
    spent[list(PARTS)[-1]] += result["us"] - sum(spent.values())
    return spent


def draw(runs: dict[str, list[dict[str, Any]]], path: Path) -> None:
    workloads = list(zip(*runs.values(), strict=True))
    figure = Figure(figsize=(9, 1 + 1.3 * len(workloads)), layout="constrained")
    for axes, results in zip(figure.subplots(len(workloads), squeeze=False)[:, 0], workloads, strict=True):
        starts = [0.0] * len(results)
        for part, colour in zip(PARTS, colormaps["tab10"](range(10)), strict=False):
            widths = [parts_of(result)[part] for result in results]
            bars = axes.barh(list(runs), widths, left=starts, color=colour, label=part)
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
        axes.bar_label(bars, [f"{result['us']:.0f} us" for result in results], padding=4)
        axes.set_title(results[0]["title"].capitalize(), loc="left")
        axes.set(xlim=(0, 1.1 * max(starts)), ylim=(len(runs) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("ours", "vllm", "picture"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    files = {"kernel-hal": arguments.ours, "Stock vLLM": arguments.vllm}
    draw({who: json.loads(path.read_text()) for who, path in files.items()}, arguments.picture)


if __name__ == "__main__":
    main()
