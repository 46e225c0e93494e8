// Reductions by halving: element i meets element i + n / 2, then i + n / 4, and so on. That order
// is the same at every vector width, and so are sums of floats.
#pragma once

#include "simd/vectors.h"

namespace weighbridge {
namespace {

// Combines term(0) to term(kCount - 1), lane by lane.
template <size_t kCount, size_t kStride = 1, class Term, class Combine>
auto fold_vectors(Term term, Combine combine, size_t first = 0) {
  if constexpr (kStride == kCount) {
    return term(first);
  } else {
    return combine(fold_vectors<kCount, 2 * kStride>(term, combine, first),
                   fold_vectors<kCount, 2 * kStride>(term, combine, first + kStride));
  }
}

// Of every 2 * kRun lanes: the first or the second kRun of `a`, and then those of `b`.
template <int kRun, int kSecond, int... kPicked, class Vector>
Vector alternate_runs(Vector a, Vector b) {
  constexpr int kLane = sizeof...(kPicked);
  if constexpr (kLane == kLanes) {
    return __builtin_shufflevector(a, b, kPicked...);
  } else {
    constexpr int kSource = (kLane & kRun ? kLanes + kLane - kRun : kLane) + kSecond * kRun;
    return alternate_runs<kRun, kSecond, kPicked..., kSource>(a, b);
  }
}

// Lane i of the result combines all lanes of vectors[i]. The vectors share the shuffles.
template <size_t kRun = 1, class Vector, class Combine>
Vector fold_lanes(const Vector* vectors, Combine combine) {
  if constexpr (kRun == kLanes) {
    return *vectors;
  } else {
    const Vector a = fold_lanes<2 * kRun>(vectors, combine);
    const Vector b = fold_lanes<2 * kRun>(vectors + kRun, combine);
    return combine(alternate_runs<kRun, 0>(a, b), alternate_runs<kRun, 1>(a, b));
  }
}

}  // namespace
}  // namespace weighbridge
