// INT4 in batches of kLanes groups. Values are read along their rows, and each group's figures
// take one lane of a vector.
#pragma once

#include "integers/rounding.h"
#include "simd/folds.h"

namespace weighbridge {
namespace {

// By how many steps each candidate lets the extreme values overshoot the outermost codes.
constexpr float kOvershoots[] = {-0.75, -0.375, 0, 0.375, 0.75};
constexpr size_t kCandidates = 1 + sizeof kOvershoots / sizeof(float);

// How far a group reaches above and below zero. Neither is negative.
struct Ranges {
  F32s above;
  F32s below;

  // Halved first, so that the sum is finite.
  F32s half_width() const { return above * 0.5f + below * 0.5f; }
  F32s amax() const { return (F32s)larger((I32s)above, (I32s)below); }
};

// A value is about (code - zero) * scale, where both code and zero are within -8 and 7.
struct Grids {
  F32s scales;
  F32s zeros;
};

inline F32s nearest_code(F32s values) {
  return nearest_integer(clamp(values, broadcast(-8), broadcast(7)));
}

using SignedHalves = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedHalves = uint16_t __attribute__((vector_size(4 * kLanes)));

// Word i of the result is the largest among the words of of_group(i), or among their halves.
template <class OfGroup>
auto largest_of_each(OfGroup of_group) {
  using Bits = decltype(of_group(0));
  U32s words[kLanes];
#pragma GCC unroll 16
  for (size_t group = 0; group < kLanes; ++group) words[group] = (U32s)of_group(group);
  return (Bits)fold_lanes(words, [](U32s a, U32s b) { return (U32s)larger((Bits)a, (Bits)b); });
}

template <class Format, size_t kGroup>
class Int4Batch {
 public:
  Int4Batch(const Byte* values, size_t groups) : values_(values), groups_(groups) {}

  // As signed integers, the largest bits are the highest value's. As unsigned, the lowest's.
  Ranges ranges() const {
    if constexpr (Format::kBytes == 4) {
      const I32s highest = larger(largest_bits<I32s>(), I32s{});
      const U32s lowest = larger(largest_bits<U32s>(), U32s{} + 0x80000000);
      return {(F32s)highest, (F32s)(lowest & 0x7FFFFFFF)};
    } else {
      // One word holds both extremes. Flipping the sign lets one signed comparison serve both.
      const auto both_extremes = [&](size_t group) {
        const U32s highest = larger_half<SignedHalves>(group);
        const U32s lowest = larger_half<UnsignedHalves>(group) ^ 0x8000;
        return (SignedHalves)((highest & 0xFFFF0000) | (lowest & 0xFFFF));
      };
      const U32s words = (U32s)larger(largest_of_each(both_extremes), SignedHalves{});
      return {Format::decode(low_halves(words >> 16)), Format::decode(low_halves(words))};
    }
  }

  // The first candidate with the least sum of |value| * error^2. Without that weight the largest
  // values are clipped, and a model can end up worse than with no search. The sums are in units of
  // the first scale, so that they stay within float32's range.
  Grids best_of(const Grids (&candidates)[kCandidates]) const {
    const F32s units = 1.0f / candidates[0].scales;
    F32s reciprocals[kCandidates], lowest[kCandidates], highest[kCandidates];
    for (size_t tried = 0; tried < kCandidates; ++tried) {
      reciprocals[tried] = 1.0f / candidates[tried].scales;
      lowest[tried] = -8.0f - candidates[tried].zeros;
      highest[tried] = 7.0f - candidates[tried].zeros;
    }
    F32s sums[kCandidates][kLanes];
    for (size_t group = 0; group < kLanes; ++group) {
      Pairs values[kPairs], weights[kPairs];
#pragma GCC unroll 4
      for (size_t pair = 0; pair < kPairs; ++pair) {
        values[pair] = load_pairs<Format>(start_of(group), pair * 2 * kLanes);
        weights[pair] = {(F32s)magnitude_bits(values[pair].even * units[group]),
                         (F32s)magnitude_bits(values[pair].odd * units[group])};
      }
#pragma GCC unroll 1
      for (size_t tried = 0; tried < kCandidates; ++tried) {
        const F32s low = broadcast(lowest[tried][group]), high = broadcast(highest[tried][group]);
        const auto squared_error = [&](F32s lanes) {
          const F32s quotients = lanes * reciprocals[tried][group];
          const F32s errors = quotients - nearest_integer(clamp(quotients, low, high));
          return errors * errors;
        };
        const auto loss = [&](size_t pair) {
          return squared_error(values[pair].even) * weights[pair].even +
                 squared_error(values[pair].odd) * weights[pair].odd;
        };
        sums[tried][group] = fold_vectors<kPairs>(loss, add);
      }
    }
    Grids best = candidates[0];
    F32s least{};
    for (size_t tried = 0; tried < kCandidates; ++tried) {
      const F32s step = candidates[tried].scales * units;
      const F32s loss = fold_lanes(sums[tried], add) * (step * step);
      if (tried == 0) least = loss;
      best.scales = loss < least ? candidates[tried].scales : best.scales;
      best.zeros = loss < least ? candidates[tried].zeros : best.zeros;
      least = loss < least ? loss : least;
    }
    return best;
  }

