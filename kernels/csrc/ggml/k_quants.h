// Blocks of 256 whose runs have small integer scales of their own, under one float16 scale.
#pragma once

#include "ggml/uniform.h"

namespace weighbridge {
namespace {

// Sixteen signed bytes, each times `scale`.
struct RunScales {
  float of[16];

  RunScales(Codes codes, float scale) {
    unrolled<16 / kLanes>([&](size_t part) {
      write(reinterpret_cast<Byte*>(of + part * kLanes), as_floats(codes, part * kLanes) * scale);
    });
    // Keeps them in memory: a broadcast from there is free, and one from a lane is a shuffle.
    asm("" : "+m"(of));
  }
};

// Run `run` of 256 single bits: 32 bytes, with 32 elements at each shift.
inline Codes one_bit_run(const Byte* bits, size_t run) {
  return fields_at(bits + run % 2 * 16, run / 2, 1);
}

// 16 bytes of scale (low nibble) and minimum; codes of 2 bits; scale; scale of the minima.
struct Q2_K : Block<256, 84> {
  static void decode(const Byte* block, const Byte*, auto out) {
    const RunScales scales(nibbles_at(block, 0), half_at(block + 80));
    const RunScales offsets(nibbles_at(block, 1), -half_at(block + 82));
    unrolled<16>([&](size_t run) {
      out(16 * run, two_bit_run(block + 16, run), scales.of[run], offsets.of[run]);
    });
  }
};

// Third bits; low 2 bits; the low nibbles of 16 scales, then their top 2 bits; scale.
struct Q3_K : Block<256, 110> {
  static void decode(const Byte* block, const Byte*, auto out) {
    const uint64_t low = read<uint64_t>(block + 96), top = read<uint32_t>(block + 104);
    const uint64_t tops = top | top >> 2 << 32;
    const Codes six_bits =
        ((Codes)CodeWords{low, low >> 4} & 15) | ((Codes)CodeWords{tops, tops >> 4} & 3) << 4;
    const RunScales scales(six_bits - 32, half_at(block + 108));
    unrolled<16>([&](size_t run) {
      const Codes codes = two_bit_run(block + 32, run) | one_bit_run(block, run) << 2;
      out(16 * run, codes - 4, scales.of[run]);
    });
  }
};

// Scale; scale of the minima; 8 scales and 8 minima of 6 bits; fifth bits if kBits is 5; nibbles.
template <int kBits>
struct NibbleSuperBlock : Block<256, 144 + 32 * (kBits - 4)> {
  // The first four values are the low 6 bits of `first`. Its top 2 bits extend the other four.
  static Codes six_bit_values(uint32_t first, uint32_t nibbles) {
    const uint64_t last = (nibbles & 0x0F0F0F0F) | (first >> 2 & 0x30303030);
    return (Codes)CodeWords{(first & 0x3F3F3F3F) | last << 32, 0};
  }

  static void decode(const Byte* block, const Byte*, auto out) {
    const uint32_t shared = read<uint32_t>(block + 12);
    const RunScales scales(six_bit_values(read<uint32_t>(block + 4), shared), half_at(block));
    const RunScales offsets(six_bit_values(read<uint32_t>(block + 8), shared >> 4),
                            -half_at(block + 2));
    const Byte* nibbles = block + 16 + 32 * (kBits - 4);
    unrolled<16>([&](size_t run) {
      Codes codes = nibbles_at(nibbles + run / 4 * 32 + run % 2 * 16, run / 2 % 2);
      if constexpr (kBits == 5) codes |= one_bit_run(block + 16, run) << 4;
      out(16 * run, codes, scales.of[run / 2], offsets.of[run / 2]);
    });
  }
};

// Nibbles; top 2 bits; 16 signed scales; scale.
struct Q6_K : Block<256, 210> {
  static void decode(const Byte* block, const Byte*, auto out) {
    const RunScales scales(read<Codes>(block + 192), half_at(block + 208));
    unrolled<16>([&](size_t run) {
      const Codes low = nibbles_at(block + run / 8 * 64 + run % 4 * 16, run / 4 % 2);
      out(16 * run, (low | two_bit_run(block + 128, run) << 4) - 32, scales.of[run]);
    });
  }
};

}  // namespace
}  // namespace weighbridge
