#include "amx/table.h"
#include "arguments.h"

namespace weighbridge {
namespace {

// Both matrices travel as bytes. A packed row is `extra` bytes longer than a plain one.
struct Operands {
  const Byte* source;
  Shape plain;
  Byte* target;
};

Operands checked(const InputArray& source, const OutputArray& target, bool packs, Shape multiple,
                 size_t extra = 0) {
  const Shape plain = matrix_shape("plain", packs ? source : InputArray(target));
  const Shape packed{plain.rows, plain.cols + extra};
  if (plain.rows % multiple.rows || plain.cols % multiple.cols) {
    throw nb::value_error("plain: expected whole blocks of rows and whole units of bytes");
  }
  return {input_bytes<uint8_t>("source", source, packs ? plain : packed), plain,
          output_bytes<uint8_t>("target", target, packs ? packed : plain)};
}

void units(const InputArray& source, size_t unit, bool packs, const OutputArray& target) {
  if (unit != 1 && unit != 2 && unit != 4) throw nb::value_error("unit: expected 1, 2 or 4");
  const auto [from, shape, to] = checked(source, target, packs, {1, unit});
  nb::gil_scoped_release released;
  const AmxKernels kernels = active_table<AmxKernels>();
  (packs ? kernels.pack : kernels.unpack)(from, shape, unit, to);
}

bool int8(const InputArray& source, bool packs, const OutputArray& target) {
  const auto [from, shape, to] =
      checked(source, target, packs, {kAmxBlockRows, 4}, kAmxCompensationBytes);
  nb::gil_scoped_release released;
  const AmxKernels kernels = active_table<AmxKernels>();
  if (!packs) return kernels.unpack_int8(from, shape, to);
  kernels.pack_int8(from, shape, to);
  return true;
}

void nibbles(const InputArray& source, bool packs, const OutputArray& target) {
  const auto [from, shape, to] = checked(source, target, packs, {kAmxBlockRows, 16});
  nb::gil_scoped_release released;
  const AmxKernels kernels = active_table<AmxKernels>();
  (packs ? kernels.pack_nibbles : kernels.unpack_nibbles)(from, shape, to);
}

const Family family([](nb::module_& module) {
  module.def("amx_units", units, array_arg("source"), nb::arg("unit"), nb::arg("packs"),
             array_arg("target"));
  module.def("amx_int8", int8, array_arg("source"), nb::arg("packs"), array_arg("target"));
  module.def("amx_nibbles", nibbles, array_arg("source"), nb::arg("packs"), array_arg("target"));
});

}  // namespace
}  // namespace weighbridge
