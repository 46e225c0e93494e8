#include <nanobind/stl/optional.h>
#include <omp.h>

#include <algorithm>
#include <memory>
#include <string>

#include "arguments.h"
#include "products/table.h"
#include "threads.h"

namespace weighbridge {
namespace {

constexpr size_t kTasksPerThread = 4;
constexpr size_t kRowsWorthPairing = 48;

using Heads = nb::ndarray<const float, nb::ndim<4>, nb::device::cpu>;
using OutputHeads = nb::ndarray<float, nb::ndim<4>, nb::device::cpu>;

// Intel's processors have the instruction too, but it is no faster there than float32's.
bool pairs_are_faster() {
#if defined(__x86_64__)
  return active_table<ProductKernels>().pair && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Pairs the first half of the rows with the second.
std::unique_ptr<Byte[]> in_pairs(const Byte* values, Shape shape, int threads) {
  const size_t half = block_count(shape.rows, 2) * shape.cols, rest = shape.rows * shape.cols - half;
  std::unique_ptr<Byte[]> pairs(new Byte[half * sizeof(float)]);
  const auto kernel = active_table<ProductKernels>().pair;
  for_each_range(half, 1 << 16, threads, [&](size_t begin, size_t end) {
    const size_t from = std::min(begin, rest);
    kernel(values + begin * sizeof(float), values + (half + from) * sizeof(float), end - begin,
           std::min(end, rest) - from, pairs.get() + begin * sizeof(float));
  });
  return pairs;
}

// Panels travel as a matrix with a row for each.
Shape panel_shape(Shape weight) {
  return {block_count(weight.rows, kStripRows) * kStripRows / kPanelRows, weight.cols * kPanelRows};
}

void pack(const InputArray& values, const OutputArray& panels) {
  const bool has_codes = values.dtype() == nb::dtype<uint8_t>();
  const Shape shape = has_codes ? matrix_shape("values", values) : float_matrix("values", values).shape;
  require("panels", InputArray(panels), values.dtype(), panel_shape(shape));
  nb::gil_scoped_release released;
  active_table<ProductKernels>().pack(static_cast<const Byte*>(values.data()), shape,
                                      values.itemsize(), static_cast<Byte*>(panels.data()));
}

Panels panels_of(const InputArray& panels, const std::optional<InputArray>& scales, Shape weight) {
  const Shape shape = panel_shape(weight);
  if (scales) {
    return {input_bytes<uint8_t>("panels", panels, shape), weight.cols, {},
            input_bytes<float>("scales", *scales, {shape.rows * kPanelRows, 1})};
  }
  const FloatMatrix floats = float_matrix("panels", panels, shape);
  return {floats.data, weight.cols, floats.format, nullptr};
}

void multiply(const InputArray& inputs, const InputArray& panels,
              const std::optional<InputArray>& scales, bool may_be_rough, int threads,
              const OutputArray& outputs) {
  const Shape shape = matrix_shape("inputs", inputs);
  const size_t rows = shape.rows, depth = shape.cols;
  const size_t cols = matrix_shape("outputs", InputArray(outputs)).cols;
  const Byte* source = input_bytes<float>("inputs", inputs, shape);
  const Panels weight = panels_of(panels, scales, {cols, depth});
  Byte* target = output_bytes<float>("outputs", outputs, {rows, cols});
  if (!depth) throw nb::value_error("inputs: expected at least one column");
  if (!rows || !cols) return;
  const size_t row_bytes = depth * panels.itemsize();
  const size_t bands = block_count(rows, kRowsPerTask), strips = block_count(cols, kStripRows);
  const size_t wanted = block_count(kTasksPerThread * std::max(threads, 1), bands);
  const size_t width = block_count(strips, wanted) * kStripRows;
  const size_t per_band = block_count(cols, width);
  const size_t height = block_count(rows, kTileRows * bands) * kTileRows;
  nb::gil_scoped_release released;
  const auto kernels = active_table<ProductKernels>();
  const bool is_rough = may_be_rough && rows >= kRowsWorthPairing && pairs_are_faster();
  const auto kernel = is_rough ? kernels.multiply_roughly : kernels.multiply;
  for_each_task(block_count(rows, height) * per_band, threads, [&](size_t task) {
    const size_t top = task / per_band * height, left = task % per_band * width;
    kernel({source + top * depth * sizeof(float), depth * sizeof(float)},
           {weight.data + left * row_bytes, depth, weight.format,
            weight.scales ? weight.scales + left * sizeof(float) : nullptr},
           {std::min(height, rows - top), std::min(width, cols - left)},
           {target + (top * cols + left) * sizeof(float), cols * sizeof(float)});
  });
}

void add_outer_products(const InputArray& left, const InputArray& right, bool lower_half,
                        bool may_be_rough, int threads, const OutputArray& sums) {
  constexpr size_t kWidth = 12 * kStripRows;
  size_t tokens = matrix_shape("left", left).rows;
  const Shape shape{left.shape(1), matrix_shape("right", right).cols};
  const Byte* first = input_bytes<float>("left", left, {tokens, shape.rows});
  const Byte* second = input_bytes<float>("right", right, {tokens, shape.cols});
  Byte* target = output_bytes<float>("sums", sums, shape);
  const size_t height = shape.rows < 8 * kOuterRows ? kOuterRows / 2 : kOuterRows;
  const size_t bands = block_count(shape.rows, height), per_band = block_count(shape.cols, kWidth);
  nb::gil_scoped_release released;
  auto kernel = active_table<ProductKernels>().add_outer_products;
  std::unique_ptr<Byte[]> left_pairs, right_pairs;
  if (may_be_rough && pairs_are_faster()) {
    left_pairs = in_pairs(first, {tokens, shape.rows}, threads);
    if (second != first || shape.cols != shape.rows) {
      right_pairs = in_pairs(second, {tokens, shape.cols}, threads);
    }
    first = left_pairs.get();
    second = right_pairs ? right_pairs.get() : first;
    tokens = block_count(tokens, 2);
    kernel = active_table<ProductKernels>().add_outer_products_of_pairs;
  }
  for_each_task(bands * per_band, threads, [&](size_t task) {
    // In a lower half the last bands are the widest, so they go first.
    const size_t top = (bands - 1 - task / per_band) * height, col = task % per_band * kWidth;
    const size_t rows = std::min(height, shape.rows - top);
    const size_t end = std::min(shape.cols, lower_half ? top + rows : shape.cols);
    if (col >= end) return;
    kernel({first + top * sizeof(float), shape.rows * sizeof(float)},
           {second + col * sizeof(float), shape.cols * sizeof(float)}, tokens,
           {rows, std::min(kWidth, end - col)},
           {target + (top * shape.cols + col) * sizeof(float), shape.cols * sizeof(float)});
  });
}

template <class Array>
void require_heads(const char* name, const Array& array, const Heads& queries, size_t heads,
                   size_t width) {
  const bool fits = array.shape(0) == queries.shape(0) && array.shape(1) == heads &&
                    array.shape(2) == queries.shape(2) && array.shape(3) == width;
  if (!fits || !array.size() || (width > 1 && array.stride(3) != 1) || array.stride(2) < 0) {
    const std::string problem = ": expected [batch, heads, tokens, width] with contiguous rows";
    throw nb::value_error((name + problem + " that fits the other arrays").c_str());
  }
}

template <class Rows, class Array>
Rows rows_of(const Array& array, size_t sequence, size_t head) {
  auto* first = array.data() + sequence * array.stride(0) + head * array.stride(1);
  return {reinterpret_cast<decltype(Rows::data)>(first), array.stride(2) * sizeof(float)};
}

void attend(const Heads& queries, const Heads& keys, const Heads& values, float scale, int threads,
            const OutputHeads& outputs) {
  const size_t heads = queries.shape(1), shared = keys.shape(1);
  require_heads("queries", queries, queries, heads, queries.shape(3));
  require_heads("keys", keys, queries, shared && heads % shared == 0 ? shared : heads,
                queries.shape(3));
  require_heads("values", values, queries, shared, values.shape(3));
  require_heads("outputs", outputs, queries, heads, values.shape(3));
  const Head sizes{.tokens = queries.shape(2),
                   .key_width = queries.shape(3),
                   .value_width = values.shape(3),
                   .scale = scale};
  const auto kernels = active_table<ProductKernels>();
  const size_t size = kernels.attention_scratch_bytes(sizes);
  size_t room = std::max(threads, 1) * size + 64;
  const std::unique_ptr<Byte[]> memory(new Byte[room]);
  void* scratch = memory.get();
  std::align(64, room - 64, scratch, room);
  nb::gil_scoped_release released;
  for_each_task(queries.shape(0) * heads, threads, [&](size_t task) {
    const size_t sequence = task / heads, number = task % heads;
    Head head = sizes;
    head.queries = rows_of<Inputs>(queries, sequence, number);
    head.keys = rows_of<Inputs>(keys, sequence, number / (heads / shared));
    head.values = rows_of<Inputs>(values, sequence, number / (heads / shared));
    head.outputs = rows_of<Outputs>(outputs, sequence, number);
    head.scratch = static_cast<Byte*>(scratch) + omp_get_thread_num() * size;
    kernels.attend(head);
  });
}

const Family family([](nb::module_& module) {
  module.def("products_pack", pack, array_arg("values"), array_arg("panels"));
  module.def("products_multiply", multiply, array_arg("inputs"), array_arg("panels"),
             array_arg("scales").none(), nb::arg("may_be_rough"), nb::arg("threads"), array_arg("outputs"));
  module.def("products_add_outer_products", add_outer_products, array_arg("left"),
             array_arg("right"), nb::arg("lower_half"), nb::arg("may_be_rough"), nb::arg("threads"),
             array_arg("sums"));
  module.def("products_attend", attend, array_arg("queries"), array_arg("keys"),
             array_arg("values"), nb::arg("scale"), nb::arg("threads"), array_arg("outputs"));
});

}  // namespace
}  // namespace weighbridge
