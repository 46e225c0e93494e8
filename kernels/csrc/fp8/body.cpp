#include "fp8/table.h"
#include "simd/e4m3.h"
#include "simd/error_sums.h"
#include "simd/scales.h"

namespace weighbridge {
namespace {

// Calls visit(index, lanes, scale) for each vector of a row.
template <class Visit>
void for_each_scaled_vector(Shape shape, BlockScales scales, size_t row, Visit visit) {
  for_each_block_in_row(shape, scales.blocks, row, [&](size_t block, size_t begin, size_t end) {
    const float scale = read<float>(scales.data + block * sizeof(float));
    for_each_vector(begin, end, [&](size_t index, size_t lanes) { visit(index, lanes, scale); });
  });
}

// Quantizes [begin, end), and meanwhile fetches the values that lie `ahead` elements further on.
template <class Format>
void quantize_span(const Byte* values, size_t begin, size_t end, float scale, size_t ahead,
                   Byte* codes) {
  const auto quotients = [=](size_t index, size_t lanes) {
    __builtin_prefetch(values + (index + ahead) * Format::kBytes);
    return load<Format>(values, index, lanes) / scale;
  };
  // Dividing one vector early lets the encoder work while the slow division is under way.
  if (begin + kLanes <= end) {
    F32s current = quotients(begin, kLanes);
    for (; begin + 2 * kLanes <= end; begin += kLanes) {
      const F32s next = quotients(begin + kLanes, kLanes);
      store<E4M3>(codes, begin, kLanes, current);
      current = next;
    }
    store<E4M3>(codes, begin, kLanes, current);
    begin += kLanes;
  }
  if (begin < end) store<E4M3>(codes, begin, end - begin, quotients(begin, end - begin));
}

// The distance to the next row, if there is one.
size_t next_row_distance(Shape shape, size_t row) { return row + 1 < shape.rows ? shape.cols : 0; }

WEIGHBRIDGE_KERNEL void quantize(FloatMatrix values, BlockScales scales, Byte* codes) {
  const Shape shape = values.shape;
  with_format(values.format, [=]<class Format>(Format) {
    for (size_t row = 0; row < shape.rows; ++row) {
      const size_t ahead = next_row_distance(shape, row);
      for_each_block_in_row(shape, scales.blocks, row, [=](size_t block, size_t begin, size_t end) {
        const float scale = read<float>(scales.data + block * sizeof(float));
        quantize_span<Format>(values.data, begin, end, scale, ahead, codes);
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
      quantize_span<Format>(values.data, begin, end, scale, next_row_distance(shape, row), codes);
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
