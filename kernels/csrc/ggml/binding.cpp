#include <nanobind/stl/string.h>

#include "arguments.h"
#include "ggml/table.h"

namespace weighbridge {
namespace {

const GgmlDecoder& decoder_of(const std::string& type) {
  const GgmlKernels table = active_table<GgmlKernels>();
  for (size_t index = 0; index < table.count; ++index) {
    if (type == table.decoders[index].name) return table.decoders[index];
  }
  throw nb::value_error(("type: " + type + " is no ggml block type").c_str());
}

std::pair<size_t, size_t> block_size(const std::string& type) {
  const GgmlDecoder& decoder = decoder_of(type);
  return {decoder.block_elements, decoder.block_bytes};
}

void dequantize(const std::string& type, const InputArray& blocks, const InputArray& grid,
                const InputArray& row_scales, const OutputArray& values) {
  const GgmlDecoder& decoder = decoder_of(type);
  const Shape stored = matrix_shape("blocks", blocks);
  const size_t count = stored.cols / decoder.block_bytes;
  const GgmlRows source{
      .blocks = input_bytes<uint8_t>("blocks", blocks, {stored.rows, count * decoder.block_bytes}),
      .rows = stored.rows,
      .blocks_per_row = count,
      .grid = input_bytes<int8_t>("grid", grid, {1, decoder.grid_bytes}),
      .row_scales = input_bytes<float>("row_scales", row_scales, {stored.rows, 1}),
  };
  const FloatOutput target =
      float_output("values", values, {stored.rows, count * decoder.block_elements});
  nb::gil_scoped_release released;
  decoder.decode(source, target);
}

const Family family([](nb::module_& module) {
  module.def("ggml_block_size", block_size, nb::arg("type"));
  module.def("ggml_dequantize", dequantize, nb::arg("type"), array_arg("blocks"), array_arg("grid"),
             array_arg("row_scales"), array_arg("values"));
});

}  // namespace
}  // namespace weighbridge
