// Thread block clusters and their distributed shared memory (DSMEM).

#pragma once
#include "common.cuh"

// These order no memory accesses. A block's memory may be used only after it has started, and before it ends.
__device__ inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

template <int SIZE>
__device__ inline void cluster_sync() {
  if (SIZE == 1)
    __syncthreads();
  else
    asm volatile("barrier.cluster.arrive.aligned;\n barrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of another block.
__device__ inline unsigned dsmem_address(int block, const void* local) {
  unsigned remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(smem_address(local)), "r"(block));
  return remote;
}

__device__ inline void remote_arrive(int block, void* barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(dsmem_address(block, barrier)) : "memory");
}

// `to` and the barrier that counts the bytes are the other block's.
__device__ inline void dsmem_bulk_copy(int block, void* to, const void* from, int bytes, void* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   dsmem_address(block, to)),
               "r"(smem_address(from)), "r"(bytes), "r"(dsmem_address(block, barrier))
               : "memory");
}
