#pragma once

#include "matrix.h"

namespace weighbridge {

constexpr size_t kNvfp4Block = 16;
constexpr size_t kMxfp4Block = 32;

// Two E2M1 codes a byte, the even column in the low nibble. Rows hold whole blocks.
struct Fp4Matrix {
  const Byte* codes;
  const Byte* scales;   // one byte per block
  const Byte* factors;  // float32 [256]: what each scale byte multiplies its codes by
  Shape shape;          // in elements
  size_t block;
};

struct Fp4Kernels {
  // scales: E4M3.
  void (*quantize_nvfp4)(FloatMatrix values, float global_scale, bool search, Byte* codes,
                         Byte* scales);
  // scales: E8M0.
  void (*quantize_mxfp4)(FloatMatrix values, Byte* codes, Byte* scales);
  void (*dequantize)(Fp4Matrix stored, FloatOutput values);
  // sums: float64 [rows, 3].
  void (*row_errors)(FloatMatrix reference, Fp4Matrix stored, Byte* sums);
};

}  // namespace weighbridge
