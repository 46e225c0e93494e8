// bfloat16 to E4M3 with no division. Under one scale, the code is a staircase over a value's bits
// that repeats with each power of two. Its eight edges are found once, by dividing; after that a
// value is only compared with them, in lanes of one byte.
#pragma once

#include "simd/e4m3.h"

namespace weighbridge {
namespace {

#if defined(WEIGHBRIDGE_AVX2) || defined(WEIGHBRIDGE_AVX512)
#define WEIGHBRIDGE_WIDE_STEPS
constexpr size_t kStepLanes = 32;
#else
constexpr size_t kStepLanes = 16;
#endif

using StepBytes = int8_t __attribute__((vector_size(kStepLanes)));
using StepHalves = uint16_t __attribute__((vector_size(kStepLanes)));

// `narrow` makes bytes of lanes below 128, and `signs_of` bytes with each lane's top bit and no
// other. Both may leave them in an order of the instruction set's own, which `in_order` undoes.
#if defined(WEIGHBRIDGE_WIDE_STEPS)
inline StepBytes narrow(StepHalves low, StepHalves high) {
  return (StepBytes)_mm256_packs_epi16((__m256i)low, (__m256i)high);
}

inline StepBytes signs_of(StepHalves low, StepHalves high) { return narrow(low, high) & -0x80; }

inline StepBytes in_order(StepBytes lanes) {
  return (StepBytes)_mm256_permute4x64_epi64((__m256i)lanes, 0b11011000);
}

inline bool any_above(StepHalves lanes, uint16_t limit) {
  const __m256i excess = _mm256_subs_epu16((__m256i)lanes, _mm256_set1_epi16(limit));
  return !_mm256_testz_si256(excess, excess);
}
#else
inline StepBytes narrow(StepHalves low, StepHalves high) {
  return __builtin_shufflevector((StepBytes)low, (StepBytes)high, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18,
                                 20, 22, 24, 26, 28, 30);
}

inline StepBytes signs_of(StepHalves low, StepHalves high) {
  return narrow(low >> 8, high >> 8) & -0x80;
}

inline StepBytes in_order(StepBytes lanes) { return lanes; }

inline bool any_above(StepHalves lanes, uint16_t limit) {
  using Words = uint64_t __attribute__((vector_size(kStepLanes)));
  const Words above = (Words)(lanes > limit);
  return above[0] | above[1];
}
#endif

class Bf16Steps {
 public:
  Bf16Steps() = default;

  // Every edge must be a normal bfloat16, up to 464 times the scale.
  static bool can_take(float scale) { return scale >= 0x1p-110f && scale <= 0x1p110f; }

  explicit Bf16Steps(float scale) {
    int32_t edges[2 * kSteps];
    for (size_t first = 0; first < kSteps; first += kLanes) {
      const I32s step = (I32s)lane_numbers() + static_cast<int32_t>(first);
      const F32s midpoint = __builtin_convertvector(17 + 2 * step, F32s) * 0x1p-10f;
      const auto falls_short = [=](I32s bits) {
        const F32s quotient = (F32s)(bits << 16) / scale;
        // A tie goes to the even code.
        return (quotient < midpoint) | ((quotient == midpoint) & (((kFirstCode + step) & 1) != 0));
      };
      // The edge is the truncated product, or one of the next two values. True is -1.
      const I32s truncated = (I32s)(midpoint * scale) >> 16;
      write(reinterpret_cast<Byte*>(edges + first),
            truncated - falls_short(truncated) - falls_short(truncated + 1));
    }
    first_ = edges[0];
    for (size_t step = 1; step < kSteps; ++step) before_edge_[step - 1] = edges[step] - first_ - 1;
    constexpr int kToNan = 0x7F - kFirstCode;
    reach_ = kToNan / kSteps * 128 + before_edge_[kToNan % kSteps - 1];
  }

  // Encodes kStepLanes values, unless one is too small, too large or NaN.
  bool encode(const Byte* values, Byte* codes) const {
    const StepHalves low = read<StepHalves>(values), high = read<StepHalves>(values + kStepLanes);
    const StepHalves low_distance = (low & 0x7FFF) - first_;
    const StepHalves high_distance = (high & 0x7FFF) - first_;
    if (any_above(larger(low_distance, high_distance), reach_)) return false;
    const StepBytes powers = narrow(low_distance >> 7, high_distance >> 7);
    const StepBytes fractions = narrow(low_distance & 0x7F, high_distance & 0x7F);
    StepBytes steps = (StepBytes)((StepHalves)powers << 3) + kFirstCode;
    for (const int8_t before_edge : before_edge_) steps -= fractions > before_edge;
    write(codes, in_order(steps | signs_of(low, high)));
    return true;
  }

 private:
  static constexpr size_t kSteps = 8;
  // The lowest code whose edge lies among E4M3's normal numbers, where the staircase is regular.
  static constexpr int8_t kFirstCode = 9;

  uint16_t first_;  // the bits of the least magnitude that gets kFirstCode
  uint16_t reach_;  // how far beyond it the magnitudes that need no clamping go
  int8_t before_edge_[kSteps - 1];
};

}  // namespace
}  // namespace weighbridge
