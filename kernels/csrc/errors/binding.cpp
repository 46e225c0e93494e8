#include "arguments.h"
#include "errors/table.h"

namespace weighbridge {
namespace {

void row_errors(const InputArray& reference, const InputArray& candidate, const OutputArray& sums) {
  const FloatMatrix expected = float_matrix("reference", reference);
  const FloatMatrix found = float_matrix("candidate", candidate, expected.shape);
  Byte* target = output_bytes<double>("sums", sums, {expected.shape.rows, 3});
  nb::gil_scoped_release released;
  active_table<ErrorKernels>().row_errors(expected, found, target);
}

const Family family([](nb::module_& module) {
  module.def("errors_row_errors", row_errors, array_arg("reference"), array_arg("candidate"),
             array_arg("sums"));
});

}  // namespace
}  // namespace weighbridge
