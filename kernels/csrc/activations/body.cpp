#include "activations/table.h"
#include "simd/e2m1.h"

namespace weighbridge {
namespace {

// The nearest E4M3 value of magnitudes up to 448.
inline F32s nearest_e4m3(F32s magnitudes) { return nearest_magnitude<3, -6>((I32s)magnitudes); }

inline float float_of(int32_t bits) { return __builtin_bit_cast(float, bits); }

inline float scale_of(float amax, const ActivationRounding& rounding) {
  const int32_t bits = __builtin_bit_cast(int32_t, amax);
  if (rounding.codes == Codes::mxfp4) {
    if (bits >= kInfinityBits) return amax;
    return float_of(larger(((bits + (1 << 21)) >> 23) - 2, 1) << 23);
  }
  if (rounding.is_static) {
    if (rounding.codes != Codes::nvfp4) return rounding.static_scale;
    const float exact = amax / 6 / rounding.static_scale;
    return nearest_e4m3(F32s{} + smaller(448.0f, exact))[0] * rounding.static_scale;
  }
  const float exact = amax / rounding.limit;
  if (rounding.scale_type == ScaleType::e8m0) {
    if (bits >= kInfinityBits) return amax;
    const int32_t rounded_up = (__builtin_bit_cast(int32_t, exact) + 0x7FFFFF) & kInfinityBits;
    return float_of(larger(rounded_up, 1 << 23));
  }
  if (rounding.scale_type == ScaleType::bfloat16) return BF16::decode(BF16::encode(F32s{} + exact))[0];
  return exact;
}

// `nearest` gives the codes' magnitudes, from the quotients and their magnitudes.
template <class Nearest>
void round_groups(const Byte* values, Shape shape, ActivationRounding rounding, Byte* rounded,
                  Nearest nearest) {
  const bool needs_amax =
      !rounding.is_static || rounding.codes == Codes::nvfp4 || rounding.codes == Codes::mxfp4;
  const Blocks groups{{1, rounding.group_size}, {}};
  for (size_t row = 0; row < shape.rows; ++row) {
    for_each_block_in_row(shape, groups, row, [&](size_t, size_t begin, size_t end) {
      const float amax = needs_amax ? largest_magnitude<F32>(values, begin, end) : 0;
      const float scale = scale_of(amax, rounding), divisor = scale == 0 ? 1 : scale;
      for_each_vector(begin, end, [&](size_t index, size_t lanes) {
        const F32s quotients = load<F32>(values, index, lanes) / divisor;
        const I32s magnitudes = magnitude_bits(quotients);
        const I32s codes = (I32s)nearest(quotients, (F32s)magnitudes) | ((I32s)quotients ^ magnitudes);
        store<F32>(rounded, index, lanes, (quotients == quotients ? (F32s)codes : quotients) * scale);
      });
    });
  }
}

WEIGHBRIDGE_KERNEL void round_rows(const Byte* values, Shape shape, ActivationRounding rounding,
                                   Byte* rounded) {
  if (rounding.codes == Codes::int8) {
    round_groups(values, shape, rounding, rounded, [](F32s quotients, F32s magnitudes) {
      const F32s largest = quotients < 0 ? F32s{} + 128 : F32s{} + 127;
      return (smaller(magnitudes, largest) + 0x1p23f) - 0x1p23f;
    });
  } else if (rounding.codes == Codes::e4m3) {
    round_groups(values, shape, rounding, rounded, [=](F32s, F32s magnitudes) {
      return nearest_e4m3(smaller(magnitudes, F32s{} + rounding.largest_code));
    });
  } else {
    round_groups(values, shape, rounding, rounded,
                 [](F32s, F32s magnitudes) { return E2M1::nearest(magnitudes); });
  }
}

}  // namespace

template <>
ActivationKernels compiled_table<ActivationKernels, kCompiledSet>() {
  return {.round_rows = round_rows};
}

}  // namespace weighbridge
