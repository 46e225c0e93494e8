#pragma once

#include "matrix.h"

namespace weighbridge {

struct GgmlRows {
  const Byte* blocks;  // little-endian, at any alignment
  size_t rows;
  size_t blocks_per_row;
  const Byte* grid;        // int8; the code book of an IQ1, IQ2 or IQ3 type
  const Byte* row_scales;  // float32, one per row
};

struct GgmlDecoder {
  const char* name;
  size_t block_elements;
  size_t block_bytes;
  size_t grid_bytes;
  void (*decode)(GgmlRows rows, FloatOutput output);
};

struct GgmlKernels {
  const GgmlDecoder* decoders;
  size_t count;
};

}  // namespace weighbridge
