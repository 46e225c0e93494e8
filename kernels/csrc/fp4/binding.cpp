#include "arguments.h"
#include "fp4/table.h"

namespace weighbridge {
namespace {

Shape codes_shape(Shape shape) { return {shape.rows, shape.cols / 2}; }

Shape scales_shape(Shape shape, size_t block) {
  if (block != kNvfp4Block && block != kMxfp4Block) {
    throw nb::value_error("block: expected 16 or 32");
  }
  if (shape.cols % block != 0) throw nb::value_error("values: rows must hold whole blocks");
  return {shape.rows, shape.cols / block};
}

Fp4Matrix fp4_matrix(const InputArray& codes, const InputArray& scales, const InputArray& factors,
                     size_t block) {
  const Shape packed = matrix_shape("codes", codes);
  const Shape shape{packed.rows, packed.cols * 2};
  return {input_bytes<uint8_t>("codes", codes, packed),
          input_bytes<uint8_t>("scales", scales, scales_shape(shape, block)),
          input_bytes<float>("factors", factors, {1, 256}), shape, block};
}

void quantize_nvfp4(const InputArray& values, float global_scale, bool search,
                    const OutputArray& codes, const OutputArray& scales) {
  const FloatMatrix source = float_matrix("values", values);
  const Shape grid = scales_shape(source.shape, kNvfp4Block);
  Byte* code_bytes = output_bytes<uint8_t>("codes", codes, codes_shape(source.shape));
  Byte* scale_bytes = output_bytes<uint8_t>("scales", scales, grid);
  nb::gil_scoped_release released;
  active_table<Fp4Kernels>().quantize_nvfp4(source, global_scale, search, code_bytes, scale_bytes);
}

void quantize_mxfp4(const InputArray& values, const OutputArray& codes, const OutputArray& scales) {
  const FloatMatrix source = float_matrix("values", values);
  const Shape grid = scales_shape(source.shape, kMxfp4Block);
  Byte* code_bytes = output_bytes<uint8_t>("codes", codes, codes_shape(source.shape));
  Byte* scale_bytes = output_bytes<uint8_t>("scales", scales, grid);
  nb::gil_scoped_release released;
  active_table<Fp4Kernels>().quantize_mxfp4(source, code_bytes, scale_bytes);
}

void dequantize(const InputArray& codes, const InputArray& scales, const InputArray& factors,
                size_t block, const OutputArray& values) {
  const Fp4Matrix stored = fp4_matrix(codes, scales, factors, block);
  const FloatOutput target = float_output("values", values, stored.shape);
  nb::gil_scoped_release released;
  active_table<Fp4Kernels>().dequantize(stored, target);
}

void row_errors(const InputArray& reference, const InputArray& codes, const InputArray& scales,
                const InputArray& factors, size_t block, const OutputArray& sums) {
  const Fp4Matrix stored = fp4_matrix(codes, scales, factors, block);
  const FloatMatrix expected = float_matrix("reference", reference, stored.shape);
  Byte* target = output_bytes<double>("sums", sums, {stored.shape.rows, 3});
  nb::gil_scoped_release released;
  active_table<Fp4Kernels>().row_errors(expected, stored, target);
}

const Family family([](nb::module_& module) {
  module.def("fp4_quantize_nvfp4", quantize_nvfp4, array_arg("values"), nb::arg("global_scale"),
             nb::arg("search"), array_arg("codes"), array_arg("scales"));
  module.def("fp4_quantize_mxfp4", quantize_mxfp4, array_arg("values"), array_arg("codes"),
             array_arg("scales"));
  module.def("fp4_dequantize", dequantize, array_arg("codes"), array_arg("scales"),
             array_arg("factors"), nb::arg("block"), array_arg("values"));
  module.def("fp4_row_errors", row_errors, array_arg("reference"), array_arg("codes"),
             array_arg("scales"), array_arg("factors"), nb::arg("block"), array_arg("sums"));
});

}  // namespace
}  // namespace weighbridge
