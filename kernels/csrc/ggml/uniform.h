// Types with one scale per block and evenly spaced levels. Each comment lists a block's fields.
#pragma once

#include "ggml/codes.h"

namespace weighbridge {
namespace {

// Scale; 128 signs.
struct Q1_0 : Block<128, 18> {
  static void decode(const Byte* block, const Byte*, auto out) {
    const float scale = half_at(block);
    unrolled<8>([&](size_t run) {
      out(16 * run, ~bit_mask(read<uint16_t>(block + 2 + 2 * run)) | 1, scale);
    });
  }
};

// Scale; 64 codes of 2 bits, neighbours in one byte.
struct Q2_0 : Block<64, 18> {
  static void decode(const Byte* block, const Byte*, auto out) {
    using Quads = uint32_t __attribute__((vector_size(16)));
    const float scale = half_at(block);
    unrolled<4>([&](size_t run) {
      const Byte* four = block + 2 + 4 * run;
      const Quads bytes{four[0], four[1], four[2], four[3]};
      out(16 * run, ((Codes)(bytes | bytes << 6 | bytes << 12 | bytes << 18) & 3) - 1, scale);
    });
  }
};

// Scale; an offset if kOffset; 32 fifth bits if kBits is 5; nibbles, the low ones first.
template <int kBits, bool kOffset>
struct NibbleBlock : Block<32, 18 + 2 * kOffset + 4 * (kBits - 4)> {
  static void decode(const Byte* block, const Byte*, auto out) {
    const float scale = half_at(block);
    const Byte* fifth_bits = block + 2 + 2 * kOffset;
    unrolled<2>([&](size_t run) {
      Codes codes = nibbles_at(fifth_bits + 4 * (kBits - 4), run);
      if constexpr (kBits == 5) codes |= bit_mask(read<uint16_t>(fifth_bits + 2 * run)) & 16;
      if constexpr (kOffset) {
        out(16 * run, codes, scale, half_at(block + 2));
      } else {
        out(16 * run, codes - uint8_t{1 << (kBits - 1)}, scale);
      }
    });
  }
};

// Scale; 32 signed bytes.
struct Q8_0 : Block<32, 34> {
  static void decode(const Byte* block, const Byte*, auto out) {
    const float scale = half_at(block);
    unrolled<2>([&](size_t run) { out(16 * run, read<Codes>(block + 2 + 16 * run), scale); });
  }
};

// 48 bytes of five base-3 digits; 4 bytes of four; scale. A byte is a fraction of 256, so
// multiplying by 3^n (and wrapping) brings digit n to the front.
struct TQ1_0 : Block<256, 54> {
  static Codes front_digit(Codes fractions) {
    return (Codes)(fractions < 86) - (Codes)(fractions > 170);
  }

  static void decode(const Byte* block, const Byte*, auto out) {
    const float scale = half_at(block + 52);
    unrolled<3>([&](size_t part) {
      Codes fractions = read<Codes>(block + 16 * part);
      unrolled<5>([&](size_t digit) {
        out(part < 2 ? 32 * digit + 16 * part : 160 + 16 * digit, front_digit(fractions), scale);
        fractions += fractions + fractions;
      });
    });
    const uint64_t twice = read<uint32_t>(block + 48) * uint64_t{0x100000001};
    const Codes powers{1, 1, 1, 1, 3, 3, 3, 3, 9, 9, 9, 9, 27, 27, 27, 27};
    out(240, front_digit((Codes)CodeWords{twice, twice} * powers), scale);
  }
};

// Run `run` of 256 two-bit codes: 32 bytes hold 128 of them, 32 at each shift.
inline Codes two_bit_run(const Byte* codes, size_t run) {
  return fields_at(codes + run / 8 * 32 + run % 2 * 16, run % 8 / 2 * 2, 2);
}

// Codes of 2 bits; scale.
struct TQ2_0 : Block<256, 66> {
  static void decode(const Byte* block, const Byte*, auto out) {
    const float scale = half_at(block + 64);
    unrolled<16>([&](size_t run) { out(16 * run, two_bit_run(block, run) - 1, scale); });
  }
};

}  // namespace
}  // namespace weighbridge
