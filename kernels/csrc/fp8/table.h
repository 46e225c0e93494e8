#pragma once

#include "matrix.h"

namespace weighbridge {

struct BlockScales {
  const Byte* data;  // float32, one per block
  Blocks blocks;
};

// Codes are E4M3, in the shape of the values.
struct Fp8Kernels {
  void (*quantize)(FloatMatrix values, BlockScales scales, Byte* codes);
  // scales: float32, one per row.
  void (*quantize_rows)(FloatMatrix values, float limit, Byte* codes, Byte* scales);
  void (*dequantize)(const Byte* codes, Shape shape, BlockScales scales, FloatOutput values);
  // sums: float64 [rows, 3].
  void (*row_errors)(FloatMatrix reference, const Byte* codes, BlockScales scales, Byte* sums);
};

}  // namespace weighbridge
