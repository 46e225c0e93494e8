#include "arguments.h"
#include "fp8/table.h"

namespace weighbridge {
namespace {

BlockScales block_scales(const InputArray& scales, Shape shape, BlockSize block) {
  const Blocks blocks = blocks_of(shape, block);
  return {input_bytes<float>("scales", scales, blocks.grid), blocks};
}

void quantize(const InputArray& values, const InputArray& scales, BlockSize block,
              const OutputArray& codes) {
  const FloatMatrix source = float_matrix("values", values);
  const BlockScales divisors = block_scales(scales, source.shape, block);
  Byte* target = output_bytes<uint8_t>("codes", codes, source.shape);
  nb::gil_scoped_release released;
  active_table<Fp8Kernels>().quantize(source, divisors, target);
}

void quantize_rows(const InputArray& values, float limit, const OutputArray& codes,
                   const OutputArray& scales) {
  const FloatMatrix source = float_matrix("values", values);
  Byte* code_bytes = output_bytes<uint8_t>("codes", codes, source.shape);
  Byte* scale_bytes = output_bytes<float>("scales", scales, {source.shape.rows, 1});
  nb::gil_scoped_release released;
  active_table<Fp8Kernels>().quantize_rows(source, limit, code_bytes, scale_bytes);
}

void dequantize(const InputArray& codes, const InputArray& scales, BlockSize block,
                const OutputArray& values) {
  const Shape shape = matrix_shape("codes", codes);
  const Byte* source = input_bytes<uint8_t>("codes", codes, shape);
  const BlockScales factors = block_scales(scales, shape, block);
  const FloatOutput target = float_output("values", values, shape);
  nb::gil_scoped_release released;
  active_table<Fp8Kernels>().dequantize(source, shape, factors, target);
}

void row_errors(const InputArray& reference, const InputArray& codes, const InputArray& scales,
                BlockSize block, const OutputArray& sums) {
  const FloatMatrix expected = float_matrix("reference", reference);
  const Byte* found = input_bytes<uint8_t>("codes", codes, expected.shape);
  const BlockScales factors = block_scales(scales, expected.shape, block);
  Byte* target = output_bytes<double>("sums", sums, {expected.shape.rows, 3});
  nb::gil_scoped_release released;
  active_table<Fp8Kernels>().row_errors(expected, found, factors, target);
}

const Family family([](nb::module_& module) {
  module.def("fp8_quantize", quantize, array_arg("values"), array_arg("scales"), nb::arg("block"),
             array_arg("codes"));
  module.def("fp8_quantize_rows", quantize_rows, array_arg("values"), nb::arg("limit"),
             array_arg("codes"), array_arg("scales"));
  module.def("fp8_dequantize", dequantize, array_arg("codes"), array_arg("scales"),
             nb::arg("block"), array_arg("values"));
  module.def("fp8_row_errors", row_errors, array_arg("reference"), array_arg("codes"),
             array_arg("scales"), nb::arg("block"), array_arg("sums"));
});

}  // namespace
}  // namespace weighbridge
