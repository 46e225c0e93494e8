#pragma once

#include "matrix.h"

namespace weighbridge {

struct ErrorKernels {
  // sums: float64 [rows, 3].
  void (*row_errors)(FloatMatrix reference, FloatMatrix candidate, Byte* sums);
};

}  // namespace weighbridge
