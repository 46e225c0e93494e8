#include "arguments.h"
#include "floats/table.h"

namespace weighbridge {
namespace {

void cast(const InputArray& values, const OutputArray& output) {
  const FloatMatrix source = float_matrix("values", values);
  const FloatOutput target = float_output("output", output, source.shape);
  nb::gil_scoped_release released;
  active_table<FloatKernels>().cast(source, target);
}

void amax(const InputArray& values, BlockSize block, const OutputArray& maxima) {
  const FloatMatrix source = float_matrix("values", values);
  const Blocks blocks = blocks_of(source.shape, block);
  Byte* target = output_bytes<float>("maxima", maxima, blocks.grid);
  nb::gil_scoped_release released;
  active_table<FloatKernels>().amax(source, blocks, target);
}

const Family family([](nb::module_& module) {
  module.def("floats_cast", cast, array_arg("values"), array_arg("output"));
  module.def("floats_amax", amax, array_arg("values"), nb::arg("block"), array_arg("maxima"));
});

}  // namespace
}  // namespace weighbridge
