// Quantizes a float32 matrix to int8, then packs and unpacks those bytes in every AMX layout.
//
// Arguments: rows cols. Standard input: the values. Standard output: the results, in this order.
#include "amx/table.h"
#include "dispatch.h"
#include "int8/table.h"
#include "streams.h"

using namespace weighbridge;

int main(int argc, char** argv) {
  if (argc != 3 || active_instruction_set() != InstructionSet::neon) return EXIT_FAILURE;
  const Shape shape{std::strtoul(argv[1], nullptr, 10), std::strtoul(argv[2], nullptr, 10)};
  const size_t count = shape.rows * shape.cols;
  const auto values = receive(count * sizeof(float));

  const auto int8 = active_table<Int8Kernels>();
  const auto quantized = send(count + shape.rows * sizeof(float), [&](Byte* out) {
    int8.quantize_rows({values.data(), shape, FloatFormat::f32}, out, out + count);
  });
  const Byte* codes = quantized.data();
  send(values.size(),
       [&](Byte* out) { int8.dequantize(codes, shape, codes + count, {out, FloatFormat::f32}); });

  const auto amx = active_table<AmxKernels>();
  for (size_t unit : {1, 2, 4}) {
    const auto packed = send(count, [&](Byte* out) { amx.pack(codes, shape, unit, out); });
    send(count, [&](Byte* out) { amx.unpack(packed.data(), shape, unit, out); });
  }
  const auto compensated = send(count + shape.rows * kAmxCompensationBytes,
                                [&](Byte* out) { amx.pack_int8(codes, shape, out); });
  send(count, [&](Byte* out) { amx.unpack_int8(compensated.data(), shape, out); });
  const auto nibbles = send(count, [&](Byte* out) { amx.pack_nibbles(codes, shape, out); });
  send(count, [&](Byte* out) { amx.unpack_nibbles(nibbles.data(), shape, out); });
}
