#include "int8/table.h"
#include "simd/floats.h"
#include "simd/scales.h"

namespace weighbridge {
namespace {

constexpr float kLimit = 127;

struct Int8 {
  using Packed = U8s;
  static constexpr size_t kBytes = 1;

  static F32s decode(U8s packed) {
    return __builtin_convertvector((I32s)(zero_extend(sign_extend(packed)) << 16) >> 16, F32s);
  }

  // The sum's last place is 1, so the FPU rounds to nearest even, and its low byte is the code.
  static U8s encode(F32s values) { return low_bytes((U32s)(values + 0x1.8p23f)); }
};

WEIGHBRIDGE_KERNEL void quantize_rows(FloatMatrix values, Byte* codes, Byte* scales) {
  const Shape shape = values.shape;
  with_format(values.format, [=]<class Format>(Format) {
    for (size_t row = 0; row < shape.rows; ++row) {
      const size_t begin = row * shape.cols, end = begin + shape.cols;
      const float scale = scale_for(largest_magnitude<Format>(values.data, begin, end), kLimit);
      write(scales + row * sizeof(float), scale);
      for_each_vector(begin, end, [=](size_t index, size_t lanes) {
        store<Int8>(codes, index, lanes, load<Format>(values.data, index, lanes) / scale);
      });
    }
  });
}

WEIGHBRIDGE_KERNEL void dequantize(const Byte* codes, Shape shape, const Byte* scales,
                                   FloatOutput values) {
  with_format(values.format, [=]<class Format>(Format) {
    for (size_t row = 0; row < shape.rows; ++row) {
      const float scale = read<float>(scales + row * sizeof(float));
      for_each_vector(row * shape.cols, (row + 1) * shape.cols, [=](size_t index, size_t lanes) {
        store<Format>(values.data, index, lanes, load<Int8>(codes, index, lanes) * scale);
      });
    }
  });
}

}  // namespace

template <>
Int8Kernels compiled_table<Int8Kernels, kCompiledSet>() {
  return {.quantize_rows = quantize_rows, .dequantize = dequantize};
}

}  // namespace weighbridge
