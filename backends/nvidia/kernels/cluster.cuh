// Blocks that share each other's shared memory.

#pragma once
#include "common.cuh"

// These order no memory accesses. A block's memory may be used only after it has started, and before it ends.
__device__ inline void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
__device__ inline void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

template <int SIZE>
__device__ inline void sync_cluster() {
  if (SIZE == 1)
    __syncthreads();
  else
    asm volatile("barrier.cluster.arrive.aligned;\n barrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of another block.
__device__ inline unsigned address_in(int block, const void* local) {
  unsigned remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(local)), "r"(block));
  return remote;
}

__device__ inline void arrive_at(int block, void* barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(block, barrier)) : "memory");
}

// `to` and the barrier that counts the bytes are the other block's.
__device__ inline void send_bytes(int block, void* to, const void* from, int bytes, void* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   address_in(block, to)),
               "r"(shared_address(from)), "r"(bytes), "r"(address_in(block, barrier))
               : "memory");
}

__device__ inline void send(int block, float2* to, float2 value) {
  asm volatile("st.shared::cluster.v2.f32 [%0], {%1,%2};" ::"r"(address_in(block, to)), "f"(value.x), "f"(value.y)
               : "memory");
}
__device__ inline void send(int block, Four* to, Four value) {
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(address_in(block, to)), "f"(value.at[0]),
               "f"(value.at[1]), "f"(value.at[2]), "f"(value.at[3])
               : "memory");
}
