#include "floats/table.h"
#include "simd/floats.h"

namespace weighbridge {
namespace {

WEIGHBRIDGE_KERNEL void cast(FloatMatrix values, FloatOutput output) {
  with_format(values.format, [=]<class From>(From) {
    with_format(output.format, [=]<class To>(To) {
      for_each_vector(0, values.shape.rows * values.shape.cols, [=](size_t index, size_t lanes) {
        store<To>(output.data, index, lanes, load<From>(values.data, index, lanes));
      });
    });
  });
}

WEIGHBRIDGE_KERNEL void amax(FloatMatrix values, Blocks blocks, Byte* maxima) {
  with_format(values.format, [=]<class Format>(Format) {
    for (size_t row = 0; row < values.shape.rows; ++row) {
      const bool starts_block = row % blocks.size.rows == 0;
      for_each_block_in_row(values.shape, blocks, row, [=](size_t block, size_t begin, size_t end) {
        // Compared as integers, so that a NaN wins.
        const float found = largest_magnitude<Format>(values.data, begin, end);
        Byte* maximum = maxima + block * sizeof(float);
        const uint32_t so_far = starts_block ? 0 : read<uint32_t>(maximum);
        write(maximum, larger(so_far, __builtin_bit_cast(uint32_t, found)));
      });
    }
  });
}

}  // namespace

template <>
FloatKernels compiled_table<FloatKernels, kCompiledSet>() {
  return {.cast = cast, .amax = amax};
}

}  // namespace weighbridge
