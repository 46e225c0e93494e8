// Multiplies float32 rows by packed panels. Each output is one chain of multiply-adds along the
// depth, so its bits depend neither on the other rows nor on how the work is divided.
#pragma once

#include "products/table.h"
#include "simd/e4m3.h"
#include "simd/exponential.h"
#include "simd/transpose.h"

namespace weighbridge {
namespace {

// A tile's sums, one vector of weights for each of its columns, and an input fill the registers.
constexpr size_t kTileVectors =
    kCompiledSet == InstructionSet::avx512 || kCompiledSet == InstructionSet::neon ? 4 : 2;
constexpr size_t kTileCols = kTileVectors * kLanes;

inline size_t whole_strips(size_t rows) { return (rows + kStripRows - 1) / kStripRows * kStripRows; }

template <class Unit>
void pack_panels(Rows<const Byte*> weight, Shape shape, Byte* panels) {
  const size_t panel_bytes = shape.cols * kPanelRows * sizeof(Unit);
  for (size_t top = 0; top < whole_strips(shape.rows); top += kPanelRows, panels += panel_bytes) {
    const Shape part{top < shape.rows ? smaller(kPanelRows, shape.rows - top) : 0, shape.cols};
    if (part.rows < kPanelRows) __builtin_memset(panels, 0, panel_bytes);
    for (size_t left = 0; left < part.cols; left += kSide<Unit>) {
      for (size_t row = 0; row < part.rows; row += kSide<Unit>) {
        transpose_part<Unit>({weight.data + top * weight.step, weight.step},
                             {panels, kPanelRows * sizeof(Unit)}, row, left, part);
      }
    }
  }
}

// A stretch of the depth of one strip. Its panels are `step` bytes apart.
struct Strip {
  const Byte* data;
  size_t step;
  size_t depth;
  size_t cols;     // how many outputs it gives, which is at most kStripRows
  bool continues;  // the outputs hold the sums over the depth before
  const Byte* scales;
};

// Reads a vector of weights, of which the first belongs to the strip's output `col`.
template <class Format>
F32s load_weights(const Byte* weights, const Strip& strip, size_t col) {
  const F32s values = load<Format>(weights, 0, kLanes);
  if constexpr (Format::kBytes == E4M3::kBytes) return values * load<F32>(strip.scales, col, kLanes);
  return values;
}

// Each lane holds two bfloat16, and one instruction adds both of their products.
struct Pairs : F32 {};

template <class Format>
F32s add_products(Format, const Byte* input, F32s weights, F32s sums) {
  return multiply_add(splat(read<float>(input)), weights, sums);
}

#if defined(WEIGHBRIDGE_AVX512)
// An intrinsic would need a flag, with which the compiler could use the extension anywhere.
inline F32s add_products(Pairs, const Byte* input, F32s weights, F32s sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(splat(read<int32_t>(input))));
  return sums;
}
#endif

template <class Format, size_t kRows>
__attribute__((noinline)) WEIGHBRIDGE_KERNEL void multiply_tile(Inputs inputs, const Strip& strip,
                                                                size_t left, Outputs outputs) {
  constexpr size_t kLine = kPanelRows * Format::kBytes;
  const Byte* weights[kTileVectors];
  size_t lanes[kTileVectors];
  F32s sums[kRows][kTileVectors];
#pragma GCC unroll 4
  for (size_t vector = 0; vector < kTileVectors; ++vector) {
    const size_t col = left + vector * kLanes;
    weights[vector] = strip.data + col / kPanelRows * strip.step + col % kPanelRows * Format::kBytes;
    lanes[vector] = col < strip.cols ? smaller(kLanes, strip.cols - col) : 0;
#pragma GCC unroll 6
    for (size_t row = 0; row < kRows; ++row) {
      const Byte* earlier = outputs.data + row * outputs.step;
      sums[row][vector] = strip.continues ? load<F32>(earlier, col, lanes[vector]) : F32s{};
      __builtin_prefetch(earlier + col * sizeof(float), 1);
    }
  }
  for (size_t index = 0; index < strip.depth; ++index) {
    F32s line[kTileVectors];
#pragma GCC unroll 4
    for (size_t vector = 0; vector < kTileVectors; ++vector) {
      line[vector] = load_weights<Format>(weights[vector] + index * kLine, strip, left + vector * kLanes);
    }
#pragma GCC unroll 6
    for (size_t row = 0; row < kRows; ++row) {
      const Byte* input = inputs.data + row * inputs.step + index * sizeof(float);
#pragma GCC unroll 4
      for (size_t vector = 0; vector < kTileVectors; ++vector) {
        sums[row][vector] = add_products(Format{}, input, line[vector], sums[row][vector]);
      }
    }
  }
#pragma GCC unroll 6
  for (size_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (size_t vector = 0; vector < kTileVectors; ++vector) {
      Byte* target = outputs.data + row * outputs.step + (left + vector * kLanes) * sizeof(float);
      if (lanes[vector] == kLanes) {
        write(target, sums[row][vector]);
      } else {
        store<F32>(target, 0, lanes[vector], sums[row][vector]);
      }
    }
  }
}

template <class Format, size_t kRows = kTileRows>
void multiply_strip(Inputs inputs, size_t rows, const Strip& strip, Outputs outputs) {
  for (; rows >= kRows; rows -= kRows) {
    for (size_t left = 0; left < strip.cols; left += kTileCols) {
      multiply_tile<Format, kRows>(inputs, strip, left, outputs);
    }
    inputs.data += kRows * inputs.step;
    outputs.data += kRows * outputs.step;
  }
  if constexpr (kRows > 1) multiply_strip<Format, kRows - 1>(inputs, rows, strip, outputs);
}

}  // namespace
}  // namespace weighbridge
