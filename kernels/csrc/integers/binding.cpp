#include <nanobind/stl/optional.h>

#include "arguments.h"
#include "integers/table.h"

namespace weighbridge {
namespace {

IntegerMatrix integer_matrix(const InputArray& codes, const InputArray& scales,
                             const std::optional<InputArray>& zeros, int64_t bits,
                             int64_t group_size, size_t columns) {
  if (bits != 4 && bits != 8) throw nb::value_error("bits: expected 4 or 8");
  if (group_size < 1) throw nb::value_error("group_size: must be positive");
  const Shape packed = matrix_shape("codes", codes), shape{packed.rows, columns};
  const bool is_signed = codes.dtype() == nb::dtype<int8_t>();
  const Byte* code_bytes = is_signed ? input_bytes<int8_t>("codes", codes, packed)
                                     : input_bytes<uint8_t>("codes", codes, packed);
  if (packed.cols < (bits == 4 ? (columns + 1) / 2 : columns)) {
    throw nb::value_error("codes: rows are too short for the columns");
  }
  if (is_signed && zeros) throw nb::value_error("zeros: signed codes take none");
  const Blocks groups = blocks_of(shape, {1, group_size});
  return {.codes = code_bytes,
          .row_bytes = packed.cols,
          .bits = static_cast<size_t>(bits),
          .is_signed = is_signed,
          .scales = input_bytes<float>("scales", scales, groups.grid),
          .zeros = zeros ? input_bytes<uint8_t>("zeros", *zeros, groups.grid) : nullptr,
          .shape = shape,
          .groups = groups};
}

void quantize_int4(const InputArray& values, size_t group_size, bool search,
                   const OutputArray& codes, const OutputArray& scales,
                   const std::optional<OutputArray>& zeros) {
  const FloatMatrix source = float_matrix("values", values);
  const auto [rows, cols] = source.shape;
  if (group_size != 32 && group_size != 64 && group_size != 128) {
    throw nb::value_error("group_size: expected 32, 64 or 128");
  }
  if (cols % group_size != 0) throw nb::value_error("values: rows must hold whole groups");
  const Shape grid{rows, cols / group_size};
  Byte* code_bytes = output_bytes<uint8_t>("codes", codes, {rows, cols / 2});
  const FloatOutput stored_scales = float_output("scales", scales, grid);
  Byte* zero_bytes = zeros ? output_bytes<uint8_t>("zeros", *zeros, grid) : nullptr;
  nb::gil_scoped_release released;
  active_table<IntegerKernels>().quantize_int4(source, group_size, search, code_bytes,
                                               stored_scales, zero_bytes);
}

void quantize_int8(const InputArray& values, const OutputArray& codes, const OutputArray& scales) {
  const FloatMatrix source = float_matrix("values", values);
  const bool is_signed = codes.dtype() == nb::dtype<int8_t>();
  Byte* code_bytes = is_signed ? output_bytes<int8_t>("codes", codes, source.shape)
                               : output_bytes<uint8_t>("codes", codes, source.shape);
  const FloatOutput stored_scales = float_output("scales", scales, {source.shape.rows, 1});
  nb::gil_scoped_release released;
  active_table<IntegerKernels>().quantize_int8(source, is_signed, code_bytes, stored_scales);
}

void dequantize(const InputArray& codes, const InputArray& scales,
                const std::optional<InputArray>& zeros, int64_t bits, int64_t group_size,
                const OutputArray& values) {
  const size_t columns = matrix_shape("values", InputArray(values)).cols;
  const IntegerMatrix stored = integer_matrix(codes, scales, zeros, bits, group_size, columns);
  const FloatOutput target = float_output("values", values, stored.shape);
  nb::gil_scoped_release released;
  active_table<IntegerKernels>().dequantize(stored, target);
}

void row_errors(const InputArray& reference, const InputArray& codes, const InputArray& scales,
                const std::optional<InputArray>& zeros, int64_t bits, int64_t group_size,
                const OutputArray& sums) {
  const size_t columns = matrix_shape("reference", reference).cols;
  const IntegerMatrix stored = integer_matrix(codes, scales, zeros, bits, group_size, columns);
  const FloatMatrix expected = float_matrix("reference", reference, stored.shape);
  Byte* target = output_bytes<double>("sums", sums, {stored.shape.rows, 3});
  nb::gil_scoped_release released;
  active_table<IntegerKernels>().row_errors(expected, stored, target);
}

const Family family([](nb::module_& module) {
  module.def("integers_quantize_int4", quantize_int4, array_arg("values"), nb::arg("group_size"),
             nb::arg("search"), array_arg("codes"), array_arg("scales"), array_arg("zeros").none());
  module.def("integers_quantize_int8", quantize_int8, array_arg("values"), array_arg("codes"),
             array_arg("scales"));
  module.def("integers_dequantize", dequantize, array_arg("codes"), array_arg("scales"),
             array_arg("zeros").none(), nb::arg("bits"), nb::arg("group_size"),
             array_arg("values"));
  module.def("integers_row_errors", row_errors, array_arg("reference"), array_arg("codes"),
             array_arg("scales"), array_arg("zeros").none(), nb::arg("bits"),
             nb::arg("group_size"), array_arg("sums"));
});

}  // namespace
}  // namespace weighbridge
