// Runs the integer kernels on one matrix, for an emulator. Results go to standard output.
//
// Arguments: quantize rows cols group_size format scale_format. Standard input: the values.
// Or: decode rows cols group_size bits row_bytes kind, where kind is 1 with zeros and 2 for signed
// codes. Standard input: a float32 reference, the codes, the scales, any zeros.
#include <cstdlib>
#include <string>
#include <vector>

#include "dispatch.h"
#include "integers/table.h"
#include "streams.h"

using namespace weighbridge;

namespace {

size_t bytes_of(FloatFormat format) { return format == FloatFormat::f32 ? 4 : 2; }

void quantize(Shape shape, size_t group_size, FloatFormat format, FloatFormat scale_format) {
  const auto kernels = active_table<IntegerKernels>();
  const size_t count = shape.rows * shape.cols, groups = count / group_size;
  const auto value_bytes = receive(count * bytes_of(format));
  const FloatMatrix values{value_bytes.data(), shape, format};
  send(count + shape.rows * bytes_of(scale_format),
       [&](Byte* out) { kernels.quantize_int8(values, true, out, {out + count, scale_format}); });
  const size_t before_zeros = count / 2 + groups * bytes_of(scale_format);
  for (const bool symmetric : {true, false}) {
    for (const bool search : {false, true}) {
      send(before_zeros + (symmetric ? 0 : groups), [&](Byte* out) {
        kernels.quantize_int4(values, group_size, search, out, {out + count / 2, scale_format},
                              symmetric ? nullptr : out + before_zeros);
      });
    }
  }
}

void decode(Shape shape, size_t group_size, size_t bits, size_t row_bytes, size_t kind) {
  const auto kernels = active_table<IntegerKernels>();
  const Blocks groups{{1, group_size}, {shape.rows, (shape.cols + group_size - 1) / group_size}};
  const size_t group_count = shape.rows * groups.grid.cols;
  const auto reference = receive(shape.rows * shape.cols * sizeof(float));
  const auto codes = receive(shape.rows * row_bytes);
  const auto scales = receive(group_count * sizeof(float));
  const auto zeros = receive(kind == 1 ? group_count : 0);
  const IntegerMatrix stored{codes.data(), row_bytes, bits, kind == 2, scales.data(),
                             kind == 1 ? zeros.data() : nullptr, shape, groups};
  send(reference.size(), [&](Byte* out) { kernels.dequantize(stored, {out, FloatFormat::f32}); });
  send(shape.rows * 3 * sizeof(double), [&](Byte* out) {
    kernels.row_errors({reference.data(), shape, FloatFormat::f32}, stored, out);
  });
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 7 || active_instruction_set() != InstructionSet::neon) return EXIT_FAILURE;
  const auto number = [=](int index) { return std::strtoul(argv[index], nullptr, 10); };
  const Shape shape{number(2), number(3)};
  if (argv[1] == std::string("quantize")) {
    quantize(shape, number(4), FloatFormat(number(5)), FloatFormat(number(6)));
  } else {
    decode(shape, number(4), number(5), number(6), number(7));
  }
}
