// Types whose nibbles choose among 16 unevenly spaced levels.
#pragma once

#include "ggml/codes.h"

namespace weighbridge {
namespace {

using Levels = int8_t __attribute__((vector_size(16)));

inline Codes iq4_levels(Codes nibbles) {
  const Levels levels{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  return look_up((Codes)levels, nibbles);
}

// Twice the values of E2M1, so that they are integers. Scales are halved to match.
inline Codes doubled_e2m1(Codes nibbles) {
  const Levels levels{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return look_up((Codes)levels, nibbles);
}

// Scale; nibbles.
struct IQ4_NL : Block<32, 18> {
  static void decode(const Byte* block, const Byte*, auto out) {
    const float scale = half_at(block);
    unrolled<2>([&](size_t run) { out(16 * run, iq4_levels(nibbles_at(block + 2, run)), scale); });
  }
};

// Scale; the top 2 bits of 8 scales; their low nibbles; nibbles.
struct IQ4_XS : Block<256, 136> {
  static void decode(const Byte* block, const Byte*, auto out) {
    const float scale = half_at(block);
    const uint32_t tops = read<uint16_t>(block + 2), lows = read<uint32_t>(block + 4);
    unrolled<8>([&](size_t group) {
      const int own = static_cast<int>((lows >> 4 * group & 15) | (tops >> 2 * group & 3) << 4);
      unrolled<2>([&](size_t run) {
        const Codes codes = iq4_levels(nibbles_at(block + 8 + 16 * group, run));
        out(32 * group + 16 * run, codes, scale * static_cast<float>(own - 32));
      });
    });
  }
};

// An exponent, biased by 127; nibbles.
struct MXFP4 : Block<32, 17> {
  static void decode(const Byte* block, const Byte*, auto out) {
    const uint32_t exponent = block[0];
    const uint32_t halved = exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23;
    unrolled<2>([&](size_t run) {
      out(16 * run, doubled_e2m1(nibbles_at(block + 1, run)), __builtin_bit_cast(float, halved));
    });
  }
};

// Four unsigned E4M3 scales, of which 0x7F means zero; for each, 8 bytes of nibbles.
struct NVFP4 : Block<64, 36> {
  static void decode(const Byte* block, const Byte*, auto out) {
    unrolled<4>([&](size_t run) {
      // Moved into a float16, an E4M3 code reads as its value / 256.
      const uint16_t code = block[run] == 0x7F ? 0 : block[run] & 0x7F;
      const uint64_t bytes = read<uint64_t>(block + 4 + 8 * run);
      const Codes nibbles = (Codes)CodeWords{bytes, bytes >> 4} & 15;
      out(16 * run, doubled_e2m1(nibbles), from_half(static_cast<uint16_t>(code << 7)) * 128.0f);
    });
  }
};

}  // namespace
}  // namespace weighbridge
