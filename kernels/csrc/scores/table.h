#pragma once

#include "matrix.h"

namespace weighbridge {

struct TokenScores {
  double loss;
  double reference_loss;
  double divergence;
  double agreement;
};

struct ScoreKernels {
  // Both rows hold `count` float32 logits, and `target` is below that.
  TokenScores (*score)(const Byte* ours, const Byte* theirs, size_t count, size_t target);
};

}  // namespace weighbridge
