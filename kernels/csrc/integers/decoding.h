#pragma once

#include "integers/rounding.h"
#include "integers/table.h"

namespace weighbridge {
namespace {

// The kLanes codes that start at a byte, in the low bits of each lane. Higher bits are dirty.
template <int kBits>
U32s spread_codes(const Byte* source) {
  if constexpr (kBits == 8) {
#if defined(WEIGHBRIDGE_AVX512)
    return (U32s)_mm512_cvtepu8_epi32(read<__m128i>(source));
#elif defined(WEIGHBRIDGE_AVX2)
    return (U32s)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(source)));
#else
    return zero_extend(sign_extend(read<U8s>(source)));
#endif
  } else {
    const U32s lanes = lane_numbers();
#if defined(WEIGHBRIDGE_AVX512)
    const __m512i both = _mm512_set1_epi64(read<int64_t>(source));
    const U32s words = (U32s)_mm512_permutexvar_epi32((__m512i)(lanes / 8), both);
#else
    uint32_t word = 0;
    __builtin_memcpy(&word, source, kLanes / 2);
    const U32s words = U32s{} + word;
#endif
    return words >> (lanes % 8 * 4);
  }
}

// The same for fewer codes, or for those that start within a byte.
template <int kBits>
U32s gather_codes(const Byte* row, size_t column, size_t lanes) {
  uint32_t codes[kLanes] = {};
#pragma GCC unroll 1
  for (size_t lane = 0; lane < lanes; ++lane) {
    const size_t bit = (column + lane) * kBits;
    codes[lane] = row[bit / 8] >> bit % 8;
  }
  return read<U32s>(reinterpret_cast<const Byte*>(codes));
}

// Calls visit(index, lanes, values) for each vector of a row. Lanes beyond `lanes` hold zeros.
// kGroup is the group size if rows hold whole groups of that many, and otherwise 0.
template <int kBits, size_t kGroup, class Visit>
void for_each_decoded_vector(IntegerMatrix stored, size_t row, Visit visit) {
  constexpr uint32_t kMiddle = 1 << (kBits - 1);
  // Set into the mantissa of 2^23, a code reads as 2^23 + code. A signed one gains the offset too.
  const uint32_t marks = power_of_two_bits(23) | (stored.is_signed ? kMiddle : 0);
  const Byte* codes = stored.codes + row * stored.row_bytes;
  const size_t cols = stored.shape.cols, size = kGroup ? kGroup : stored.groups.size.cols;
  size_t group = row * stored.groups.grid.cols;
  for (size_t begin = 0; begin < cols; begin += size, ++group) {
    const float scale = read<float>(stored.scales + group * sizeof(float));
    const F32s zero = (F32s)splat(power_of_two_bits(23) |
                                  (stored.zeros ? stored.zeros[group] : kMiddle));
    const auto decode = [=](U32s lanes) {
      return ((F32s)((lanes & (2 * kMiddle - 1)) ^ marks) - zero) * scale;
    };
    const size_t count = kGroup ? kGroup : smaller(size, cols - begin);
    size_t done = 0;
    if (kGroup || begin * kBits % 8 == 0) {
      const Byte* source = codes + begin / (8 / kBits);
#pragma GCC unroll 4
      for (; done + kLanes <= count; done += kLanes, source += kLanes * kBits / 8) {
        visit(row * cols + begin + done, kLanes, decode(spread_codes<kBits>(source)));
      }
    }
    for (; done < count; done += kLanes) {
      const size_t lanes = smaller(kLanes, count - done);
      const F32s values = decode(gather_codes<kBits>(codes, begin + done, lanes));
      visit(row * cols + begin + done, lanes, lane_numbers() < uint32_t(lanes) ? values : F32s{});
    }
  }
}

// Calls work(walk), where walk(row, visit) is the fastest for_each_decoded_vector that fits.
template <class Work>
void with_decoder(IntegerMatrix stored, Work work) {
  const auto use = [=]<int kBits, size_t kGroup>() {
    work([=](size_t row, auto visit) {
      for_each_decoded_vector<kBits, kGroup>(stored, row, visit);
    });
  };
  const size_t size = stored.groups.size.cols;
  if (stored.bits == 8) return use.template operator()<8, 0>();
  if (size == 32 && stored.shape.cols % 32 == 0) return use.template operator()<4, 32>();
  use.template operator()<4, 0>();
}

}  // namespace
}  // namespace weighbridge
