// Weights that TMA brings in while the kernel before is still running.

#pragma once
#include "block_scale.cuh"
#include "wgmma.cuh"

// Safe before the PDL wait, as `prefetch_l2` is.
__device__ inline void tma_prefetch_l2(const TensorMap& map, int step, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, 0}];" ::"l"(&map), "r"(step * STEP_BYTES),
               "r"(row));
}

// For a box that is read once, whose lines are then the first to leave the L2 cache.
__device__ inline void tma_load_once(void* to, const TensorMap& map, int step, int row, Mbarrier& full_barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      " cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, 0}], [%4], policy; }" ::"r"(smem_address(to)),
      "l"(&map), "r"(step * STEP_BYTES), "r"(row), "r"(smem_address(&full_barrier))
      : "memory");
}
