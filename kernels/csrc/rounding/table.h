#pragma once

#include "matrix.h"

namespace weighbridge {

// Feedback links at most so many columns.
inline constexpr size_t kMaxSpan = 128;

// A set of binary floating-point numbers. Integers are those whose steps are all the smallest.
struct Numbers {
  int mantissa_bits;
  float smallest_step, lowest, highest;
};

// A span is some columns of a weight, stored column after column: a lane is a row of the weight.
struct Span {
  const Byte* values;
  size_t cols;
  size_t step;  // in elements, from one column to the next, also in scales, zeros and steps
  // Column j is moved by feedback[j][i] times the error of each earlier column i. It may be null.
  const float* feedback;
  Numbers codes;
};

struct Search {
  const float* importance;  // of each column's squared error
  const float* factors;     // each gives a candidate scale
  size_t factor_count;
  Numbers scales;
  bool keeps_nearest;  // feedback counts in the loss, but moves no code
};

// Both kernels do the rows from `begin` to `end`. Zeros are null for symmetric codes.
struct RoundingKernels {
  void (*search)(Span span, Search search, size_t begin, size_t end, Byte* scales, Byte* zeros);
  // `groups` gives each column's row of the scales and the zeros.
  void (*round)(Span span, const int64_t* groups, const Byte* scales, const Byte* zeros,
                size_t begin, size_t end, Byte* steps);
};

}  // namespace weighbridge
