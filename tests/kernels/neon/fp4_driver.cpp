// Runs the FP4 kernels on one float32 matrix, for an emulator.
//
// Arguments: rows cols. Standard input: the values, the global scale, NVFP4's factors.
// Standard output: the results, in the order below.
#include <cstdlib>
#include <cstring>
#include <vector>

#include "dispatch.h"
#include "fp4/table.h"
#include "streams.h"

using namespace weighbridge;

int main(int argc, char** argv) {
  if (argc != 3 || active_instruction_set() != InstructionSet::neon) return EXIT_FAILURE;
  const Shape shape{std::strtoul(argv[1], nullptr, 10), std::strtoul(argv[2], nullptr, 10)};
  const size_t count = shape.rows * shape.cols;
  const auto value_bytes = receive(count * sizeof(float));
  float global_scale;
  std::memcpy(&global_scale, receive(sizeof(float)).data(), sizeof(float));
  const auto factors = receive(256 * sizeof(float));
  const FloatMatrix values{value_bytes.data(), shape, FloatFormat::f32};
  const auto fp4 = active_table<Fp4Kernels>();

  send(count / 2 + count / kMxfp4Block,
       [&](Byte* out) { fp4.quantize_mxfp4(values, out, out + count / 2); });
  for (const bool search : {false, true}) {
    std::vector<Byte> stored(count / 2 + count / kNvfp4Block);
    Byte* scales = stored.data() + count / 2;
    fp4.quantize_nvfp4(values, global_scale, search, stored.data(), scales);
    send(stored.size(), [&](Byte* out) { std::memcpy(out, stored.data(), stored.size()); });
    const Fp4Matrix matrix{stored.data(), scales, factors.data(), shape, kNvfp4Block};
    send(count * sizeof(float), [&](Byte* out) { fp4.dequantize(matrix, {out, values.format}); });
  }
}
