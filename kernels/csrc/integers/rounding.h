// What INT4 and INT8 share: the rounding of scales and of codes.
#pragma once

#include "simd/block_columns.h"

namespace weighbridge {
namespace {

// A sum with this has a last place of 1: the FPU rounds to nearest even, and the low bits are the
// integer, in two's complement.
constexpr float kRounder = 0x1.8p23f;

// How far ahead of their use values are fetched.
constexpr size_t kBytesAhead = 8192;

inline F32s broadcast(float value) { return value - F32s{}; }

// NaN becomes `low`. GCC makes a comparison and a blend of the portable form.
inline F32s clamp(F32s values, F32s low, F32s high) {
#if defined(WEIGHBRIDGE_AVX512)
  return _mm512_min_ps(_mm512_max_ps(values, low), high);
#elif defined(WEIGHBRIDGE_AVX2)
  return _mm256_min_ps(_mm256_max_ps(values, low), high);
#else
  return smaller(larger(values, low), high);
#endif
}

// For magnitudes below 2^22.
inline F32s nearest_integer(F32s values) {
#if defined(WEIGHBRIDGE_AVX512)
  return _mm512_roundscale_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(WEIGHBRIDGE_AVX2)
  return _mm256_round_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(WEIGHBRIDGE_NEON)
  return (F32s)vrndnq_f32((float32x4_t)values);
#else
  return (values + kRounder) - kRounder;
#endif
}

// The codes of kBits bits, with their offset, in the low bits of each lane. Higher bits are zero,
// up to bit 21.
template <int kBits>
U32s offset_codes(F32s quotients) {
  constexpr float kOffset = 1 << (kBits - 1);
  return (U32s)(clamp(quotients, broadcast(-kOffset), broadcast(kOffset - 1)) +
                (kRounder + kOffset));
}

// 2 * kLanes consecutive values, with the two neighbours that share a byte or two in one lane.
struct Pairs {
  F32s even;
  F32s odd;
};

template <class Format>
Pairs load_pairs(const Byte* elements, size_t index) {
  if constexpr (__is_same(Format, BF16)) {
    const U32s words = read<U32s>(elements + index * Format::kBytes);
    return {(F32s)(words << 16), (F32s)(words & 0xFFFF0000)};
  } else {
    const F32s low = load<Format>(elements, index, kLanes);
    const F32s high = load<Format>(elements, index + kLanes, kLanes);
    return {every_other<0>(low, high), every_other<1>(low, high)};
  }
}

// Scales as `format` holds them, positive and finite. See weighbridge_kernels.fp8.scales_for.
inline F32s stored_scales(F32s exact, FloatFormat format) {
  if (format == FloatFormat::f16) {
    const F32s bounded = clamp(exact, broadcast(0x1p-24f), broadcast(65504));
    const F32s rounded = F16::decode(F16::encode(bounded));
    // Subnormals are coarse: rounding down to one would clip the largest values.
    return (rounded < bounded) & (bounded < 0x1p-14f) ? rounded + 0x1p-24f : rounded;
  }
  const F32s bounded = larger(exact, broadcast(0x1p-126f));
  if (format == FloatFormat::f32) return bounded;
  const U32s bits = (U32s)bounded;
  return (F32s)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

// The scales that put `reach` at `limit` steps, or NaN if it is not finite.
inline F32s plain_scales(F32s reach, float limit, FloatFormat format) {
  const F32s scales = reach == 0 ? broadcast(0x1p-23f) : stored_scales(reach / limit, format);
  return magnitude_bits(reach) < kInfinityBits ? scales : broadcast(__builtin_nanf(""));
}

inline void store_scales(FloatOutput output, size_t index, size_t lanes, F32s scales) {
  with_format(output.format,
              [=]<class Format>(Format) { store<Format>(output.data, index, lanes, scales); });
}

}  // namespace
}  // namespace weighbridge
