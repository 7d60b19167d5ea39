// Weights that TMA brings in while the kernel before is still running.

#pragma once
#include "block_scale.cuh"
#include "wgmma.cuh"

// Safe before the PDL wait, as `prefetch_l2` is.
__device__ inline void tma_prefetch_l2(const TensorMap& map, int step, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, 0}];" ::"l"(&map), "r"(step * STEP_BYTES), "r"(row));
}
