#include "fp4/table.h"
#include "simd/block_columns.h"
#include "simd/e2m1.h"
#include "simd/e4m3.h"
#include "simd/error_sums.h"

namespace weighbridge {
namespace {

// Scale codes tried beside the default one. Larger scales win most often: they put a block's
// largest value near 4, where E2M1's steps are finer than between 4 and 6.
constexpr int kSearchedOffsets[] = {-2, -1, 1, 2, 3, 4, 5, 6};

struct ChosenScales {
  U8s bytes;
  F32s divisors;
};

// choose(columns) gives the scales of kLanes blocks.
template <size_t kBlock, class Choose>
void quantize(FloatMatrix values, Byte* codes, Byte* scales, Choose choose) {
  const size_t blocks = values.shape.rows * values.shape.cols / kBlock;
  with_format(values.format, [=]<class Format>(Format) {
    for_each_vector(0, blocks, [=](size_t first, size_t lanes) {
      const auto columns = BlockColumns<kBlock>::template read<Format>(values.data, first, lanes);
      const ChosenScales chosen = choose(columns);
      __builtin_memcpy(scales + first, &chosen.bytes, lanes);
      for (size_t start = 0; start < kBlock; start += 8) {
        U32s words{};
        for (size_t index = 0; index < 8; ++index) {
          words |= E2M1::encode(columns.column[start + index] / chosen.divisors) << (4 * index);
        }
        for (size_t lane = 0; lane < lanes; ++lane) {
          write<uint32_t>(codes + ((first + lane) * kBlock + start) / 2, words[lane]);
        }
      }
    });
  });
}

F32s scale_of(I32s codes) { return E4M3::decode(low_bytes((U32s)codes)); }

// In units of the global scale, so that no square leaves float32's range.
F32s squared_error(const BlockColumns<kNvfp4Block>& columns, I32s codes, float global_scale) {
  const F32s scale = scale_of(codes);
  const F32s reciprocal = 1.0f / (scale * global_scale);
  F32s sum{};
  for (const F32s& values : columns.column) {
    const F32s quotient = (F32s)magnitude_bits(values) * reciprocal;
    const F32s error = quotient - E2M1::nearest(quotient);
    sum += error * error;
  }
  return sum * (scale * scale);
}

I32s best_scale_codes(const BlockColumns<kNvfp4Block>& columns, I32s defaults, float global_scale) {
  I32s best = defaults;
  F32s least = squared_error(columns, defaults, global_scale);
  for (const int offset : kSearchedOffsets) {
    const I32s codes = smaller(larger(defaults + offset, splat(0x01)), splat(0x7E));
    const F32s error = squared_error(columns, codes, global_scale);
    best = error < least ? codes : best;
    least = error < least ? error : least;
  }
  return best;
}

WEIGHBRIDGE_KERNEL void quantize_nvfp4(FloatMatrix values, float global_scale, bool search,
                                       Byte* codes, Byte* scales) {
  quantize<kNvfp4Block>(values, codes, scales, [=](const BlockColumns<kNvfp4Block>& columns) {
    const I32s amax = columns.amax_bits();
    const F32s exact = (F32s)amax / (6.0f * global_scale);
    const F32s positive = exact == 0 ? F32s{} + 1.0f : larger(exact, F32s{} + 0x1p-9f);
    I32s chosen = (I32s)zero_extend(sign_extend(E4M3::encode(positive)));
    if (search) chosen = best_scale_codes(columns, chosen, global_scale);
    chosen = amax < kInfinityBits ? chosen : splat(0x7F);
    return ChosenScales{low_bytes((U32s)chosen), scale_of(chosen) * global_scale};
  });
}

WEIGHBRIDGE_KERNEL void quantize_mxfp4(FloatMatrix values, Byte* codes, Byte* scales) {
  quantize<kMxfp4Block>(values, codes, scales, [](const BlockColumns<kMxfp4Block>& columns) {
    const I32s amax = columns.amax_bits();
    // A mantissa of 1.75 or more carries into the exponent. Less 2, as 2^2 is E2M1's largest.
    const I32s exponent = larger((I32s)(((U32s)amax + (1 << 21)) >> 23) - 2, splat(0));
    const I32s power = exponent == 0 ? splat(1 << 22) : exponent << 23;  // 2^-127 is subnormal
    const I32s finite = amax < kInfinityBits;
    return ChosenScales{low_bytes((U32s)(finite ? exponent : splat(0xFF))),
                        (F32s)(finite ? power : splat(0x7FC00000))};
  });
}

// Calls visit(index, values) for each vector of a row.
template <class Visit>
void for_each_decoded_vector(Fp4Matrix stored, size_t row, Visit visit) {
  const size_t blocks = stored.shape.cols / stored.block;
  for (size_t block = row * blocks; block < (row + 1) * blocks; ++block) {
    const float factor = read<float>(stored.factors + stored.scales[block] * sizeof(float));
    for (size_t index = block * stored.block; index < (block + 1) * stored.block; index += kLanes) {
      visit(index, E2M1::load(stored.codes, index) * factor);
    }
  }
}

WEIGHBRIDGE_KERNEL void dequantize(Fp4Matrix stored, FloatOutput values) {
  with_format(values.format, [=]<class Format>(Format) {
    for (size_t row = 0; row < stored.shape.rows; ++row) {
      for_each_decoded_vector(stored, row, [=](size_t index, F32s decoded) {
        store<Format>(values.data, index, kLanes, decoded);
      });
    }
  });
}

WEIGHBRIDGE_KERNEL void row_errors(FloatMatrix reference, Fp4Matrix stored, Byte* output) {
  with_format(reference.format, [=]<class Format>(Format) {
    for (size_t row = 0; row < stored.shape.rows; ++row) {
      write_error_sums(output, row, [=](auto& sums) {
        for_each_decoded_vector(stored, row, [&](size_t index, F32s decoded) {
          sums.add(load<Format>(reference.data, index, kLanes), decoded);
        });
      });
    }
  });
}

}  // namespace

template <>
Fp4Kernels compiled_table<Fp4Kernels, kCompiledSet>() {
  return {.quantize_nvfp4 = quantize_nvfp4,
          .quantize_mxfp4 = quantize_mxfp4,
          .dequantize = dequantize,
          .row_errors = row_errors};
}

}  // namespace weighbridge
