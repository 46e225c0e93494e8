#include "products/tiles.h"

namespace weighbridge {
namespace {

// So much of a strip's depth stays in the cache while the rows pass by.
constexpr size_t kDepthStep = 768;
// Fewer rows decode their weights as they use them, since memory sets their pace.
constexpr size_t kRowsWorthDecoding = 48;
constexpr size_t kQueryRows = 4 * kTileRows;

WEIGHBRIDGE_KERNEL void pack(const Byte* weight, Shape shape, size_t element_bytes, Byte* panels) {
  const Rows<const Byte*> rows{weight, shape.cols * element_bytes};
  if (element_bytes == 1) return pack_panels<uint8_t>(rows, shape, panels);
  if (element_bytes == 2) return pack_panels<uint16_t>(rows, shape, panels);
  pack_panels<uint32_t>(rows, shape, panels);
}

template <class Format>
WEIGHBRIDGE_KERNEL Strip decoded(Strip strip, Byte* target) {
  const size_t count = strip.depth * kPanelRows;
  for (size_t panel = 0; panel < kStripRows / kPanelRows; ++panel) {
    for (size_t index = 0; index < count; index += kLanes) {
      const Byte* weights = strip.data + panel * strip.step + index * Format::kBytes;
      const F32s values = load_weights<Format>(weights, strip, panel * kPanelRows + index % kPanelRows);
      store<F32>(target, panel * count + index, kLanes, values);
    }
  }
  return {target, count * sizeof(float), strip.depth, strip.cols, strip.continues, nullptr};
}

template <class Format>
Strip strip_of(Panels panels, size_t start, size_t depth, size_t left, Shape shape) {
  const size_t line = kPanelRows * Format::kBytes, panel_bytes = panels.depth * line;
  return {.data = panels.data + left / kPanelRows * panel_bytes + start * line,
          .step = panel_bytes,
          .depth = depth,
          .cols = smaller(kStripRows, shape.cols - left),
          .continues = start > 0,
          .scales = panels.scales ? panels.scales + left * sizeof(float) : nullptr};
}

template <class Format>
void multiply_as(Inputs inputs, Panels panels, Shape shape, Outputs outputs) {
  alignas(64) Byte wide[kDepthStep * kStripRows * sizeof(float)];
  const bool has_many_rows = shape.rows >= kRowsWorthDecoding;
  const size_t step = has_many_rows ? kDepthStep : panels.depth;
  for (size_t start = 0; start < panels.depth; start += step) {
    const Inputs part{inputs.data + start * sizeof(float), inputs.step};
    for (size_t left = 0; left < shape.cols; left += kStripRows) {
      const Strip strip = strip_of<Format>(panels, start, smaller(step, panels.depth - start), left, shape);
      const Outputs target{outputs.data + left * sizeof(float), outputs.step};
      if (has_many_rows) {
        multiply_strip<F32>(part, shape.rows, decoded<Format>(strip, wide), target);
      } else {
        multiply_strip<Format>(part, shape.rows, strip, target);
      }
    }
  }
}

void multiply(Inputs inputs, Panels panels, Shape shape, Outputs outputs) {
  if (panels.scales) return multiply_as<E4M3>(inputs, panels, shape, outputs);
  with_format(panels.format,
              [=]<class Format>(Format) { multiply_as<Format>(inputs, panels, shape, outputs); });
}

WEIGHBRIDGE_KERNEL void transpose_floats(Inputs source, Shape shape, Outputs target) {
  for (size_t top = 0; top < shape.rows; top += kSide<uint32_t>) {
    for (size_t left = 0; left < shape.cols; left += kSide<uint32_t>) {
      transpose_part<uint32_t>({source.data, source.step}, {target.data, target.step}, top, left, shape);
    }
  }
}

// Here the rows are the depth, so they need no transposing. Zeros fill the last strip.
WEIGHBRIDGE_KERNEL void copy_into_panels(Inputs source, Shape shape, Byte* panels) {
  for (size_t row = 0; row < shape.rows; ++row) {
    for (size_t col = 0; col < whole_strips(shape.cols); col += kLanes) {
      const size_t lanes = col < shape.cols ? smaller(kLanes, shape.cols - col) : 0;
      const size_t place = (col / kPanelRows * shape.rows + row) * kPanelRows + col % kPanelRows;
      store<F32>(panels, place, kLanes, load<F32>(source.data + row * source.step, col, lanes));
    }
  }
}

template <class Format>
void add_outer_products(Inputs left, Inputs right, size_t tokens, Shape shape, Outputs outputs) {
  // A line of padding keeps the rows from evicting each other from the cache.
  constexpr size_t kTokens = 256, kRowBytes = (kTokens + 16) * sizeof(float);
  alignas(64) Byte rows[kOuterRows * kRowBytes], panels[kTokens * kStripRows * sizeof(float)];
  for (size_t start = 0; start < tokens; start += kTokens) {
    const size_t depth = smaller(kTokens, tokens - start);
    transpose_floats({left.data + start * left.step, left.step}, {depth, shape.rows}, {rows, kRowBytes});
    for (size_t col = 0; col < shape.cols; col += kStripRows) {
      const size_t cols = smaller(kStripRows, shape.cols - col), offset = col * sizeof(float);
      copy_into_panels({right.data + start * right.step + offset, right.step}, {depth, cols}, panels);
      const Strip strip{panels, depth * kPanelRows * sizeof(float), depth, cols, true, nullptr};
      multiply_strip<Format>({rows, kRowBytes}, shape.rows, strip, {outputs.data + offset, outputs.step});
    }
  }
}

inline F32s paired(F32s first, F32s second) {
  return (F32s)(((U32s)first + 0x8000) >> 16 | (((U32s)second + 0x8000) & 0xFFFF0000));
}

WEIGHBRIDGE_KERNEL void pair(const Byte* first, const Byte* second, size_t count, size_t second_count,
                             Byte* pairs) {
  for_each_vector(0, count, [=](size_t index, size_t lanes) {
    const size_t others = index < second_count ? smaller(lanes, second_count - index) : 0;
    store<F32>(pairs, index, lanes, paired(load<F32>(first, index, lanes), load<F32>(second, index, others)));
  });
}

// The first half of the depth is paired with the second, which needs no shuffle.
template <class Format>
WEIGHBRIDGE_KERNEL Strip in_pairs(Strip strip, Byte* target) {
  const size_t depth = (strip.depth + 1) / 2, count = depth * kPanelRows;
  for (size_t panel = 0; panel < kStripRows / kPanelRows; ++panel) {
    const auto weights = [&](size_t index) {
      if (index >= strip.depth * kPanelRows) return F32s{};
      const Byte* place = strip.data + panel * strip.step + index * Format::kBytes;
      return load_weights<Format>(place, strip, panel * kPanelRows + index % kPanelRows);
    };
    for (size_t index = 0; index < count; index += kLanes) {
      store<F32>(target, panel * count + index, kLanes, paired(weights(index), weights(index + count)));
    }
  }
  return {target, count * sizeof(float), depth, strip.cols, strip.continues, nullptr};
}

template <class Format>
void multiply_roughly_as(Inputs inputs, Panels panels, Shape shape, Outputs outputs) {
  constexpr size_t kRowBytes = (kDepthStep / 2 + 16) * sizeof(float);
  alignas(64) Byte rows[kRowsPerTask * kRowBytes], weights[kDepthStep / 2 * kStripRows * sizeof(float)];
  for (size_t start = 0; start < panels.depth; start += kDepthStep) {
    const size_t depth = smaller(kDepthStep, panels.depth - start), half = (depth + 1) / 2;
    for (size_t row = 0; row < shape.rows; ++row) {
      const Byte* first = inputs.data + row * inputs.step + start * sizeof(float);
      pair(first, first + half * sizeof(float), half, depth - half, rows + row * kRowBytes);
    }
    for (size_t left = 0; left < shape.cols; left += kStripRows) {
      const Strip strip = in_pairs<Format>(strip_of<Format>(panels, start, depth, left, shape), weights);
      multiply_strip<Pairs>({rows, kRowBytes}, shape.rows, strip,
                            {outputs.data + left * sizeof(float), outputs.step});
    }
  }
}

void multiply_roughly(Inputs inputs, Panels panels, Shape shape, Outputs outputs) {
  if (panels.scales) return multiply_roughly_as<E4M3>(inputs, panels, shape, outputs);
  with_format(panels.format,
              [=]<class Format>(Format) { multiply_roughly_as<Format>(inputs, panels, shape, outputs); });
}

// The scratch holds the keys and the values as panels, and some queries' weights for each token.
size_t key_bytes(Head head) { return whole_strips(head.tokens) * head.key_width * sizeof(float); }

size_t value_bytes(Head head) {
  return whole_strips(head.value_width) * head.tokens * sizeof(float);
}

// A line of padding keeps the rows from evicting each other from the cache.
size_t weight_row_bytes(Head head) { return (whole_strips(head.tokens) + 16) * sizeof(float); }

size_t attention_scratch_bytes(Head head) {
  return key_bytes(head) + value_bytes(head) + kQueryRows * weight_row_bytes(head);
}

WEIGHBRIDGE_KERNEL void pack_keys_and_values(Head head, Byte* keys, Byte* values) {
  pack_panels<uint32_t>({head.keys.data, head.keys.step}, {head.tokens, head.key_width}, keys);
  copy_into_panels(head.values, {head.tokens, head.value_width}, values);
}

// Turns the first `seen` products into weights, and those up to `count` into zeros. Returns the
// weights' sum, by which the output is divided.
WEIGHBRIDGE_KERNEL float weigh(Byte* products, size_t seen, size_t count, float scale) {
  const F32s nothing = splat(-__builtin_inff());
  const auto scaled = [=](size_t index) {
    const F32s values = load<F32>(products, index, kLanes) * scale;
    return lane_numbers() + (uint32_t)index < (uint32_t)seen ? values : nothing;
  };
  F32s largest = nothing, sums{};
  for (size_t index = 0; index < seen; index += kLanes) largest = larger(scaled(index), largest);
  const float peak = largest_lane(largest);
  for (size_t index = 0; index < count; index += kLanes) {
    const F32s weights = exponential(scaled(index) - peak);
    sums += weights;
    store<F32>(products, index, kLanes, weights);
  }
  return sum_of_lanes(sums);
}

WEIGHBRIDGE_KERNEL void divide(Byte* row, size_t count, float divisor) {
  for_each_vector(0, count, [=](size_t index, size_t lanes) {
    store<F32>(row, index, lanes, load<F32>(row, index, lanes) / divisor);
  });
}

void attend(Head head) {
  Byte* keys = head.scratch;
  Byte* values = keys + key_bytes(head);
  const Outputs weights{values + value_bytes(head), weight_row_bytes(head)};
  const size_t value_step = head.tokens * kPanelRows * sizeof(float);
  pack_keys_and_values(head, keys, values);
  for (size_t top = 0; top < head.tokens; top += kQueryRows) {
    const size_t rows = smaller(kQueryRows, head.tokens - top), seen = top + rows;
    const Inputs queries{head.queries.data + top * head.queries.step, head.queries.step};
    multiply_as<F32>(queries, {keys, head.key_width, FloatFormat::f32, nullptr},
                     {rows, whole_strips(seen)}, weights);
    float sums[kQueryRows];
    for (size_t row = 0; row < rows; ++row) {
      sums[row] = weigh(weights.data + row * weights.step, top + row + 1, seen, head.scale);
    }
    Byte* outputs = head.outputs.data + top * head.outputs.step;
    for (size_t left = 0; left < head.value_width; left += kStripRows) {
      const Strip strip{values + left / kPanelRows * value_step, value_step, seen,
                        smaller(kStripRows, head.value_width - left), false, nullptr};
      multiply_strip<F32>({weights.data, weights.step}, rows, strip,
                          {outputs + left * sizeof(float), head.outputs.step});
    }
    for (size_t row = 0; row < rows; ++row) {
      divide(outputs + row * head.outputs.step, head.value_width, sums[row]);
    }
  }
}

}  // namespace

template <>
ProductKernels compiled_table<ProductKernels, kCompiledSet>() {
  constexpr bool kHasPairs = kCompiledSet == InstructionSet::avx512;
  return {.pack = pack,
          .multiply = multiply,
          .add_outer_products = add_outer_products<F32>,
          .attention_scratch_bytes = attention_scratch_bytes,
          .attend = attend,
          .multiply_roughly = kHasPairs ? multiply_roughly : nullptr,
          .pair = kHasPairs ? pair : nullptr,
          .add_outer_products_of_pairs = kHasPairs ? add_outer_products<Pairs> : nullptr};
}

}  // namespace weighbridge
