// Decodes ggml blocks to each float format, without Python.
//
// Arguments: type rows blocks_per_row. Standard input: blocks, grid, row scales.
#include <cstdlib>
#include <cstring>

#include "dispatch.h"
#include "ggml/table.h"
#include "streams.h"

using namespace weighbridge;

int main(int argc, char** argv) {
  if (argc != 4 || active_instruction_set() != InstructionSet::neon) return EXIT_FAILURE;
  const size_t rows = std::strtoul(argv[2], nullptr, 10), count = std::strtoul(argv[3], nullptr, 10);
  const GgmlDecoder* decoder = active_table<GgmlKernels>().decoders;
  while (std::strcmp(decoder->name, argv[1])) ++decoder;
  const auto blocks = receive(rows * count * decoder->block_bytes);
  const auto grid = receive(decoder->grid_bytes);
  const auto scales = receive(rows * sizeof(float));
  for (FloatFormat to : {FloatFormat::bf16, FloatFormat::f16, FloatFormat::f32}) {
    send(rows * count * decoder->block_elements * (to == FloatFormat::f32 ? 4 : 2), [&](Byte* out) {
      decoder->decode({blocks.data(), rows, count, grid.data(), scales.data()}, {out, to});
    });
  }
}
