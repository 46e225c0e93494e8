// Types that store indices into a grid: a code book of 4 or 8 magnitudes an entry.
#pragma once

#include "ggml/codes.h"

namespace weighbridge {
namespace {

// Sixteen values from the entries index_of(0), index_of(1) and so on.
template <class Entry, class IndexOf>
Codes grid_run(const Byte* grid, IndexOf index_of) {
  const auto entry = [&](size_t n) { return read<Entry>(grid + sizeof(Entry) * index_of(n)); };
  if constexpr (sizeof(Entry) == 8) {
    return (Codes)CodeWords{entry(0), entry(1)};
  } else {
    return (Codes)CodeWords{entry(0) | uint64_t{entry(1)} << 32,
                            entry(2) | uint64_t{entry(3)} << 32};
  }
}

inline Codes with_signs(Codes magnitudes, uint32_t signs) {
  const Codes negative = bit_mask(static_cast<uint16_t>(signs));
  return (magnitudes ^ negative) - negative;
}

// Two groups of 7 signs. The eighth of each makes its number of negatives even.
inline uint32_t even_signs(uint32_t first, uint32_t second) {
  const uint32_t signs = (first & 127) | (second & 127) << 8;
  uint32_t parity = signs ^ signs >> 4;
  parity ^= parity >> 2;
  parity ^= parity >> 1;
  return signs | (parity & 0x0101) << 7;
}

inline uint32_t nibble(const Byte* nibbles, size_t index) {
  return nibbles[index / 2] >> index % 2 * 4 & 15;
}

inline float half_steps(float scale, uint32_t steps, float unit) {
  return scale * (0.5f + static_cast<float>(steps)) * unit;
}

inline float odd_steps(float scale, uint32_t steps) {
  return scale * static_cast<float>(2 * steps + 1);
}

// For 32 elements, a word holds four groups of 7 signs and then a scale of 4 bits.
inline uint32_t signs_in_word(uint32_t word, size_t run) {
  return even_signs(word >> run % 2 * 14, word >> (run % 2 * 14 + 7));
}

// Scale; for each 32 elements, 4 indices and a word of signs and scale.
struct IQ2_XXS : Block<256, 66, 256 * 8> {
  static void decode(const Byte* block, const Byte* grid, auto out) {
    const float scale = half_at(block);
    unrolled<16>([&](size_t run) {
      const Byte* group = block + 2 + run / 2 * 8;
      const uint32_t word = read<uint32_t>(group + 4);
      const Codes codes = grid_run<uint64_t>(grid, [&](size_t n) { return group[run % 2 * 2 + n]; });
      out(16 * run, with_signs(codes, signs_in_word(word, run)),
          half_steps(scale, word >> 28, 0.25f));
    });
  }
};

// Scale; for each 8 elements, an index of 9 bits and 7 signs; 16 scales of 4 bits.
struct IQ2_XS : Block<256, 74, 512 * 8> {
  static void decode(const Byte* block, const Byte* grid, auto out) {
    const float scale = half_at(block);
    unrolled<16>([&](size_t run) {
      const uint32_t pair = read<uint32_t>(block + 2 + 4 * run);
      const Codes codes = grid_run<uint64_t>(grid, [&](size_t n) { return pair >> 16 * n & 511; });
      out(16 * run, with_signs(codes, even_signs(pair >> 9, pair >> 25)),
          half_steps(scale, nibble(block + 66, run), 0.25f));
    });
  }
};

// Scale; the low bytes of 32 indices; 256 signs; the indices' top 2 bits; 16 scales of 4 bits.
struct IQ2_S : Block<256, 82, 1024 * 8> {
  static void decode(const Byte* block, const Byte* grid, auto out) {
    const float scale = half_at(block);
    unrolled<16>([&](size_t run) {
      const Codes codes = grid_run<uint64_t>(grid, [&](size_t n) {
        return block[2 + 2 * run + n] | (nibble(block + 66, run) >> 2 * n & 3) << 8;
      });
      out(16 * run, with_signs(codes, read<uint16_t>(block + 34 + 2 * run)),
          half_steps(scale, nibble(block + 74, run), 0.25f));
    });
  }
};

// Scale; 64 indices; 8 words of signs and scale.
struct IQ3_XXS : Block<256, 98, 256 * 4> {
  static void decode(const Byte* block, const Byte* grid, auto out) {
    const float scale = half_at(block);
    unrolled<16>([&](size_t run) {
      const uint32_t word = read<uint32_t>(block + 66 + run / 2 * 4);
      const Codes codes = grid_run<uint32_t>(grid, [&](size_t n) { return block[2 + 4 * run + n]; });
      out(16 * run, with_signs(codes, signs_in_word(word, run)),
          half_steps(scale, word >> 28, 0.5f));
    });
  }
};

// Scale; the low bytes of 64 indices; their ninth bits; 256 signs; 8 scales of 4 bits.
struct IQ3_S : Block<256, 110, 512 * 4> {
  static void decode(const Byte* block, const Byte* grid, auto out) {
    const float scale = half_at(block);
    unrolled<16>([&](size_t run) {
      const Codes codes = grid_run<uint32_t>(grid, [&](size_t n) {
        return block[2 + 4 * run + n] | (nibble(block + 66, run) >> n & 1) << 8;
      });
      out(16 * run, with_signs(codes, read<uint16_t>(block + 74 + 2 * run)),
          odd_steps(scale, nibble(block + 106, run / 2)));
    });
  }
};

// The IQ1 grid holds -1, 0 and 1, and each entry is shifted up or down by 1/8. In eighths, that
// is an integer again.
inline Codes in_eighths(Codes ternary, uint32_t first_is_down, uint32_t second_is_down) {
  const Codes down = (Codes)CodeWords{-uint64_t{first_is_down}, -uint64_t{second_is_down}};
  return (ternary << 3) + (down | 1);
}

// Scale; the low bytes of 32 indices; for each four, their top 3 bits, a scale and a shift.
struct IQ1_S : Block<256, 50, 2048 * 8> {
  static void decode(const Byte* block, const Byte* grid, auto out) {
    const float scale = half_at(block) * 0.125f;
    unrolled<16>([&](size_t run) {
      const uint32_t word = read<uint16_t>(block + 34 + run / 2 * 2);
      const Codes codes = grid_run<uint64_t>(grid, [&](size_t n) {
        return block[2 + 2 * run + n] | (word >> 3 * (run % 2 * 2 + n) & 7) << 8;
      });
      out(16 * run, in_eighths(codes, word >> 15, word >> 15), odd_steps(scale, word >> 12 & 7));
    });
  }
};

// The low bytes of 32 indices; for each, a nibble of 3 top bits and a shift; 4 words, each of
// four scales of 3 bits and a nibble of the block's scale.
struct IQ1_M : Block<256, 56, 2048 * 8> {
  static void decode(const Byte* block, const Byte* grid, auto out) {
    const uint64_t words = read<uint64_t>(block + 48);
    const uint64_t half = (words >> 12 & 0xF) | (words >> 24 & 0xF0) | (words >> 36 & 0xF00) |
                          (words >> 48 & 0xF000);
    const float scale = from_half(static_cast<uint16_t>(half)) * 0.125f;
    unrolled<16>([&](size_t run) {
      const uint32_t tops = block[32 + run];
      const Codes codes = grid_run<uint64_t>(
          grid, [&](size_t n) { return block[2 * run + n] | (tops >> 4 * n & 7) << 8; });
      out(16 * run, in_eighths(codes, tops >> 3 & 1, tops >> 7),
          odd_steps(scale, words >> (run / 4 * 16 + run % 4 * 3) & 7));
    });
  }
};

}  // namespace
}  // namespace weighbridge
