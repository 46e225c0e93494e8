#include "arguments.h"
#include "int8/table.h"

namespace weighbridge {
namespace {

void quantize_rows(const InputArray& values, const OutputArray& codes, const OutputArray& scales) {
  const FloatMatrix source = float_matrix("values", values);
  Byte* code_bytes = output_bytes<int8_t>("codes", codes, source.shape);
  Byte* scale_bytes = output_bytes<float>("scales", scales, {source.shape.rows, 1});
  nb::gil_scoped_release released;
  active_table<Int8Kernels>().quantize_rows(source, code_bytes, scale_bytes);
}

void dequantize(const InputArray& codes, const InputArray& scales, const OutputArray& values) {
  const Shape shape = matrix_shape("codes", codes);
  const Byte* source = input_bytes<int8_t>("codes", codes, shape);
  const Byte* factors = input_bytes<float>("scales", scales, {shape.rows, 1});
  const FloatOutput target = float_output("values", values, shape);
  nb::gil_scoped_release released;
  active_table<Int8Kernels>().dequantize(source, shape, factors, target);
}

const Family family([](nb::module_& module) {
  module.def("int8_quantize_rows", quantize_rows, array_arg("values"), array_arg("codes"),
             array_arg("scales"));
  module.def("int8_dequantize", dequantize, array_arg("codes"), array_arg("scales"),
             array_arg("values"));
});

}  // namespace
}  // namespace weighbridge
