// kLanes consecutive blocks, turned so that each lane holds one block. Work on a block then needs
// no step across lanes, and its sums have one order, and so one result, at every vector width.
#pragma once

#include "simd/floats.h"

namespace weighbridge {
namespace {

// Lanes kFirst, kFirst + 2, ... of two vectors laid end to end.
template <int kFirst, int... kPicked>
F32s every_other(F32s low, F32s high) {
  if constexpr (sizeof...(kPicked) == kLanes) {
    return __builtin_shufflevector(low, high, kPicked...);
  } else {
    return every_other<kFirst + 2, kPicked..., kFirst>(low, high);
  }
}

template <size_t kBlock>
struct BlockColumns {
  F32s column[kBlock];  // column[i][lane] is element i of block `lane`

  // Lanes beyond `blocks` hold zeros.
  template <class Format>
  static BlockColumns read(const Byte* elements, size_t first_block, size_t blocks) {
    if constexpr (__is_same(Format, BF16)) {
      if (blocks == kLanes) return read_pairs(elements, first_block);
    }
    return read_singly<Format>(elements, first_block, blocks);
  }

  // Two bfloat16 travel as one word, which saves more than half of the shuffles.
  static BlockColumns read_pairs(const Byte* elements, size_t first_block) {
    const auto pairs =
        BlockColumns<kBlock / 2>::template read_singly<F32>(elements, first_block, kLanes);
    BlockColumns turned;
#pragma GCC unroll 16
    for (size_t pair = 0; pair < kBlock / 2; ++pair) {
      turned.column[2 * pair] = (F32s)((U32s)pairs.column[pair] << 16);
      turned.column[2 * pair + 1] = (F32s)((U32s)pairs.column[pair] & 0xFFFF0000);
    }
    return turned;
  }

  template <class Format>
  static BlockColumns read_singly(const Byte* elements, size_t first_block, size_t blocks) {
    BlockColumns turned;
#pragma GCC unroll 32
    for (size_t vector = 0; vector < kBlock; ++vector) {
      const size_t offset = vector * kLanes;
      turned.column[vector] = offset < blocks * kBlock
                                  ? load<Format>(elements, first_block * kBlock + offset, kLanes)
                                  : F32s{};
    }
    // Each pass moves the lowest bit of an element's position to the top.
#pragma GCC unroll 5
    for (size_t moved = 1; moved < kBlock; moved *= 2) turned = turned.evens_then_odds();
    return turned;
  }

  // The bits of each block's largest magnitude, or of a NaN if it has one.
  I32s amax_bits() const {
    I32s largest{};
    for (const F32s& values : column) largest = larger(largest, magnitude_bits(values));
    return largest;
  }

  BlockColumns evens_then_odds() const {
    BlockColumns sorted;
#pragma GCC unroll 16
    for (size_t pair = 0; pair < kBlock / 2; ++pair) {
      sorted.column[pair] = every_other<0>(column[2 * pair], column[2 * pair + 1]);
      sorted.column[kBlock / 2 + pair] = every_other<1>(column[2 * pair], column[2 * pair + 1]);
    }
    return sorted;
  }
};

}  // namespace
}  // namespace weighbridge
