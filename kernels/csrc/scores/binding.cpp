#include <cstring>

#include "arguments.h"
#include "scores/table.h"
#include "threads.h"

namespace weighbridge {
namespace {

using Targets = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void score_tokens(const InputArray& ours, const InputArray& theirs, const Targets& targets,
                  int threads, const OutputArray& scores) {
  const Shape shape{targets.shape(0), matrix_shape("ours", ours).cols};
  const Byte* our_rows = input_bytes<float>("ours", ours, shape);
  const Byte* their_rows = input_bytes<float>("theirs", theirs, shape);
  Byte* output = output_bytes<double>("scores", scores, {shape.rows, 4});
  for (size_t row = 0; row < shape.rows; ++row) {
    if (static_cast<size_t>(targets(row)) >= shape.cols) {
      throw nb::value_error("targets: expected tokens that have a logit");
    }
  }
  nb::gil_scoped_release released;
  const auto kernel = active_table<ScoreKernels>().score;
  for_each_task(shape.rows, threads, [&](size_t row) {
    const size_t offset = row * shape.cols * sizeof(float);
    const TokenScores made =
        kernel(our_rows + offset, their_rows + offset, shape.cols, targets(row));
    std::memcpy(output + row * sizeof made, &made, sizeof made);
  });
}

const Family family([](nb::module_& module) {
  module.def("scores_score_tokens", score_tokens, array_arg("ours"), array_arg("theirs"),
             array_arg("targets"), nb::arg("threads"), array_arg("scores"));
});

}  // namespace
}  // namespace weighbridge
