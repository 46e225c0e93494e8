// What every family's binding needs: checked views of Python arrays, and a way into the module.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>

#include "dispatch.h"
#include "matrix.h"

namespace weighbridge {

namespace nb = nanobind;

// NumPy cannot export bfloat16 or E4M3, so they arrive as uint16 and uint8.
using InputArray = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using OutputArray = nb::ndarray<nb::c_contig, nb::device::cpu>;
using BlockSize = std::pair<int64_t, int64_t>;

inline size_t block_count(size_t length, size_t block) {
  return length / block + (length % block != 0);
}

// Without noconvert, nanobind copies a strided array, and writes to the copy are lost.
constexpr auto array_arg(const char* name) { return nb::arg(name).noconvert(); }

// These raise TypeError for a wrong dtype and ValueError for a wrong shape, naming the argument.
Shape matrix_shape(const char* name, const InputArray& array);
FloatMatrix float_matrix(const char* name, const InputArray& array);
FloatMatrix float_matrix(const char* name, const InputArray& array, Shape shape);
FloatOutput float_output(const char* name, const OutputArray& array, Shape shape);
Blocks blocks_of(Shape shape, BlockSize size);
void require(const char* name, const InputArray& array, nb::dlpack::dtype dtype, Shape shape);

template <class Element>
const Byte* input_bytes(const char* name, const InputArray& array, Shape shape) {
  require(name, array, nb::dtype<Element>(), shape);
  return static_cast<const Byte*>(array.data());
}

template <class Element>
Byte* output_bytes(const char* name, const OutputArray& array, Shape shape) {
  require(name, InputArray(array), nb::dtype<Element>(), shape);
  return static_cast<Byte*>(array.data());
}

// A binding defines one static Family, whose function adds its kernels to the module on import.
struct Family {
  using Bind = void (*)(nb::module_&);
  explicit Family(Bind bind);
  static void bind_all(nb::module_& module);
};

}  // namespace weighbridge
