#include "rounding/table.h"
#include "simd/exponential.h"

namespace weighbridge {
namespace {

// So many candidates are rounded at once, as each column has to wait for the one before it.
constexpr size_t kTogether = 8;

// Rounds to the nearest of the numbers, by adding one so large that the sum loses the finer bits.
struct Rounder {
  F32s widening, least;

  explicit Rounder(Numbers numbers)
      : widening(splat(1.5f * float(1 << (23 - numbers.mantissa_bits)))),
        least(splat(0x1.8p23f * numbers.smallest_step)) {}

  F32s operator()(F32s values, F32s lowest, F32s highest) const {
    const F32s clamped = smaller(larger(values, lowest), highest);
    const F32s large = larger((F32s)((U32s)clamped & 0x7F800000) * widening, least);
    return clamped + large - large;
  }
};

// A code's step is its value less its zero. It runs from `lowest` to `highest`.
struct Choice {
  F32s scale, inverse, zero, lowest, highest;
};

inline Choice choice_of(F32s scale, F32s zero, Numbers codes) {
  return {scale, 1 / scale, zero, codes.lowest - zero, codes.highest - zero};
}

struct Extremes {
  F32s above, below;  // magnitudes
};

inline Choice candidate(Extremes extremes, float factor, Numbers codes, Numbers scales, bool has_zeros) {
  const auto [above, below] = extremes;
  const F32s sign = scales.lowest < 0 ? (above > below ? splat(-1.0f) : splat(1.0f)) : splat(1.0f);
  F32s exact = larger(above / codes.highest, below / -codes.lowest);
  if (scales.lowest < 0) exact = larger(above, below) / -codes.lowest;
  if (has_zeros) exact = (above + below) / (codes.highest - codes.lowest);
  const F32s size = Rounder(scales)(exact * __builtin_fabsf(factor), splat(scales.smallest_step),
                                    splat(scales.highest));
  if (!has_zeros) return choice_of(size * (factor < 0 ? -sign : sign), F32s{}, codes);
  const F32s middle = (below - above) / (2 * size) + (codes.lowest + codes.highest) / 2;
  return choice_of(size, Rounder(codes)(middle, splat(codes.lowest), splat(codes.highest)), codes);
}

// Rounds the span under each of kTogether choices, and adds up the weighted squared errors.
template <bool kHasFeedback>
void add_losses(Span span, Search search, const Choice* choices, size_t row, size_t lanes,
                F32s* losses) {
  const Rounder nearest(span.codes);
  F32s errors[kHasFeedback ? kMaxSpan : 1][kTogether];
  for (size_t col = 0; col < span.cols; ++col) {
    const F32s value = load<F32>(span.values, col * span.step + row, lanes);
    F32s aims[kTogether];
#pragma GCC unroll 8
    for (size_t each = 0; each < kTogether; ++each) aims[each] = value;
    for (size_t earlier = 0; kHasFeedback && earlier < col; ++earlier) {
      const F32s share = splat(span.feedback[col * span.cols + earlier]);
#pragma GCC unroll 8
      for (size_t each = 0; each < kTogether; ++each) {
        aims[each] = multiply_add(share, errors[earlier][each], aims[each]);
      }
    }
#pragma GCC unroll 8
    for (size_t each = 0; each < kTogether; ++each) {
      const Choice& choice = choices[each];
      const F32s quotient = (search.keeps_nearest ? value : aims[each]) * choice.inverse;
      const F32s rounded = choice.scale * nearest(quotient, choice.lowest, choice.highest);
      const F32s miss = aims[each] - rounded;
      losses[each] = multiply_add(miss * search.importance[col], miss, losses[each]);
      if (kHasFeedback) errors[col][each] = value - rounded;
    }
  }
}

WEIGHBRIDGE_KERNEL void search(Span span, Search search, size_t begin, size_t end, Byte* scales, Byte* zeros) {
  for_each_vector(begin, end, [&](size_t row, size_t lanes) {
    Extremes extremes{};
    for (size_t col = 0; col < span.cols; ++col) {
      const F32s value = load<F32>(span.values, col * span.step + row, lanes);
      extremes = {larger(value, extremes.above), larger(-value, extremes.below)};
    }
    F32s least = splat(__builtin_inff()), best_scale = splat(__builtin_nanf("")), best_zero{};
    for (size_t first = 0; first < search.factor_count; first += kTogether) {
      Choice choices[kTogether];
      F32s losses[kTogether] = {};
      for (size_t each = 0; each < kTogether; ++each) {
        const float factor = search.factors[smaller(first + each, search.factor_count - 1)];
        choices[each] = candidate(extremes, factor, span.codes, search.scales, zeros);
      }
      if (span.feedback) {
        add_losses<true>(span, search, choices, row, lanes, losses);
      } else {
        add_losses<false>(span, search, choices, row, lanes, losses);
      }
      for (size_t each = 0; each < kTogether; ++each) {
        const auto wins = losses[each] < least;
        best_scale = wins ? choices[each].scale : best_scale;
        best_zero = wins ? choices[each].zero : best_zero;
        least = wins ? losses[each] : least;
      }
    }
    store<F32>(scales, row, lanes, best_scale);
    if (zeros) store<F32>(zeros, row, lanes, best_zero);
  });
}

WEIGHBRIDGE_KERNEL void round(Span span, const int64_t* groups, const Byte* scales, const Byte* zeros,
                              size_t begin, size_t end, Byte* steps) {
  const Rounder nearest(span.codes);
  for_each_vector(begin, end, [&](size_t row, size_t lanes) {
    F32s errors[kMaxSpan];
    for (size_t col = 0; col < span.cols; ++col) {
      const size_t place = groups[col] * span.step + row;
      const F32s zero = zeros ? load<F32>(zeros, place, lanes) : F32s{};
      const Choice choice = choice_of(load<F32>(scales, place, lanes), zero, span.codes);
      const F32s value = load<F32>(span.values, col * span.step + row, lanes);
      F32s aim = value;
      for (size_t earlier = 0; span.feedback && earlier < col; ++earlier) {
        aim = multiply_add(splat(span.feedback[col * span.cols + earlier]), errors[earlier], aim);
      }
      const F32s step = nearest(aim * choice.inverse, choice.lowest, choice.highest);
      store<F32>(steps, col * span.step + row, lanes, step);
      if (span.feedback) errors[col] = value - choice.scale * step;
    }
  });
}

}  // namespace

template <>
RoundingKernels compiled_table<RoundingKernels, kCompiledSet>() {
  return {.search = search, .round = round};
}

}  // namespace weighbridge
