// Sums of r^2, (r - c)^2 and r * c over a row of reference values r and candidate values c.
#pragma once

#include "simd/floats.h"

namespace weighbridge {
namespace {

struct ErrorSums {
  double signal;
  double noise;
  double product;
};

template <class Vector>
double sum_of_lanes(Vector lanes) {
  double sum = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
  return sum;
}

// Fused where that is faster. Only the error sums may use it: their last digits are not promised.
inline F32s multiply_add(F32s a, F32s b, F32s c) {
#if defined(WEIGHBRIDGE_AVX2)
  return (F32s)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c);
#else
  return a * b + c;
#endif
}

// Adds in float32, twice as fast as float64, and empties into float64 before rounding builds up.
class FastSums {
 public:
  void add(F32s reference, F32s candidate) {
    const F32s difference = reference - candidate;
    signal_ = multiply_add(reference, reference, signal_);
    noise_ = multiply_add(difference, difference, noise_);
    product_ = multiply_add(reference, candidate, product_);
    differences_ |= (I32s)difference;
    if (++pending_ == kVectorsPerFlush) flush();
  }

  ErrorSums finish() {
    flush();
    return total_;
  }

  // After finish: false if a term may have overflowed, or if terms that underflowed may matter.
  bool stayed_in_range() const {
    int32_t differs = 0;
    for (size_t lane = 0; lane < kLanes; ++lane) differs |= differences_[lane] & 0x7FFFFFFF;
    return in_range(total_.signal) && in_range(__builtin_fabs(total_.product)) &&
           (!differs || in_range(total_.noise));
  }

 private:
  static constexpr size_t kVectorsPerFlush = 128;

  static bool in_range(double sum) { return sum > 1e-25 && sum < 1e35; }

  void flush() {
    total_.signal += sum_of_lanes(signal_);
    total_.noise += sum_of_lanes(noise_);
    total_.product += sum_of_lanes(product_);
    signal_ = noise_ = product_ = F32s{};
    pending_ = 0;
  }

  F32s signal_{}, noise_{}, product_{};
  I32s differences_{};
  size_t pending_ = 0;
  ErrorSums total_{};
};

// The square of any float32 is a normal float64.
class WideSums {
 public:
  void add(F32s reference, F32s candidate) {
    const F64s r = __builtin_convertvector(reference, F64s);
    const F64s c = __builtin_convertvector(candidate, F64s);
    signal_ += r * r;
    noise_ += (r - c) * (r - c);
    product_ += r * c;
  }

  ErrorSums finish() const {
    ErrorSums total{};
    for (size_t lane = 0; lane < kLanes; ++lane) {
      total.signal += signal_[lane];
      total.noise += noise_[lane];
      total.product += product_[lane];
    }
    return total;
  }

 private:
  using F64s = double __attribute__((vector_size(8 * kLanes)));
  F64s signal_{}, noise_{}, product_{};
};

// Writes row `row` of a float64 [rows, 3] array. add_row(sums) must call sums.add(r, c) for every
// vector of the row; it is called a second time for rows beyond float32's range.
template <class AddRow>
void write_error_sums(Byte* output, size_t row, AddRow add_row) {
  FastSums fast;
  add_row(fast);
  ErrorSums sums = fast.finish();
  if (!fast.stayed_in_range()) {
    WideSums wide;
    add_row(wide);
    sums = wide.finish();
  }
  write(output + row * sizeof sums, sums);
}

}  // namespace
}  // namespace weighbridge
