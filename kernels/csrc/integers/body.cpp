#include "integers/decoding.h"
#include "integers/int4.h"
#include "simd/error_sums.h"

namespace weighbridge {
namespace {

WEIGHBRIDGE_KERNEL void quantize_int4(FloatMatrix values, size_t group_size, bool search,
                                      Byte* codes, FloatOutput scales, Byte* zeros) {
  with_format(values.format, [=]<class Format>(Format) {
    if (group_size == 32) quantize_groups<Format, 32>(values, search, codes, scales, zeros);
    if (group_size == 64) quantize_groups<Format, 64>(values, search, codes, scales, zeros);
    if (group_size == 128) quantize_groups<Format, 128>(values, search, codes, scales, zeros);
  });
}

WEIGHBRIDGE_KERNEL void quantize_int8(FloatMatrix values, bool is_signed, Byte* codes,
                                      FloatOutput scales) {
  const Shape shape = values.shape;
  const uint32_t flips = is_signed ? 0x8080 : 0;
  with_format(values.format, [=]<class Format>(Format) {
    for (size_t row = 0; row < shape.rows; ++row) {
      size_t begin = row * shape.cols;
      const size_t end = begin + shape.cols;
      const float amax = largest_magnitude<Format>(values.data, begin, end);
      const F32s scale = plain_scales(broadcast(amax), 127.5f, scales.format);
      store_scales(scales, row, 1, scale);
      const auto encoded = [=](F32s lanes) { return offset_codes<8>(lanes / scale); };
      for (; begin + 2 * kLanes <= end; begin += 2 * kLanes) {
        __builtin_prefetch(values.data + (begin + shape.cols) * Format::kBytes);
        const Pairs pairs = load_pairs<Format>(values.data, begin);
        write(codes + begin, low_halves((encoded(pairs.even) | encoded(pairs.odd) << 8) ^ flips));
      }
      for_each_vector(begin, end, [=](size_t index, size_t lanes) {
        const U8s bytes = low_bytes(encoded(load<Format>(values.data, index, lanes)) ^ flips);
        __builtin_memcpy(codes + index, &bytes, lanes);
      });
    }
  });
}

WEIGHBRIDGE_KERNEL void dequantize(IntegerMatrix stored, FloatOutput values) {
  with_format(values.format, [=]<class Format>(Format) {
    with_decoder(stored, [=](auto walk) {
      for (size_t row = 0; row < stored.shape.rows; ++row) {
        walk(row, [=](size_t index, size_t lanes, F32s decoded) {
          store<Format>(values.data, index, lanes, decoded);
        });
      }
    });
  });
}

WEIGHBRIDGE_KERNEL void row_errors(FloatMatrix reference, IntegerMatrix stored, Byte* output) {
  with_format(reference.format, [=]<class Format>(Format) {
    with_decoder(stored, [=](auto walk) {
      for (size_t row = 0; row < stored.shape.rows; ++row) {
        write_error_sums(output, row, [=](auto& sums) {
          walk(row, [&](size_t index, size_t lanes, F32s decoded) {
            __builtin_prefetch(reference.data + index * Format::kBytes + kBytesAhead);
            sums.add(load<Format>(reference.data, index, lanes), decoded);
          });
        });
      }
    });
  });
}

}  // namespace

template <>
IntegerKernels compiled_table<IntegerKernels, kCompiledSet>() {
  return {.quantize_int4 = quantize_int4,
          .quantize_int8 = quantize_int8,
          .dequantize = dequantize,
          .row_errors = row_errors};
}

}  // namespace weighbridge
