#pragma once

#include "matrix.h"

namespace weighbridge {

// A weight [rows, depth] is packed as panels [rows / 16][depth][16], so that a product reads it
// front to back. Zeros fill it up to a whole strip of four panels.
inline constexpr size_t kPanelRows = 16;
inline constexpr size_t kStripRows = 64;

// So many rows of inputs are multiplied at once.
inline constexpr size_t kTileRows = 6;

// A task's rows of inputs stay in the cache while its strips pass by.
inline constexpr size_t kRowsPerTask = 264;

struct Panels {
  const Byte* data;
  size_t depth;
  FloatFormat format;
  // If there are float32 scales, one for each row of whole strips, the panels hold E4M3 codes.
  const Byte* scales;
};

// Rows of float32, `step` bytes apart.
struct Inputs {
  const Byte* data;
  size_t step;
};

struct Outputs {
  Byte* data;
  size_t step;
};

// One head of one sequence. `scratch` has attention_scratch_bytes().
struct Head {
  Inputs queries, keys, values;
  Outputs outputs;
  size_t tokens, key_width, value_width;
  float scale;
  Byte* scratch;
};

// add_outer_products fills at most so many rows of outputs at once.
inline constexpr size_t kOuterRows = 192;

struct ProductKernels {
  // The weight's elements have 1, 2 or 4 bytes.
  void (*pack)(const Byte* weight, Shape shape, size_t element_bytes, Byte* panels);
  // Fills `shape` of the outputs. The panels start at a strip.
  void (*multiply)(Inputs inputs, Panels panels, Shape shape, Outputs outputs);
  // Adds left^T right, over so many tokens, to `shape` of the outputs.
  void (*add_outer_products)(Inputs left, Inputs right, size_t tokens, Shape shape, Outputs outputs);
  size_t (*attention_scratch_bytes)(Head head);
  void (*attend)(Head head);

  // These need AVX512-BF16, and are null on other sets. A pair is two bfloat16 in a float's place.
  // Rounds both operands to bfloat16, and takes at most kRowsPerTask rows.
  void (*multiply_roughly)(Inputs inputs, Panels panels, Shape shape, Outputs outputs);
  // Zeros stand in for `second` from `second_count` on.
  void (*pair)(const Byte* first, const Byte* second, size_t count, size_t second_count, Byte* pairs);
  void (*add_outer_products_of_pairs)(Inputs left, Inputs right, size_t tokens, Shape shape,
                                      Outputs outputs);
};

}  // namespace weighbridge
