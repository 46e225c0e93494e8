// Transposes of matrices of 1-, 2- or 4-byte units, a square of registers at a time.
#pragma once

#include <utility>

#include "simd/vectors.h"

namespace weighbridge {
namespace {

// The side of a square: as many units as the set shuffles well, and at most a 16-row tail.
template <class Unit>
constexpr size_t kSide = sizeof(Unit) == 4 ? kLanes : sizeof(Unit) == 2 && kLanes < 16 ? 8 : 16;

template <class Unit>
struct Square {
  typedef Unit Row __attribute__((vector_size(kSide<Unit> * sizeof(Unit))));
};

// a[first], b[first], a[first + 1], b[first + 1], ...
template <size_t kFirst, class Row, size_t... kLane>
Row zip(Row a, Row b, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * sizeof...(kLane))...);
}

// Zipping the top half of the rows with the bottom half rotates the bits of each unit's index
// (row, column) left by one. After log2(side) rounds, row and column have changed places.
template <class Unit>
void transpose_square(const Byte* source, size_t source_step, Byte* target, size_t target_step) {
  using Row = typename Square<Unit>::Row;
  constexpr size_t kRows = kSide<Unit>;
  using Lanes = std::make_index_sequence<kRows>;
  Row rows[kRows], zipped[kRows];
#pragma GCC unroll 16
  for (size_t row = 0; row < kRows; ++row) rows[row] = read<Row>(source + row * source_step);
#pragma GCC unroll 4
  for (size_t done = 1; done < kRows; done *= 2) {
#pragma GCC unroll 8
    for (size_t row = 0; row < kRows / 2; ++row) {
      zipped[2 * row] = zip<0>(rows[row], rows[row + kRows / 2], Lanes{});
      zipped[2 * row + 1] = zip<kRows / 2>(rows[row], rows[row + kRows / 2], Lanes{});
    }
#pragma GCC unroll 16
    for (size_t row = 0; row < kRows; ++row) rows[row] = zipped[row];
  }
#pragma GCC unroll 16
  for (size_t row = 0; row < kRows; ++row) write(target + row * target_step, rows[row]);
}

// Rows of units, `step` bytes apart.
template <class Pointer>
struct Rows {
  Pointer data;
  size_t step;
};

template <class Unit>
void transpose_part(Rows<const Byte*> source, Rows<Byte*> target, size_t top, size_t left,
                    Shape shape) {
  constexpr size_t kUnit = sizeof(Unit);
  const Byte* from = source.data + top * source.step + left * kUnit;
  Byte* to = target.data + left * target.step + top * kUnit;
  const size_t rows = smaller(kSide<Unit>, shape.rows - top);
  const size_t cols = smaller(kSide<Unit>, shape.cols - left);
  if (rows == kSide<Unit> && cols == kSide<Unit>) {
    return transpose_square<Unit>(from, source.step, to, target.step);
  }
  for (size_t row = 0; row < rows; ++row) {
    for (size_t col = 0; col < cols; ++col) {
      const Unit unit = read<Unit>(from + row * source.step + col * kUnit);
      write(to + col * target.step + row * kUnit, unit);
    }
  }
}

// `shape` is the source's, in units; both matrices are contiguous. The target is written front to
// back. The source is read in more streams than a CPU follows, so as many bytes from `upcoming`
// are fetched meanwhile, in order.
template <class Unit>
void transpose(const Byte* source, Shape shape, Byte* target, const Byte* upcoming) {
  constexpr size_t kUnit = sizeof(Unit), kCacheLine = 64;
  // Long rows evict each other from the cache, so each line of theirs is finished at once: a wide
  // source is read a line at a time, and a wide target is written along its rows.
  const size_t width = shape.cols > shape.rows ? kCacheLine / kUnit : kSide<Unit>;
  for (size_t strip = 0; strip < shape.cols; strip += width) {
    for (size_t top = 0; top < shape.rows; top += kSide<Unit>) {
      for (size_t left = strip; left < smaller(strip + width, shape.cols); left += kSide<Unit>) {
        transpose_part<Unit>({source, shape.cols * kUnit}, {target, shape.rows * kUnit}, top, left,
                             shape);
        for (size_t byte = 0; byte < kSide<Unit> * kSide<Unit> * kUnit; byte += kCacheLine) {
          __builtin_prefetch(upcoming, 0, 2);
          upcoming += kCacheLine;
        }
      }
    }
  }
}

}  // namespace
}  // namespace weighbridge
