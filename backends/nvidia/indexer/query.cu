// indexer_query for heads of 128. Some lanes share a head, and each holds WIDTH neighbouring channels.
// The butterflies come in one order whatever WIDTH is, so the bits do not depend on it.
//
// Defined by the caller: HEADS, R, HADAMARD, IS_FP16, WEIGHT_BYTES, POSITION_BYTES, WIDTH, THREADS, and READS_AHEAD to
// load the angles of a guessed position before the PDL wait has returned the real one.

#include "head_fp8.cuh"

constexpr int D = 128, LANES = D / WIDTH;

template <typename T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Vector {
  T at[COUNT];
};

typedef Vector<unsigned, WIDTH / 2> Pairs;

// Volatile, or the assembler puts it off until the position has come.
__device__ inline Pairs load_in_order(const Half* from) {
  if (!READS_AHEAD) return *(const Pairs*)from;
  Pairs pairs;
#pragma unroll
  for (int i = 0; i < WIDTH / 2; i += 2)
    asm volatile("ld.volatile.global.v2.b32 {%0,%1}, [%2];"
                 : "=r"(pairs.at[i]), "=r"(pairs.at[i + 1])
                 : "l"(from + 2 * i));
  return pairs;
}

struct Angles {
  Vector<float, WIDTH / 2> cos, sin;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    hal_indexer_query_sm90(const Half* q, const void* weights, const void* positions, const float* cos_sin, char* new_q,
                           float* new_weights, long long q_token_stride, long long q_head_stride,
                           long long weight_token_stride, long long weight_head_stride, int all_heads,
                           int last_position, float weight_gain) {
  const unsigned own = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, row = min(own, all_heads - 1);
  const int token = row / HEADS, head = row % HEADS, column = threadIdx.x % LANES * WIDTH;
  const bool turns = column >= D - R;
  auto angles_now = [&] {
    const long long given = POSITION_BYTES == 8 ? ((const long long*)positions)[token] : ((const int*)positions)[token];
    return cos_sin + min(max(given, 0ll), (long long)last_position) * R + (column - (D - R)) / 2;
  };
  auto load = [](const float* at) {
    return Angles{*(const Vector<float, WIDTH / 2>*)at, *(const Vector<float, WIDTH / 2>*)(at + R / 2)};
  };
  const long long weight_at = token * weight_token_stride + head * weight_head_stride;
  q += token * q_token_stride + head * q_head_stride + column;

  const float* guess = nullptr;
  if (READS_AHEAD && turns) guess = angles_now(), prefetch_l2(guess), prefetch_l2(guess + R / 2);
  pdl_wait_then_release();
  const Pairs stored = load_in_order(q);
  Angles angles = {};
  if (READS_AHEAD && turns) angles = load(guess);
  const unsigned weight = WEIGHT_BYTES == 4 ? ((const unsigned*)weights)[weight_at] : ((const Half*)weights)[weight_at];
  if (const float* at = angles_now(); turns && at != guess) angles = load(at);

  float values[WIDTH];
#pragma unroll
  for (int i = 0; i < WIDTH / 2; ++i) {
    const auto [a, b] = widened(stored.at[i]);
    const float cos = angles.cos.at[i], sin = angles.sin.at[i];
    values[2 * i] = turns ? fmaf(a, cos, -(b * sin)) : a, values[2 * i + 1] = turns ? fmaf(b, cos, a * sin) : b;
  }
  if (HADAMARD) hadamard(values);
  const float scale = scale_of_head(values), factor = reciprocal(scale) * GAIN;
  Vector<unsigned, WIDTH / 4> bytes;
#pragma unroll
  for (int i = 0; i < WIDTH; i += 4) bytes.at[i / 4] = as_fp8(values + i, factor);
  if (own >= all_heads) return;
  *(Vector<unsigned, WIDTH / 4>*)(new_q + (long long)row * D + column) = bytes;
  if (column == 0)
    new_weights[row] = (WEIGHT_BYTES == 4 ? __uint_as_float(weight) : widened(weight).x) * scale * weight_gain;
}
