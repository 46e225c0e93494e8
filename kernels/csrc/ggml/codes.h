// What all ggml block types come down to: runs of 16 small integers, each with a scale.
//
// A type has kElements, kBytes and decode(block, grid, out), which calls out(index, codes, scale)
// or out(index, codes, scale, offset) for every run. Scales are formed in ggml's order of
// operations, so that the results have its bits.
#pragma once

#include "simd/floats.h"

namespace weighbridge {
namespace {

// Arithmetic wraps, and the result is read as signed.
using Codes = uint8_t __attribute__((vector_size(16)));
using CodeWords = uint64_t __attribute__((vector_size(16)));

template <size_t kBlockElements, size_t kBlockBytes, size_t kBytesOfGrid = 0>
struct Block {
  static constexpr size_t kElements = kBlockElements;
  static constexpr size_t kBytes = kBlockBytes;
  static constexpr size_t kGridBytes = kBytesOfGrid;
};

// Calls visit(0) ... visit(kCount - 1), unrolled so that shifts and offsets become constants.
template <size_t kCount, class Visit>
void unrolled(Visit visit) {
#if !defined(WEIGHBRIDGE_BASELINE)  // There it gains a quarter, and adds half to the build's time.
#pragma GCC unroll 16
#endif
  for (size_t index = 0; index < kCount; ++index) visit(index);
}

inline float from_half(uint16_t bits) {
#if defined(WEIGHBRIDGE_AVX2) || defined(WEIGHBRIDGE_AVX512)
  return _cvtsh_ss(bits);
#else
  return F16::decode(U16s{bits})[0];
#endif
}

inline float half_at(const Byte* source) { return from_half(read<uint16_t>(source)); }

// `width` bits of each of 16 bytes, from bit `shift` up.
inline Codes fields_at(const Byte* source, size_t shift, size_t width) {
  return read<Codes>(source) >> shift & static_cast<uint8_t>((1 << width) - 1);
}

inline Codes nibbles_at(const Byte* source, size_t high) { return fields_at(source, 4 * high, 4); }

inline Codes look_up(Codes table, Codes indices) {
#if defined(WEIGHBRIDGE_AVX2) || defined(WEIGHBRIDGE_AVX512)
  return (Codes)_mm_shuffle_epi8((__m128i)table, (__m128i)indices);
#elif defined(WEIGHBRIDGE_NEON)
  return (Codes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
  Codes found{};
  for (int lane = 0; lane < 16; ++lane) found[lane] = table[indices[lane]];
  return found;
#endif
}

// 0xFF in lane i where bit i is set, else 0.
inline Codes bit_mask(uint16_t bits) {
#if defined(WEIGHBRIDGE_AVX512)
  return (Codes)_mm_movm_epi8(bits);
#else
  constexpr uint64_t kEveryByte = 0x0101010101010101, kOwnBit = 0x8040201008040201;
  const CodeWords spread{(bits & 0xFF) * kEveryByte, (bits >> 8) * kEveryByte};
  return (Codes)((Codes)(spread & kOwnBit) != 0);
#endif
}

// kLanes of the codes, from `first` on.
inline F32s as_floats(Codes codes, [[maybe_unused]] size_t first) {
#if defined(WEIGHBRIDGE_AVX512)
  const I32s wide = (I32s)_mm512_cvtepi8_epi32((__m128i)codes);
#elif defined(WEIGHBRIDGE_AVX2)
  const __m128i all = (__m128i)codes;
  const I32s wide = (I32s)_mm256_cvtepi8_epi32(first ? _mm_unpackhi_epi64(all, all) : all);
#else
  const U8s part = read<U8s>(reinterpret_cast<const Byte*>(&codes) + first);
  const I32s wide = (I32s)(zero_extend(sign_extend(part)) << 16) >> 16;
#endif
  return __builtin_convertvector(wide, F32s);
}

template <class Format>
struct BlockOutput {
  Byte* elements;
  float row_scale;

  void operator()(size_t index, Codes codes, float scale) const {
    put(index, codes, [=](F32s values) { return values * scale; });
  }

  void operator()(size_t index, Codes codes, float scale, float offset) const {
    put(index, codes, [=](F32s values) { return values * scale + offset; });
  }

  template <class Scale>
  void put(size_t index, Codes codes, Scale scale) const {
    unrolled<16 / kLanes>([&](size_t part) {
      const F32s values = scale(as_floats(codes, part * kLanes)) * row_scale;
      store<Format>(elements, index + part * kLanes, kLanes, values);
    });
  }
};

}  // namespace
}  // namespace weighbridge
