#pragma once

#include "matrix.h"

namespace weighbridge {

// Codes of 4 or 8 bits. Of two in a byte, the even column has the low nibble.
struct IntegerMatrix {
  const Byte* codes;
  size_t row_bytes;    // may be more than a row's codes need
  size_t bits;
  bool is_signed;      // in two's complement, and then without zeros
  const Byte* scales;  // float32, one per group
  const Byte* zeros;   // one byte per group, or null for the middle of the range
  Shape shape;         // in elements
  Blocks groups;       // each is one row high
};

struct IntegerKernels {
  // group_size: 32, 64 or 128, and rows hold whole groups. zeros: null if symmetric.
  void (*quantize_int4)(FloatMatrix values, size_t group_size, bool search, Byte* codes,
                        FloatOutput scales, Byte* zeros);
  // scales: one a row.
  void (*quantize_int8)(FloatMatrix values, bool is_signed, Byte* codes, FloatOutput scales);
  void (*dequantize)(IntegerMatrix stored, FloatOutput values);
  // sums: float64 [rows, 3].
  void (*row_errors)(FloatMatrix reference, IntegerMatrix stored, Byte* sums);
};

}  // namespace weighbridge
