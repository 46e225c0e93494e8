// Changes of integer lane width. GCC splits the portable forms into several shuffles, so the
// wider instruction sets name the instruction.
#pragma once

#include "simd/vectors.h"

namespace weighbridge {
namespace {

inline U32s zero_extend(U16s lanes) {
#if defined(WEIGHBRIDGE_AVX512)
  return (U32s)_mm512_cvtepu16_epi32((__m256i)lanes);
#elif defined(WEIGHBRIDGE_AVX2)
  return (U32s)_mm256_cvtepu16_epi32((__m128i)lanes);
#elif defined(WEIGHBRIDGE_NEON)
  return (U32s)vmovl_u16((uint16x4_t)lanes);
#else
  return __builtin_convertvector(lanes, U32s);
#endif
}

inline U16s sign_extend(U8s lanes) {
#if defined(WEIGHBRIDGE_AVX512)
  return (U16s)_mm256_cvtepi8_epi16((__m128i)lanes);
#elif defined(WEIGHBRIDGE_AVX2)
  return (U16s)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((int64_t)lanes));
#elif defined(WEIGHBRIDGE_NEON)
  return (U16s)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32((uint32_t)lanes)));
#else
  return __builtin_convertvector((I8s)lanes, U16s);
#endif
}

inline U16s low_halves(U32s lanes) {
#if defined(WEIGHBRIDGE_AVX2)
  const __m256i halves = (__m256i)(lanes & 0xFFFF);
  return (U16s)_mm_packus_epi32(_mm256_castsi256_si128(halves),
                                _mm256_extracti128_si256(halves, 1));
#else
  return __builtin_convertvector(lanes, U16s);
#endif
}

inline U8s low_bytes(U32s lanes) {
#if defined(WEIGHBRIDGE_AVX512)
  return (U8s)_mm512_cvtepi32_epi8((__m512i)lanes);
#elif defined(WEIGHBRIDGE_AVX2)
  const __m256i gathered = _mm256_shuffle_epi8((__m256i)lanes, _mm256_set1_epi32(0x0C080400));
  return (U8s)_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1)));
#elif defined(WEIGHBRIDGE_NEON)
  const uint8x8_t gathered = vqtbl1_u8((uint8x16_t)lanes, vcreate_u8(0x0C080400));
  return (U8s)vget_lane_u32((uint32x2_t)gathered, 0);
#else
  return __builtin_convertvector(low_halves(lanes), U8s);
#endif
}

}  // namespace
}  // namespace weighbridge
