#include "fp8/table.h"
#include "simd/e4m3.h"
#include "simd/error_sums.h"

namespace weighbridge {
namespace {

// The float32 case of weighbridge_kernels.fp8.scales_for.
float scale_for(float amax, float limit) {
  constexpr float kScaleOfZeros = 0x1p-23f;
  constexpr float kSmallestScale = 0x1p-126f;
  if (amax == 0) return kScaleOfZeros;
  const float scale = amax / limit;
  return scale < kSmallestScale ? kSmallestScale : scale;
}

// Calls visit(index, lanes, scale) for each vector of a row.
template <class Visit>
void for_each_scaled_vector(Shape shape, BlockScales scales, size_t row, Visit visit) {
  for_each_block_in_row(shape, scales.blocks, row, [&](size_t block, size_t begin, size_t end) {
    const float scale = read<float>(scales.data + block * sizeof(float));
    for_each_vector(begin, end, [&](size_t index, size_t lanes) { visit(index, lanes, scale); });
  });
}

WEIGHBRIDGE_KERNEL void quantize(FloatMatrix values, BlockScales scales, Byte* codes) {
  with_format(values.format, [=]<class Format>(Format) {
    for (size_t row = 0; row < values.shape.rows; ++row) {
      for_each_scaled_vector(values.shape, scales, row, [=](size_t index, size_t lanes, float scale) {
        store<E4M3>(codes, index, lanes, load<Format>(values.data, index, lanes) / scale);
      });
    }
  });
}

WEIGHBRIDGE_KERNEL void quantize_rows(FloatMatrix values, float limit, Byte* codes, Byte* scales) {
  const Shape shape = values.shape;
  with_format(values.format, [=]<class Format>(Format) {
    for (size_t row = 0; row < shape.rows; ++row) {
      const size_t begin = row * shape.cols;
      const size_t end = begin + shape.cols;
      const float scale = scale_for(largest_magnitude<Format>(values.data, begin, end), limit);
      write(scales + row * sizeof(float), scale);
      // This row is now in cache, so memory would idle unless we ask for the next one.
      const size_t ahead = row + 1 < shape.rows ? shape.cols : 0;
      for_each_vector(begin, end, [=](size_t index, size_t lanes) {
        __builtin_prefetch(values.data + (index + ahead) * Format::kBytes);
        store<E4M3>(codes, index, lanes, load<Format>(values.data, index, lanes) / scale);
      });
    }
  });
}

WEIGHBRIDGE_KERNEL void dequantize(const Byte* codes, Shape shape, BlockScales scales,
                                   FloatOutput values) {
  with_format(values.format, [=]<class Format>(Format) {
    for (size_t row = 0; row < shape.rows; ++row) {
      for_each_scaled_vector(shape, scales, row, [=](size_t index, size_t lanes, float scale) {
        store<Format>(values.data, index, lanes, load<E4M3>(codes, index, lanes) * scale);
      });
    }
  });
}

WEIGHBRIDGE_KERNEL void row_errors(FloatMatrix reference, const Byte* codes, BlockScales scales,
                                   Byte* output) {
  const Shape shape = reference.shape;
  with_format(reference.format, [=]<class Format>(Format) {
    for (size_t row = 0; row < shape.rows; ++row) {
      write_error_sums(output, row, [=](auto& sums) {
        for_each_scaled_vector(shape, scales, row, [&](size_t index, size_t lanes, float scale) {
          sums.add(load<Format>(reference.data, index, lanes),
                   load<E4M3>(codes, index, lanes) * scale);
        });
      });
    }
  });
}

}  // namespace

template <>
Fp8Kernels compiled_table<Fp8Kernels, kCompiledSet>() {
  return {.quantize = quantize,
          .quantize_rows = quantize_rows,
          .dequantize = dequantize,
          .row_errors = row_errors};
}

}  // namespace weighbridge