  template <bool kSymmetric>
  void encode(Grids grids, Byte* codes) const {
    for (size_t group = 0; group < groups_; ++group) {
      const auto encoded = [scale = grids.scales[group], zero = grids.zeros[group]](F32s values) {
        return offset_codes<4>(kSymmetric ? values / scale : values / scale + zero);
      };
#pragma GCC unroll 4
      for (size_t pair = 0; pair < kPairs; ++pair, codes += kLanes) {
        const size_t index = group * kGroup + pair * 2 * kLanes;
        __builtin_prefetch(values_ + index * Format::kBytes + kBytesAhead);
        const Pairs values = load_pairs<Format>(values_, index);
        write(codes, low_bytes(encoded(values.even) | encoded(values.odd) << 4));
      }
    }
  }

 private:
  static constexpr size_t kPairs = kGroup / (2 * kLanes);
  static constexpr auto add = [](F32s a, F32s b) { return a + b; };

  // Lanes beyond the last group repeat it.
  const Byte* start_of(size_t group) const {
    return values_ + smaller(group, groups_ - 1) * kGroup * Format::kBytes;
  }

  // The largest of a group's stored bits, lane by lane.
  template <class Bits>
  Bits largest_vector(size_t group) const {
    const Byte* start = start_of(group);
    const auto vector = [=](size_t index) { return read<Bits>(start + index * sizeof(Bits)); };
    return fold_vectors<kGroup * Format::kBytes / sizeof(Bits)>(
        vector, [](Bits a, Bits b) { return larger(a, b); });
  }

  // The same for 16-bit values, with the larger half of each word in both halves.
  template <class Halves>
  U32s larger_half(size_t group) const {
    const U32s words = (U32s)largest_vector<Halves>(group);
    return (U32s)larger((Halves)words, (Halves)(words << 16 | words >> 16));
  }

  template <class Bits>
  Bits largest_bits() const {
    return largest_of_each([&](size_t group) { return largest_vector<Bits>(group); });
  }

  const Byte* values_;
  size_t groups_;
};

inline Grids plain_grids(Ranges ranges, bool symmetric, FloatFormat format) {
  if (symmetric) return {plain_scales(ranges.amax(), 7.5f, format), F32s{}};
  const F32s scales = plain_scales(ranges.half_width(), 7.5f, format);
  return {scales, nearest_code(ranges.below / scales - 8.0f)};
}

inline Grids searched_grids(Ranges ranges, float overshoot, bool symmetric, FloatFormat format) {
  if (symmetric) {
    const F32s exact = larger(ranges.above / (7 + overshoot), ranges.below / (8 + overshoot));
    return {stored_scales(exact, format), F32s{}};
  }
  const F32s scales = stored_scales(ranges.half_width() / (7.5f + overshoot), format);
  return {scales, nearest_code((ranges.below - ranges.above) * 0.5f / scales - 0.5f)};
}

template <class Format, size_t kGroup>
void quantize_groups(FloatMatrix values, bool search, Byte* codes, FloatOutput scales,
                     Byte* zeros) {
  const bool symmetric = !zeros;
  const size_t groups = values.shape.rows * values.shape.cols / kGroup;
  for (size_t first = 0; first < groups; first += kLanes) {
    const size_t lanes = smaller(kLanes, groups - first);
    const Int4Batch<Format, kGroup> batch(values.data + first * kGroup * Format::kBytes, lanes);
    const Ranges ranges = batch.ranges();
    Grids grids = plain_grids(ranges, symmetric, scales.format);
    if (search) {
      Grids candidates[kCandidates] = {grids};
      for (size_t tried = 1; tried < kCandidates; ++tried) {
        const float overshoot = kOvershoots[tried - 1];
        candidates[tried] = searched_grids(ranges, overshoot, symmetric, scales.format);
      }
      grids = batch.best_of(candidates);
    }
    store_scales(scales, first, lanes, grids.scales);
    if (symmetric) {
      batch.template encode<true>(grids, codes + first * kGroup / 2);
    } else {
      batch.template encode<false>(grids, codes + first * kGroup / 2);
      const U8s bytes = low_bytes(offset_codes<4>(grids.zeros));
      __builtin_memcpy(zeros + first, &bytes, lanes);
    }
  }
}

}  // namespace
}  // namespace weighbridge
