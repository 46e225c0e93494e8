// The exponential function and the sums over lanes that a softmax needs.
#pragma once

#include "simd/floats.h"

namespace weighbridge {
namespace {

inline F32s splat(float value) { return value - F32s{}; }

// a * b + c. Every set but the baseline rounds once, so those agree in their bits.
inline F32s multiply_add(F32s a, F32s b, F32s c) {
#if defined(WEIGHBRIDGE_AVX512)
  return (F32s)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
#elif defined(WEIGHBRIDGE_AVX2)
  return (F32s)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c);
#elif defined(WEIGHBRIDGE_NEON)
  return (F32s)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// e^x for x <= 0, to about one unit in the last place. NaN stays. Below -64 the result is zero,
// since its products could be subnormal, and those are slow.
inline F32s exponential(F32s x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer, which the low bits then hold.
  const F32s shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f));
  const F32s n = shifted - 0x1.8p23f;
  // ln 2 comes in two parts, and the first is short enough for its product with n to be exact.
  const F32s r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  F32s series = splat(1.0f / 5040);
  for (float term : kTaylor) series = multiply_add(series, r, splat(term));
  const F32s power = (F32s)(((U32s)shifted + 127) << 23);
  return x < -64 ? F32s{} : series * power;
}

// Reads float32 values, and gives the lanes beyond `lanes` minus infinity.
inline F32s load_logits(const Byte* logits, size_t index, size_t lanes) {
  const F32s values = load<F32>(logits, index, lanes);
  if (lanes == kLanes) return values;
  return lane_numbers() < (uint32_t)lanes ? values : splat(-__builtin_inff());
}

template <class Combine>
float over_lanes(F32s values, Combine combine) {
  using Vector4 = float __attribute__((vector_size(16)));
  Vector4 part = read<Vector4>(reinterpret_cast<const Byte*>(&values));
  for (size_t lane = 4; lane < kLanes; lane += 4) {
    part = combine(part, read<Vector4>(reinterpret_cast<const Byte*>(&values) + 4 * lane));
  }
  return combine(combine(part[0], part[2]), combine(part[1], part[3]));
}

inline float sum_of_lanes(F32s values) {
  return over_lanes(values, [](auto a, auto b) { return a + b; });
}

inline float largest_lane(F32s values) {
  return over_lanes(values, [](auto a, auto b) { return larger(a, b); });
}

}  // namespace
}  // namespace weighbridge
