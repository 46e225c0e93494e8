// FP4 E2M1: bit 3 is the sign, and bits 0 to 2 index 0, 0.5, 1, 1.5, 2, 3, 4, 6.
#pragma once

#include "simd/floats.h"

namespace weighbridge {
namespace {

struct E2M1 {
  static constexpr int32_t kBitsOf6 = 0x40C00000;

  // Clamps to 6 and rounds to nearest even. -0.0 gets code 0, as in ModelOpt.
  static U32s encode(F32s values) {
    const U32s fields = round_magnitude<1, 0>(smaller(magnitude_bits(values), splat(kBitsOf6)));
    return (fields & 7) | ((U32s)(values < 0) & 8);
  }

  // The value of a magnitude's code.
  static F32s nearest(F32s magnitudes) {
    return nearest_magnitude<1, 0>(smaller((I32s)magnitudes, splat(kBitsOf6)));
  }

  // The kLanes codes that start at element `index`, a multiple of kLanes.
  static F32s load(const Byte* packed, size_t index) {
    uint32_t words[2] = {};
    __builtin_memcpy(words, packed + index / 2, kLanes / 2);
    const U32s lanes = lane_numbers();
    const U32s codes = (lanes < 8 ? U32s{} + words[0] : U32s{} + words[1]) >> (lanes % 8 * 4);
    const I32s fields = (I32s)(codes & 7);
    const I32s half = splat(power_of_two_bits(-1));
    const I32s magnitude = fields < 2 ? half & -fields : half + (fields << 22);
    return (F32s)((U32s)magnitude | (codes & 8) << 28);
  }
};

}  // namespace
}  // namespace weighbridge
