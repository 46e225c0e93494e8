#include "arguments.h"

#include <string>
#include <vector>

namespace weighbridge {
namespace {

using nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype kFloat16{static_cast<uint8_t>(dtype_code::Float), 16, 1};

std::string describe(Shape shape) {
  return "(" + std::to_string(shape.rows) + ", " + std::to_string(shape.cols) + ")";
}

std::string describe(nb::dlpack::dtype dtype) {
  const std::string bits = std::to_string(dtype.bits);
  if (dtype == nb::dtype<uint16_t>()) return "uint16 (bfloat16)";
  if (dtype == nb::dtype<uint8_t>()) return "uint8 (8-bit codes)";
  switch (static_cast<dtype_code>(dtype.code)) {
    case dtype_code::Float:
      return "float" + bits;
    case dtype_code::Int:
      return "int" + bits;
    case dtype_code::UInt:
      return "uint" + bits;
    default:
      return "another " + bits + "-bit type";
  }
}

std::string complaint(const char* name, const std::string& expected, const std::string& found) {
  return std::string(name) + ": expected " + expected + ", found " + found;
}

FloatFormat float_format(const char* name, nb::dlpack::dtype dtype) {
  if (dtype == nb::dtype<uint16_t>()) return FloatFormat::bf16;
  if (dtype == kFloat16) return FloatFormat::f16;
  if (dtype == nb::dtype<float>()) return FloatFormat::f32;
  throw nb::type_error(complaint(name, "bfloat16, float16 or float32", describe(dtype)).c_str());
}

void require_shape(const char* name, const InputArray& array, Shape shape) {
  const Shape found = matrix_shape(name, array);
  if (found.rows != shape.rows || found.cols != shape.cols) {
    throw nb::value_error(complaint(name, "shape " + describe(shape), describe(found)).c_str());
  }
}

std::vector<Family::Bind>& families() {
  static std::vector<Family::Bind> registered;
  return registered;
}

}  // namespace

Shape matrix_shape(const char* name, const InputArray& array) {
  if (array.ndim() != 2) {
    throw nb::value_error(complaint(name, "2 dimensions", std::to_string(array.ndim())).c_str());
  }
  return {array.shape(0), array.shape(1)};
}

FloatMatrix float_matrix(const char* name, const InputArray& array) {
  return {static_cast<const Byte*>(array.data()), matrix_shape(name, array),
          float_format(name, array.dtype())};
}

FloatMatrix float_matrix(const char* name, const InputArray& array, Shape shape) {
  require_shape(name, array, shape);
  return float_matrix(name, array);
}

FloatOutput float_output(const char* name, const OutputArray& array, Shape shape) {
  require_shape(name, InputArray(array), shape);
  return {static_cast<Byte*>(array.data()), float_format(name, array.dtype())};
}

Blocks blocks_of(Shape shape, BlockSize size) {
  if (size.first < 1 || size.second < 1) throw nb::value_error("block: sizes must be positive");
  const Shape block{static_cast<size_t>(size.first), static_cast<size_t>(size.second)};
  return {block, {block_count(shape.rows, block.rows), block_count(shape.cols, block.cols)}};
}

void require(const char* name, const InputArray& array, nb::dlpack::dtype dtype, Shape shape) {
  if (array.dtype() != dtype) {
    throw nb::type_error(complaint(name, describe(dtype), describe(array.dtype())).c_str());
  }
  require_shape(name, array, shape);
}

Family::Family(Bind bind) { families().push_back(bind); }

void Family::bind_all(nb::module_& module) {
  for (Bind bind : families()) bind(module);
}

}  // namespace weighbridge
