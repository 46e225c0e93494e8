#pragma once

#include "matrix.h"

namespace weighbridge {

struct FloatKernels {
  void (*cast)(FloatMatrix values, FloatOutput output);
  // maxima: float32, one per block.
  void (*amax)(FloatMatrix values, Blocks blocks, Byte* maxima);
};

}  // namespace weighbridge
