// Vector types and loops for the instruction set being compiled. Only bodies include simd/.
//
// Everything here has internal linkage, and bodies call no std:: templates: the linker keeps one
// copy of a shared inline function, which may use instructions that the CPU lacks.
#pragma once

#include "dispatch.h"
#include "matrix.h"

#if defined(WEIGHBRIDGE_AVX2) || defined(WEIGHBRIDGE_AVX512)
// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(WEIGHBRIDGE_NEON)
#include <arm_neon.h>
#endif

// Marks a table entry. Inlining all it calls keeps vectors in registers and folds lane counts.
#define WEIGHBRIDGE_KERNEL __attribute__((flatten))

namespace weighbridge {
namespace {

#if defined(WEIGHBRIDGE_AVX512)
constexpr InstructionSet kCompiledSet = InstructionSet::avx512;
constexpr size_t kLanes = 16;
#elif defined(WEIGHBRIDGE_AVX2)
constexpr InstructionSet kCompiledSet = InstructionSet::avx2;
constexpr size_t kLanes = 8;
#elif defined(WEIGHBRIDGE_NEON)
constexpr InstructionSet kCompiledSet = InstructionSet::neon;
constexpr size_t kLanes = 4;
#else
constexpr InstructionSet kCompiledSet = InstructionSet::baseline;
constexpr size_t kLanes = 4;
#endif

// All have kLanes lanes. A C-style cast between two of one size keeps the bits.
using F32s = float __attribute__((vector_size(4 * kLanes)));
using I32s = int32_t __attribute__((vector_size(4 * kLanes)));
using U32s = uint32_t __attribute__((vector_size(4 * kLanes)));
using U16s = uint16_t __attribute__((vector_size(2 * kLanes)));
using I8s = int8_t __attribute__((vector_size(kLanes)));
using U8s = uint8_t __attribute__((vector_size(kLanes)));

// Scalars, or vectors lane by lane.
template <class T>
T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
T larger(T a, T b) {
  return a > b ? a : b;
}

inline I32s splat(int32_t value) { return I32s{} + value; }

inline U32s lane_numbers() {
  U32s numbers{};
  for (size_t lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Unaligned access to a scalar or a vector.
template <class T>
T read(const Byte* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
void write(Byte* target, T value) {
  __builtin_memcpy(target, &value, sizeof value);
}

// Calls visit(index, lanes) over [begin, end); lanes is kLanes in all but perhaps the last call.
template <class Visit>
void for_each_vector(size_t begin, size_t end, Visit visit) {
  size_t index = begin;
  for (; index + kLanes <= end; index += kLanes) visit(index, kLanes);
  if (index < end) visit(index, end - index);
}

// Calls visit(block, begin, end) for each block that crosses a row, with flat row-major indices
// into the grid and into the matrix.
template <class Visit>
void for_each_block_in_row(Shape shape, Blocks blocks, size_t row, Visit visit) {
  size_t block = row / blocks.size.rows * blocks.grid.cols;
  const size_t row_end = (row + 1) * shape.cols;
  for (size_t begin = row * shape.cols; begin < row_end; begin += blocks.size.cols) {
    visit(block++, begin, begin + smaller(blocks.size.cols, row_end - begin));
  }
}

// A Format has a vector type Packed, kBytes per element, decode(Packed) and encode(F32s).
// Lanes beyond `lanes` are read as zero bits and are not written.
template <class Format>
F32s load(const Byte* elements, size_t index, size_t lanes) {
  const Byte* source = elements + index * Format::kBytes;
  if (lanes == kLanes) return Format::decode(read<typename Format::Packed>(source));
  typename Format::Packed padded{};
  __builtin_memcpy(&padded, source, lanes * Format::kBytes);
  return Format::decode(padded);
}

template <class Format>
void store(Byte* elements, size_t index, size_t lanes, F32s values) {
  const typename Format::Packed packed = Format::encode(values);
  __builtin_memcpy(elements + index * Format::kBytes, &packed, lanes * Format::kBytes);
}

}  // namespace
}  // namespace weighbridge
