#pragma once

#include "matrix.h"

namespace weighbridge {

enum class Codes { e4m3, int8, nvfp4, mxfp4 };
enum class ScaleType { float32, bfloat16, e8m0 };

struct ActivationRounding {
  size_t group_size;  // so many values of a row share a scale
  Codes codes;
  ScaleType scale_type;
  float limit;         // a group's largest magnitude is scaled to this
  float largest_code;  // of E4M3
  bool is_static;
  float static_scale;
};

struct ActivationKernels {
  // Both matrices are float32.
  void (*round_rows)(const Byte* values, Shape shape, ActivationRounding rounding, Byte* rounded);
};

}  // namespace weighbridge
