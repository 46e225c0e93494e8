#include "fp8/bf16_steps.h"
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

// Quantizes spans of elements under one scale.
template <class Format>
class Encoder {
 public:
  Encoder() = default;

  // Finding the steps pays only if the scale serves enough `elements`.
  Encoder(float scale, size_t elements)
      : scale_(scale),
        has_steps_(__is_same(Format, BF16) && elements >= 128 && Bf16Steps::can_take(scale)),
        steps_(has_steps_ ? Bf16Steps(scale) : Bf16Steps()) {}

  // Meanwhile it fetches the values that lie `ahead` elements further on.
  void encode(const Byte* values, size_t begin, size_t end, size_t ahead, Byte* codes) const {
    if (__is_same(Format, BF16) && has_steps_) {
      const Bf16Steps steps = steps_;  // a copy, which no store to `codes` can change
      for (; begin + kStepLanes <= end; begin += kStepLanes) {
        __builtin_prefetch(values + (begin + ahead) * Format::kBytes);
        if (__builtin_expect(steps.encode(values + begin * Format::kBytes, codes + begin), true)) {
          continue;
        }
        divide(values, begin, begin + kStepLanes, ahead, codes);
      }
    }
    divide(values, begin, end, ahead, codes);
  }

 private:
  void divide(const Byte* values, size_t begin, size_t end, size_t ahead, Byte* codes) const {
    const auto quotients = [=, scale = scale_](size_t index, size_t lanes) {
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

  float scale_;
  bool has_steps_;
  Bf16Steps steps_;
};

// The distance to the next row, if there is one.
size_t next_row_distance(Shape shape, size_t row) { return row + 1 < shape.rows ? shape.cols : 0; }

// Blocks that lie side by side are walked row by row, with their encoders at hand.
constexpr size_t kBlocksAbreast = 256;

template <class Format>
void quantize_abreast(FloatMatrix values, BlockScales scales, size_t block_row, size_t first_block,
                      Byte* codes) {
  const Shape shape = values.shape, size = scales.blocks.size, grid = scales.blocks.grid;
  const size_t count = smaller(kBlocksAbreast, grid.cols - first_block);
  const size_t top = block_row * size.rows, rows = smaller(size.rows, shape.rows - top);
  Encoder<Format> encoders[kBlocksAbreast];
  for (size_t block = 0; block < count; ++block) {
    const size_t index = block_row * grid.cols + first_block + block;
    const float scale = read<float>(scales.data + index * sizeof(float));
    encoders[block] = Encoder<Format>(scale, rows * smaller(size.cols, shape.cols));
  }
  for (size_t row = top; row < top + rows; ++row) {
    const size_t row_end = (row + 1) * shape.cols, ahead = next_row_distance(shape, row);
    for (size_t block = 0; block < count; ++block) {
      const size_t begin = row * shape.cols + (first_block + block) * size.cols;
      const size_t end = begin + smaller(size.cols, row_end - begin);
      encoders[block].encode(values.data, begin, end, ahead, codes);
    }
  }
}

WEIGHBRIDGE_KERNEL void quantize(FloatMatrix values, BlockScales scales, Byte* codes) {
  with_format(values.format, [=]<class Format>(Format) {
    for (size_t block_row = 0; block_row < scales.blocks.grid.rows; ++block_row) {
      for (size_t first = 0; first < scales.blocks.grid.cols; first += kBlocksAbreast) {
        quantize_abreast<Format>(values, scales, block_row, first, codes);
      }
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
      const Encoder<Format> encoder(scale, shape.cols);
      encoder.encode(values.data, begin, end, next_row_distance(shape, row), codes);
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
