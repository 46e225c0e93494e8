// bfloat16, float16 and float32 as Formats for load and store. Encoding rounds to nearest even.
#pragma once

#include "simd/widths.h"

namespace weighbridge {
namespace {

constexpr int32_t kInfinityBits = 0x7F800000;  // also the mask of the exponent

// As integers these sort like the magnitudes, with NaN above infinity.
inline I32s magnitude_bits(F32s values) { return (I32s)values & 0x7FFFFFFF; }

// The float32 bits of 2^exponent.
constexpr int32_t power_of_two_bits(int exponent) { return (127 + exponent) << 23; }

// Rounds finite magnitudes to a narrower float type. Each lane's low 16 bits are that type's
// exponent and mantissa fields; the bits above are left dirty, since callers drop them.
//
// Adding a large power of two makes the FPU do the rounding: choose it so that the sum's last
// place is the narrow type's step, and the sum's mantissa counts steps. With 3 mantissa bits,
// 1.3 + 2^20 has steps of 1/8 and mantissa 10 = 8 (the implicit one) + 2, so the result is 1.25.
// Subnormals share the step of the lowest exponent, and a count of 16 carries into the exponent.
template <int kMantissaBits, int kLowestExponent>
U32s round_magnitude(I32s magnitude) {
  constexpr int kDroppedBits = 23 - kMantissaBits;
  constexpr int32_t kLowest = power_of_two_bits(kLowestExponent);
  const I32s exponent = larger(magnitude & kInfinityBits, splat(kLowest));
  // The change of exponent bias rides in the rounder's mantissa. It is even, so ties are unmoved.
  constexpr int32_t kRebias = -(kLowest >> kDroppedBits) & 0xFFFF;
  const I32s rounder = exponent + ((kDroppedBits << 23) + kRebias);
  return (U32s)((F32s)magnitude + (F32s)rounder) + (U32s)(exponent >> kDroppedBits);
}

// Rounds by the same addition, and gives the value in place of the fields.
template <int kMantissaBits, int kLowestExponent>
F32s nearest_magnitude(I32s magnitude) {
  const I32s exponent = larger(magnitude & kInfinityBits, splat(power_of_two_bits(kLowestExponent)));
  const F32s rounder = (F32s)(exponent + ((23 - kMantissaBits) << 23));
  return ((F32s)magnitude + rounder) - rounder;
}

struct F32 {
  using Packed = F32s;
  using Bits = int32_t;
  static constexpr size_t kBytes = 4;

  static F32s decode(F32s packed) { return packed; }
  static F32s encode(F32s values) { return values; }
};

struct BF16 {
  using Packed = U16s;
  using Bits = int16_t;
  static constexpr size_t kBytes = 2;

  static F32s decode(U16s packed) { return (F32s)(zero_extend(packed) << 16); }

  static U16s encode(F32s values) {
    const U32s bits = (U32s)values;
    const U32s rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    const U32s quiet_nan = bits | 0x00400000;  // rounding could carry a NaN into infinity or zero
    return low_halves((values == values ? rounded : quiet_nan) >> 16);
  }
};

struct F16 {
  using Packed = U16s;
  using Bits = int16_t;
  static constexpr size_t kBytes = 2;

  static F32s decode(U16s packed) {
#if defined(WEIGHBRIDGE_AVX512)
    return (F32s)_mm512_cvtph_ps((__m256i)packed);
#elif defined(WEIGHBRIDGE_AVX2)
    return (F32s)_mm256_cvtph_ps((__m128i)packed);
#elif defined(WEIGHBRIDGE_NEON)
    return (F32s)vcvt_f32_f16((float16x4_t)packed);
#else
    const U32s bits = zero_extend(packed);
    const I32s fields = (I32s)(bits & 0x7FFF);
    const I32s normal = (fields << 13) + power_of_two_bits(-15);
    const I32s subnormal = (I32s)(__builtin_convertvector(fields, F32s) * 0x1p-24f);
    const I32s magnitude = (fields < 0x0400 ? subnormal : normal) |
                           ((fields >= 0x7C00) & kInfinityBits);
    return (F32s)((U32s)magnitude | (bits & 0x8000) << 16);
#endif
  }

  static U16s encode(F32s values) {
#if defined(WEIGHBRIDGE_AVX512)
    return (U16s)_mm512_cvtps_ph((__m512)values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(WEIGHBRIDGE_AVX2)
    return (U16s)_mm256_cvtps_ph((__m256)values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(WEIGHBRIDGE_NEON)
    return (U16s)vcvt_f16_f32((float32x4_t)values);
#else
    // 2^16 encodes as infinity.
    const I32s capped = smaller(magnitude_bits(values), splat(power_of_two_bits(16)));
    const U32s nan = (U32s)(values != values) & 0x0200;
    return low_halves(round_magnitude<10, -14>(capped) | nan | ((U32s)values >> 16 & 0x8000));
#endif
  }
};

// Turns a run-time format into a type: with_format(format, [&]<class Format>(Format) { ... }).
template <class Visit>
void with_format(FloatFormat format, Visit visit) {
  switch (format) {
    case FloatFormat::bf16:
      return visit(BF16{});
    case FloatFormat::f16:
      return visit(F16{});
    case FloatFormat::f32:
      return visit(F32{});
  }
}

// The largest magnitude in [begin, end), or NaN if there is one. It compares the stored bits,
// in a loop simple enough for every compiler to vectorise at the elements' own width.
template <class Format>
float largest_magnitude(const Byte* elements, size_t begin, size_t end) {
  using Bits = typename Format::Bits;
  constexpr Bits kWithoutSign = (1u << (8 * Format::kBytes - 1)) - 1;
  Bits largest = 0;
  for (size_t index = begin; index < end; ++index) {
    largest = larger<Bits>(largest, read<Bits>(elements + index * Format::kBytes) & kWithoutSign);
  }
  return load<Format>(reinterpret_cast<const Byte*>(&largest), 0, 1)[0];
}

}  // namespace
}  // namespace weighbridge
