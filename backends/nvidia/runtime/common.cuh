// What the CUDA kernels share. NVRTC has no toolkit headers, so types and instructions are spelt out.

#pragma once

// USE_PDL is defined for every source. Without it, no kernel lets the next one start early.
#ifndef IS_FP16
#define IS_FP16 0
#endif
#if IS_FP16
#define HALF_TYPE "f16"
#else
#define HALF_TYPE "bf16"
#endif

constexpr unsigned ALL_LANES = 0xffffffffu;

typedef unsigned short Half;  // bf16, or fp16 under IS_FP16.
struct __align__(16) Uint4 {
  unsigned pair[4];
};
struct __align__(16) Float4 {
  float at[4];
};

// The two bf16 of a pair.
__device__ inline float low(unsigned pair) { return __uint_as_float(pair << 16); }
__device__ inline float high(unsigned pair) { return __uint_as_float(pair & 0xffff0000u); }

template <bool IS_F16 = IS_FP16>
__device__ inline float2 widened(unsigned pair) {
  float2 both = {low(pair), high(pair)};
  if (IS_F16)
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(both.x), "=f"(both.y)
        : "r"(pair));
  return both;
}

__device__ inline unsigned pack(float low, float high) {
  unsigned pair;
  asm("cvt.rn." HALF_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline unsigned as_fp8(const float* four, float factor) {
  unsigned bytes;
  asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
      " mov.b32 %0, {a, b}; }"
      : "=r"(bytes)
      : "f"(four[0] * factor), "f"(four[1] * factor), "f"(four[2] * factor), "f"(four[3] * factor));
  return bytes;
}

__device__ inline float minus_infinity() { return __int_as_float(0xff800000); }

__device__ inline float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Its line is then the first to leave the L2 cache.
__device__ inline Uint4 load_streaming(const Half* address) {
  Uint4 vector;
  asm volatile("ld.global.cs.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(vector.pair[0]), "=r"(vector.pair[1]), "=r"(vector.pair[2]), "=r"(vector.pair[3])
               : "l"(address));
  return vector;
}

// Safe before the wait below: it returns no value, and the L2 cache stays coherent with later writes.
__device__ inline void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Every kernel calls one of these before it reads or writes global memory. FlashMLA launches as a dependent
// but never waits, so a kernel that it may follow must not release it early.
__device__ inline void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// Before the wait, only between the launches of one op: the next one may then run beside the one before this.
__device__ inline void pdl_release() {
  if (USE_PDL) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}
__device__ inline void pdl_wait_then_release() { pdl_wait(), pdl_release(); }

// sum[16, 8] += a[16, 16] b[16, 8]. A lane holds rows lane / 4 and 8 more of a and sum, and column lane / 4 of b.
__device__ inline void mma_m16n8k16(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF_TYPE "." HALF_TYPE
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline unsigned smem_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Four 8 x 8 matrices. Each lane names one row.
__device__ inline void ldmatrix_x4(unsigned (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(smem_address(row))
               : "memory");
}

// For a value that all lanes have. The compiler then knows it too, and keeps what follows in uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// Over the lanes up to and including this one.
__device__ inline int warp_inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % 32 >= distance) value += before;
  }
  return value;
}
