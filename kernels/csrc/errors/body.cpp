#include "errors/table.h"
#include "simd/error_sums.h"

namespace weighbridge {
namespace {

WEIGHBRIDGE_KERNEL void row_errors(FloatMatrix reference, FloatMatrix candidate, Byte* output) {
  const size_t cols = reference.shape.cols;
  with_format(reference.format, [=]<class Reference>(Reference) {
    with_format(candidate.format, [=]<class Candidate>(Candidate) {
      for (size_t row = 0; row < reference.shape.rows; ++row) {
        write_error_sums(output, row, [=](auto& sums) {
          for_each_vector(row * cols, (row + 1) * cols, [&](size_t index, size_t lanes) {
            sums.add(load<Reference>(reference.data, index, lanes),
                     load<Candidate>(candidate.data, index, lanes));
          });
        });
      }
    });
  });
}

}  // namespace

template <>
ErrorKernels compiled_table<ErrorKernels, kCompiledSet>() {
  return {.row_errors = row_errors};
}

}  // namespace weighbridge
