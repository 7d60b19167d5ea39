"""`fused_moe` on Humming's indexed GEMM, which gathers its own rows."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backends.common.launch import Run, Target, allocator
from backends.nvidia.moe import stages
from backends.nvidia.moe.layouts import folded_parts
from backends.portable.moe.combine import combining
from backends.portable.moe.sort import Sort
from hal import PackedWeight
from ops.moe.weights import MX_BLOCK, depth_of

# Each choice that shapes the weights is spelt out, so that no later default can read them in another layout.
_W4A16 = {"a_dtype": "bfloat16", "use_fused_e8m0_scale": False, "use_packed_k_layout": False}
_W4A8 = {
    "a_dtype": "float8e4m3",
    "input_scale_group_size": stages.GROUP.value,
    "use_fused_e8m0_scale": True,
    "use_packed_k_layout": True,
    "weight_scale_2_type": "channel",
}


class _Gemm:
    def __init__(self, target: Target, like: Any, pairs: int, pairs_a_row: int, is_fp8: bool) -> None:
        (experts, columns, _), K, lib = like.shape, depth_of(like), target.lib
        formats: dict[str, Any] = {"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0", "c_dtype": "bfloat16"}
        formats |= {"weight_scale_group_size": MX_BLOCK, **(_W4A8 if is_fp8 else _W4A16)}
        layer = lib.layer_config(shape_n=columns, shape_k=K, num_experts=experts, **formats)
        compute = {"gemm_type": "indexed", "use_batch_invariant": target.invariant}
        # With PDL it would read the tiles before it waits for the launch that lists them.
        tuning = lib.tuning(layer, shape_m=pairs, **compute) | {"use_pdl": False}
        self.tile: int = tuning["block_shape"][0]
        configs = {"compute_config": json.dumps(compute), "tuning_config": json.dumps(tuning)}
        self._settings = {"layer_config": layer.to_str(), **configs, "top_k": pairs_a_row}
        self._gemm, self._is_fp8, self._words = lib.gemm, is_fp8, (experts, K // (64 if is_fp8 else 16), -1)
        self._scales = experts, K // MX_BLOCK, columns
        self._new_results = allocator(like.device, torch.bfloat16, pairs, columns)

    def __call__(
        self, rows: Tensor, row_scales: Tensor | None, weight: PackedWeight, scale: PackedWeight, **tiles: Tensor
    ) -> Tensor:
        exponents, factors = folded_parts(scale) if self._is_fp8 else (scale.data, None)
        results = self._new_results()
        self._gemm(
            inputs=rows,
            input_scale=row_scales,
            weight=weight.data.view(torch.int32).view(self._words),
            weight_scale=exponents.view(torch.float8_e8m0fnu).view(self._scales),
            weight_scale_2=None if factors is None else factors.view(torch.bfloat16)[..., 0],
            outputs=results,
            **tiles,
            **self._settings,
        )
        return results


def _tiling(target: Target, ids: Tensor, experts: int, tile: int) -> Callable[[Tensor, Any], dict[str, Tensor]]:
    launch, tiles = stages.padding(target, ids, experts, tile)
    sizes = {"sorted_ids": tiles * tile, "expert_ids": tiles, "num_tokens_padded": 1, "locks": stages.LOCKS.value}
    allocators = {name: allocator(ids.device, torch.int32, size) for name, size in sizes.items()}

    def run(order: Tensor, offsets: Tensor) -> dict[str, Tensor]:
        padded, tile_experts, total, locks = made = [new() for new in allocators.values()]
        launch(order, offsets, padded, tile_experts, None, total, locks)
        return dict(zip(sizes, made, strict=True))

    return run


def _launcher(target: Target, x: Tensor, w13: Any, w2: Any, ids: Tensor, limit: float | None, is_fp8: bool) -> Run:
    pairs, experts, scale_order = ids.numel(), len(w13), "rows" if is_fp8 else None
    up, down = _Gemm(target, w13, pairs, ids.shape[1], is_fp8), _Gemm(target, w2, pairs, 1, is_fp8)
    sort, combine = Sort(target, ids, experts, offsets=True), combining(target, ids, experts, x.shape[1])
    tilings = {tile: _tiling(target, ids, experts, tile) for tile in {up.tile, down.tile}}
    quantise = stages.gemm_input(target, x, (len(x), x.shape[1]), scale_order="rows")
    activate = stages.gemm_input(
        target, x, (pairs, depth_of(w2)), key_count=experts, swiglu=True, limit=limit, scale_order=scale_order
    )

    def run(*tensors: Any) -> None:
        x, w13, w2, weights, ids, w13_scale, w2_scale, addend, out = tensors
        order, _, offsets, _ = sort(ids)
        tiles = {tile: tiling(order, offsets) for tile, tiling in tilings.items()}
        rows, row_scales = quantise(x, None) if is_fp8 else (x, None)
        hidden = activate(up(rows, row_scales, w13, w13_scale, **tiles[up.tile]), ids)
        combine(down(*hidden, w2, w2_scale, **tiles[down.tile]), None, weights, ids, addend, out)

    return run


def w4a8(target: Target, x: Tensor, w13: Any, w2: Any, _: Tensor, ids: Tensor, *, limit: Any, **__: Any) -> Run:
    return _launcher(target, x, w13, w2, ids, limit, is_fp8=True)


def w4a16(target: Target, x: Tensor, w13: Any, w2: Any, _: Tensor, ids: Tensor, *, limit: Any, **__: Any) -> Run:
    return _launcher(target, x, w13, w2, ids, limit, is_fp8=False)
