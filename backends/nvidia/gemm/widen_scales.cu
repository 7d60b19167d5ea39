// e8m0 scales to f32, for the kernel that copies its scales into shared memory as they are.

#include "block_scale.cuh"
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(256)
    hal_gemm_fp8_block_widen_scales_sm90(const BlockScale<true>* scales, float* wide, long long count) {
  const long long at = blockIdx.x * 256ll + threadIdx.x;
  pdl_wait_then_release();
  if (at < count) wide[at] = scales[at];
}
