#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>

#include "arguments.h"
#include "rounding/table.h"
#include "threads.h"

namespace weighbridge {
namespace {

constexpr size_t kRowsPerTask = 64;

template <class Element>
using Vector = nb::ndarray<const Element, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Feedback = std::optional<nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>>;
using NumbersTuple = std::tuple<int, float, float, float>;

Numbers numbers_of(const NumbersTuple& fields) {
  const auto [mantissa_bits, smallest_step, lowest, highest] = fields;
  if (mantissa_bits < 0 || mantissa_bits > 21 || !(smallest_step > 0) || !(lowest < highest)) {
    throw nb::value_error("numbers: expected up to 21 bits, a positive step, and a range");
  }
  return {mantissa_bits, smallest_step, lowest, highest};
}

const float* feedback_of(const Feedback& feedback, size_t cols, size_t span) {
  if (feedback && (span > kMaxSpan || feedback->shape(0) != cols || feedback->shape(1) != span)) {
    throw nb::value_error("feedback: expected a row for each column, of a span of at most 128");
  }
  return feedback ? feedback->data() : nullptr;
}

void search(const InputArray& values, const Vector<float>& importance, const Feedback& feedback,
            bool keeps_nearest, const Vector<float>& factors, const NumbersTuple& codes,
            const NumbersTuple& scale_numbers, int threads, const OutputArray& scales,
            const std::optional<OutputArray>& zeros) {
  const auto [cols, rows] = matrix_shape("values", values);
  const size_t groups = matrix_shape("scales", InputArray(scales)).rows;
  if (!groups || cols % groups) throw nb::value_error("scales: expected groups of one size");
  if (importance.shape(0) != cols) throw nb::value_error("importance: expected one for each column");
  if (!factors.shape(0)) throw nb::value_error("factors: expected at least one");
  const size_t size = cols / groups, bands = block_count(rows, kRowsPerTask);
  const Span whole{input_bytes<float>("values", values, {cols, rows}), size, rows,
                   feedback_of(feedback, cols, size), numbers_of(codes)};
  const Numbers allowed = numbers_of(scale_numbers);
  Byte* chosen = output_bytes<float>("scales", scales, {groups, rows});
  Byte* chosen_zeros = zeros ? output_bytes<float>("zeros", *zeros, {groups, rows}) : nullptr;
  const size_t line = rows * sizeof(float);
  nb::gil_scoped_release released;
  const auto kernel = active_table<RoundingKernels>().search;
  for_each_task(groups * bands, threads, [&](size_t task) {
    const size_t group = task / bands, top = task % bands * kRowsPerTask;
    Span span = whole;
    span.values += group * size * line;
    if (span.feedback) span.feedback += group * size * size;
    const Search among{importance.data() + group * size, factors.data(), factors.shape(0), allowed,
                       keeps_nearest};
    kernel(span, among, top, std::min(top + kRowsPerTask, span.step), chosen + group * line,
           chosen_zeros ? chosen_zeros + group * line : nullptr);
  });
}

void round(const InputArray& values, const Feedback& feedback, const Vector<int64_t>& groups,
           const InputArray& scales, const std::optional<InputArray>& zeros, const NumbersTuple& codes,
           int threads, const OutputArray& steps) {
  const auto [cols, rows] = matrix_shape("values", values);
  const Shape table{matrix_shape("scales", scales).rows, rows};
  const auto is_known = [=](int64_t group) { return static_cast<size_t>(group) < table.rows; };
  if (groups.shape(0) != cols || !std::all_of(groups.data(), groups.data() + cols, is_known)) {
    throw nb::value_error("groups: expected a row of the scales for each column");
  }
  const Span span{input_bytes<float>("values", values, {cols, rows}), cols, rows,
                  feedback_of(feedback, cols, cols), numbers_of(codes)};
  const Byte* given = input_bytes<float>("scales", scales, table);
  const Byte* given_zeros = zeros ? input_bytes<float>("zeros", *zeros, table) : nullptr;
  Byte* target = output_bytes<float>("steps", steps, {cols, rows});
  nb::gil_scoped_release released;
  const auto kernel = active_table<RoundingKernels>().round;
  for_each_range(rows, kRowsPerTask, threads, [&](size_t begin, size_t end) {
    kernel(span, groups.data(), given, given_zeros, begin, end, target);
  });
}

const Family family([](nb::module_& module) {
  module.def("rounding_search", search, array_arg("values"), array_arg("importance"),
             array_arg("feedback").none(), nb::arg("keeps_nearest"), array_arg("factors"),
             nb::arg("codes"), nb::arg("scale_numbers"), nb::arg("threads"), array_arg("scales"),
             array_arg("zeros").none());
  module.def("rounding_round", round, array_arg("values"), array_arg("feedback").none(),
             array_arg("groups"), array_arg("scales"), array_arg("zeros").none(), nb::arg("codes"),
             nb::arg("threads"), array_arg("steps"));
});

}  // namespace
}  // namespace weighbridge
