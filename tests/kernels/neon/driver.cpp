// Runs every kernel on one matrix, without Python, so that an emulator can execute the bodies.
//
// Arguments: format rows cols block_rows block_cols grid_rows grid_cols.
// Standard input: values, codes, scales. Standard output: the results, in the order below.
#include <cstdlib>
#include <vector>

#include "dispatch.h"
#include "errors/table.h"
#include "floats/table.h"
#include "fp8/table.h"
#include "streams.h"

using namespace weighbridge;

namespace {

size_t width_of(FloatFormat format) { return format == FloatFormat::f32 ? 4 : 2; }

}  // namespace

int main(int argc, char** argv) {
  if (argc != 8 || active_instruction_set() != InstructionSet::neon) return EXIT_FAILURE;
  const auto number = [=](int position) { return std::strtoul(argv[position], nullptr, 10); };
  const auto format = static_cast<FloatFormat>(number(1));
  const Shape shape{number(2), number(3)};
  const Blocks blocks{{number(4), number(5)}, {number(6), number(7)}};
  const size_t count = shape.rows * shape.cols;
  const size_t grid_bytes = blocks.grid.rows * blocks.grid.cols * sizeof(float);
  const size_t sums_bytes = shape.rows * 3 * sizeof(double);

  const auto value_bytes = receive(count * width_of(format));
  const auto codes = receive(count);
  const auto scale_bytes = receive(grid_bytes);
  const FloatMatrix values{value_bytes.data(), shape, format};
  const BlockScales scales{scale_bytes.data(), blocks};

  const auto errors = active_table<ErrorKernels>();
  const auto floats = active_table<FloatKernels>();
  const auto fp8 = active_table<Fp8Kernels>();
  for (FloatFormat to : {FloatFormat::bf16, FloatFormat::f16, FloatFormat::f32}) {
    const size_t size = count * width_of(to);
    send(size, [&](Byte* out) { floats.cast(values, {out, to}); });
    send(size, [&](Byte* out) { fp8.dequantize(codes.data(), shape, scales, {out, to}); });
  }
  send(grid_bytes, [&](Byte* out) { floats.amax(values, blocks, out); });
  send(count, [&](Byte* out) { fp8.quantize(values, scales, out); });
  send(count + shape.rows * sizeof(float),
       [&](Byte* out) { fp8.quantize_rows(values, 448, out, out + count); });
  send(sums_bytes, [&](Byte* out) { fp8.row_errors(values, codes.data(), scales, out); });
  send(sums_bytes, [&](Byte* out) {
    std::vector<Byte> restored(count * sizeof(float));
    fp8.dequantize(codes.data(), shape, scales, {restored.data(), FloatFormat::f32});
    errors.row_errors(values, {restored.data(), shape, FloatFormat::f32}, out);
  });
}
