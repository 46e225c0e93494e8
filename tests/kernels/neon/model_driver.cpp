// Runs the kernels of a running model on one float32 matrix.
//
// Arguments: rows cols. Standard input: the values. Standard output: the results, in this order.
#include <cstring>

#include "activations/table.h"
#include "dispatch.h"
#include "products/table.h"
#include "scores/table.h"
#include "streams.h"

using namespace weighbridge;

int main(int argc, char** argv) {
  if (argc != 3 || active_instruction_set() != InstructionSet::neon) return EXIT_FAILURE;
  const Shape shape{std::strtoul(argv[1], nullptr, 10), std::strtoul(argv[2], nullptr, 10)};
  const size_t step = shape.cols * sizeof(float);
  const auto values = receive(shape.rows * step);
  const Inputs rows{values.data(), step};

  const auto products = active_table<ProductKernels>();
  std::vector<Byte> panels((shape.rows + kStripRows) * step);
  products.pack(values.data(), shape, sizeof(float), panels.data());
  send(shape.rows * shape.rows * sizeof(float), [&](Byte* out) {
    products.multiply(rows, {panels.data(), shape.cols, FloatFormat::f32, nullptr},
                      {shape.rows, shape.rows}, {out, shape.rows * sizeof(float)});
  });
  send(values.size(), [&](Byte* out) {
    Head head{rows, rows, rows, {out, step}, shape.rows, shape.cols, shape.cols, 0.01f, nullptr};
    std::vector<Byte> scratch(products.attention_scratch_bytes(head));
    head.scratch = scratch.data();
    products.attend(head);
  });
  for (Codes codes : {Codes::e4m3, Codes::int8, Codes::nvfp4, Codes::mxfp4}) {
    const ActivationRounding rounding{16, codes, ScaleType::float32, 127, 448, codes == Codes::nvfp4, 0.5f};
    send(values.size(), [&](Byte* out) {
      active_table<ActivationKernels>().round_rows(values.data(), shape, rounding, out);
    });
  }
  send(sizeof(TokenScores), [&](Byte* out) {
    const auto scores = active_table<ScoreKernels>().score(rows.data, rows.data + step, shape.cols, 1);
    std::memcpy(out, &scores, sizeof scores);
  });
}
