#include <nanobind/stl/optional.h>

#include "activations/table.h"
#include "arguments.h"
#include "threads.h"

namespace weighbridge {
namespace {

constexpr size_t kValuesPerTask = 1 << 15;

void round_rows(const InputArray& values, int64_t group_size, unsigned codes, unsigned scale_type,
                float limit, float largest_code, std::optional<float> static_scale, int threads,
                const OutputArray& rounded) {
  const Shape shape = matrix_shape("values", values);
  const Byte* source = input_bytes<float>("values", values, shape);
  Byte* target = output_bytes<float>("rounded", rounded, shape);
  const ActivationRounding rounding{blocks_of(shape, {1, group_size}).size.cols,
                                    static_cast<Codes>(codes),
                                    static_cast<ScaleType>(scale_type),
                                    limit,
                                    largest_code,
                                    static_scale.has_value(),
                                    static_scale.value_or(0)};
  nb::gil_scoped_release released;
  const auto kernel = active_table<ActivationKernels>().round_rows;
  const size_t step = 1 + kValuesPerTask / (shape.cols + 1);
  for_each_range(shape.rows, step, threads, [&](size_t begin, size_t end) {
    const size_t offset = begin * shape.cols * sizeof(float);
    kernel(source + offset, {end - begin, shape.cols}, rounding, target + offset);
  });
}

const Family family([](nb::module_& module) {
  module.def("activations_round_rows", round_rows, array_arg("values"), nb::arg("group_size"),
             nb::arg("codes"), nb::arg("scale_type"), nb::arg("limit"), nb::arg("largest_code"),
             nb::arg("static_scale").none(), nb::arg("threads"), array_arg("rounded"));
});

}  // namespace
}  // namespace weighbridge
