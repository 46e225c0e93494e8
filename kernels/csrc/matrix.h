// What bindings hand to kernel bodies. Plain data only: a member function would be compiled once
// per instruction set, and the linker could give the AVX-512 copy to the baseline.
#pragma once

#include <cstddef>
#include <cstdint>

namespace weighbridge {

using std::size_t;
using Byte = unsigned char;

enum class FloatFormat { bf16, f16, f32 };

struct Shape {
  size_t rows;
  size_t cols;
};

// Row-major and contiguous, at any alignment.
struct FloatMatrix {
  const Byte* data;
  Shape shape;
  FloatFormat format;
};

struct FloatOutput {
  Byte* data;
  FloatFormat format;
};

// A matrix cut into blocks; those on the bottom and right edges may be partial.
struct Blocks {
  Shape size;  // of one block, in elements
  Shape grid;  // how many blocks there are
};

}  // namespace weighbridge
