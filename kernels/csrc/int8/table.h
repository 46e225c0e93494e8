#pragma once

#include "matrix.h"

namespace weighbridge {

// scales: float32, one a row.
struct Int8Kernels {
  void (*quantize_rows)(FloatMatrix values, Byte* codes, Byte* scales);
  void (*dequantize)(const Byte* codes, Shape shape, const Byte* scales, FloatOutput values);
};

}  // namespace weighbridge
