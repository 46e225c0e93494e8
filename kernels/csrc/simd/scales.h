// The scale of a row that is quantized in one pass.
#pragma once

namespace weighbridge {
namespace {

// The float32 case of weighbridge_kernels.fp8.scales_for.
inline float scale_for(float amax, float limit) {
  constexpr float kScaleOfZeros = 0x1p-23f;
  constexpr float kSmallestScale = 0x1p-126f;
  if (amax == 0) return kScaleOfZeros;
  const float scale = amax / limit;
  return scale < kSmallestScale ? kSmallestScale : scale;
}

}  // namespace
}  // namespace weighbridge
