// FP8 E4M3FN as a Format for load and store: bias 7, no infinity, and NaN at 0x7F and 0xFF.
#pragma once

#include "simd/floats.h"

namespace weighbridge {
namespace {

struct E4M3 {
  using Packed = U8s;
  static constexpr size_t kBytes = 1;

  // Moved into a float16 (s0ee eemm m000 0000), a code reads as its value / 256, subnormals too.
  // Sign extension leaves a copy of the sign in bit 14. Adding one to the mantissa flips that bit
  // only for NaN, so the XOR sets it for NaN (a float16 NaN) and clears it for all other codes.
  static F32s decode(U8s codes) {
    const U16s shifted = sign_extend(codes) << 7;
    return F16::decode(shifted ^ ((shifted + 0x0080) & 0x4000)) * 256.0f;
  }

  // Clamps to 448 and rounds to nearest even.
  static U8s encode(F32s values) {
    constexpr int32_t kBitsOf448 = 0x43E00000;
    const U32s fields = round_magnitude<3, -6>(smaller(magnitude_bits(values), splat(kBitsOf448)));
    const U32s codes = fields | ((U32s)values >> 24 & 0x80);
    return low_bytes(values == values ? codes : (U32s)splat(0x7F));
  }
};

}  // namespace
}  // namespace weighbridge
