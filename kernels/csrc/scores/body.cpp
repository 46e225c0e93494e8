#include "scores/table.h"
#include "simd/exponential.h"

namespace weighbridge {
namespace {

// Sums are emptied into float64 after so many logits.
constexpr size_t kRun = 32 * kLanes;

struct Peak {
  float value;
  size_t index;  // of the first logit that has the value
};

inline Peak peak_of(const Byte* logits, size_t count) {
  F32s largest = splat(-__builtin_inff());
  U32s places{};
  for_each_vector(0, count, [&](size_t index, size_t lanes) {
    const F32s values = load_logits(logits, index, lanes);
    places = values > largest ? lane_numbers() + (uint32_t)index : places;
    largest = larger(values, largest);
  });
  Peak peak{largest_lane(largest), count};
  for (size_t lane = 0; lane < kLanes; ++lane) {
    if (largest[lane] == peak.value) peak.index = smaller<size_t>(peak.index, places[lane]);
  }
  return peak;
}

// With each row's peak taken off its logits, and Z for a row's sum of exponentials:
// KL = sum(e^theirs * (theirs - ours)) / Z_theirs - log(Z_theirs / Z_ours).
WEIGHBRIDGE_KERNEL TokenScores score(const Byte* ours, const Byte* theirs, size_t count,
                                     size_t target) {
  const Peak our_peak = peak_of(ours, count), their_peak = peak_of(theirs, count);
  double our_sum = 0, their_sum = 0, gap_sum = 0;
  for (size_t begin = 0; begin < count; begin += kRun) {
    F32s our_sums{}, their_sums{}, gap_sums{};
    for_each_vector(begin, smaller(begin + kRun, count), [&](size_t index, size_t lanes) {
      const F32s our_logits = load_logits(ours, index, lanes) - our_peak.value;
      const F32s their_logits = load_logits(theirs, index, lanes) - their_peak.value;
      const F32s weights = exponential(their_logits);
      our_sums += exponential(our_logits);
      their_sums += weights;
      // A token that the reference rules out adds nothing, whatever the candidate gives it.
      gap_sums += their_logits == -__builtin_inff() ? F32s{} : weights * (their_logits - our_logits);
    });
    our_sum += sum_of_lanes(our_sums);
    their_sum += sum_of_lanes(their_sums);
    gap_sum += sum_of_lanes(gap_sums);
  }
  const auto loss = [=](const Byte* logits, Peak peak, double sum) {
    return __builtin_log(sum) + peak.value - read<float>(logits + target * sizeof(float));
  };
  return {.loss = loss(ours, our_peak, our_sum),
          .reference_loss = loss(theirs, their_peak, their_sum),
          .divergence = gap_sum / their_sum - __builtin_log(their_sum / our_sum),
          .agreement = double(our_peak.index == their_peak.index)};
}

}  // namespace

template <>
ScoreKernels compiled_table<ScoreKernels, kCompiledSet>() {
  return {.score = score};
}

}  // namespace weighbridge
