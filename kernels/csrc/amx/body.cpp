#include "amx/table.h"
#include "simd/transpose.h"

namespace weighbridge {
namespace {

constexpr size_t kHalfBlock = kAmxBlockRows / 2;

template <class Visit>
void with_unit(size_t unit, Visit visit) {
  if (unit == 1) return visit(uint8_t{});
  if (unit == 2) return visit(uint16_t{});
  visit(uint32_t{});
}

// Calls visit(offset, rows, next) with each block's offset in bytes, and that of the one after.
template <class Visit>
void for_each_block(Shape shape, Visit visit) {
  for (size_t row = 0; row < shape.rows; row += kAmxBlockRows) {
    const size_t next = row + kAmxBlockRows < shape.rows ? row + kAmxBlockRows : row;
    visit(row * shape.cols, smaller(kAmxBlockRows, shape.rows - row), next * shape.cols);
  }
}

WEIGHBRIDGE_KERNEL void pack(const Byte* plain, Shape shape, size_t unit, Byte* packed) {
  with_unit(unit, [=]<class Unit>(Unit) {
    for_each_block(shape, [=](size_t offset, size_t rows, size_t next) {
      transpose<Unit>(plain + offset, {rows, shape.cols / unit}, packed + offset, plain + next);
    });
  });
}

WEIGHBRIDGE_KERNEL void unpack(const Byte* packed, Shape shape, size_t unit, Byte* plain) {
  with_unit(unit, [=]<class Unit>(Unit) {
    for_each_block(shape, [=](size_t offset, size_t rows, size_t next) {
      transpose<Unit>(packed + offset, {shape.cols / unit, rows}, plain + offset, packed + next);
    });
  });
}

// The GEMM adds 128 to its inputs to make them unsigned, and takes this off its result again.
uint32_t compensation(const Byte* row, size_t cols) {
  uint32_t sum = 0;
  for (size_t col = 0; col < cols; ++col) sum += static_cast<int8_t>(row[col]);
  return 128 * sum;
}

WEIGHBRIDGE_KERNEL void pack_int8(const Byte* plain, Shape shape, Byte* packed) {
  for_each_block(shape, [&](size_t offset, size_t rows, size_t next) {
    transpose<uint32_t>(plain + offset, {rows, shape.cols / 4}, packed, plain + next);
    packed += rows * shape.cols;
    for (size_t row = 0; row < rows; ++row, packed += kAmxCompensationBytes) {
      write(packed, compensation(plain + offset + row * shape.cols, shape.cols));
    }
  });
}

WEIGHBRIDGE_KERNEL bool unpack_int8(const Byte* packed, Shape shape, Byte* plain) {
  bool intact = true;
  for_each_block(shape, [&](size_t offset, size_t rows, size_t) {
    transpose<uint32_t>(packed, {shape.cols / 4, rows}, plain + offset, packed);
    packed += rows * shape.cols;
    for (size_t row = 0; row < rows; ++row, packed += kAmxCompensationBytes) {
      const Byte* codes = plain + offset + row * shape.cols;
      intact &= read<uint32_t>(packed) == compensation(codes, shape.cols);
    }
  });
  return intact;
}

// A byte for each row in half of a block.
using Column = Square<uint8_t>::Row;

struct ColumnPair {
  Column first, second;
};

// The low nibbles of both, then the high nibbles of both. It is its own inverse.
ColumnPair trade_nibbles(Column a, Column b) { return {(a & 0x0F) | b << 4, a >> 4 | (b & 0xF0)}; }

WEIGHBRIDGE_KERNEL void pack_nibbles(const Byte* plain, Shape shape, Byte* packed) {
  using Lanes = std::make_index_sequence<kHalfBlock>;
  for_each_block(shape, [=](size_t offset, size_t rows, size_t next) {
    transpose<uint8_t>(plain + offset, {rows, shape.cols}, packed + offset, plain + next);
    for (size_t col = 0; col < shape.cols; ++col) {
      Byte* bytes = packed + offset + col * kAmxBlockRows;
      const auto [even, odd] = trade_nibbles(read<Column>(bytes), read<Column>(bytes + kHalfBlock));
      write(bytes, zip<0>(even, odd, Lanes{}));
      write(bytes + kHalfBlock, zip<kHalfBlock / 2>(even, odd, Lanes{}));
    }
  });
}

WEIGHBRIDGE_KERNEL void unpack_nibbles(const Byte* packed, Shape shape, Byte* plain) {
  for_each_block(shape, [=](size_t offset, size_t rows, size_t) {
    for (size_t left = 0; left < shape.cols; left += kHalfBlock) {
      Byte traded[kHalfBlock * kAmxBlockRows];
      for (size_t col = 0; col < kHalfBlock; ++col) {
        const Byte* bytes = packed + offset + (left + col) * rows;
        Column even, odd;
        for (size_t row = 0; row < kHalfBlock; ++row) {
          even[row] = bytes[2 * row];
          odd[row] = bytes[2 * row + 1];
        }
        write(traded + col * kAmxBlockRows, trade_nibbles(even, odd));
      }
      for (size_t top = 0; top < kAmxBlockRows; top += kHalfBlock) {
        transpose_square<uint8_t>(traded + top, kAmxBlockRows,
                                  plain + offset + top * shape.cols + left, shape.cols);
      }
    }
  });
}

}  // namespace

template <>
AmxKernels compiled_table<AmxKernels, kCompiledSet>() {
  return {.pack = pack,
          .unpack = unpack,
          .pack_int8 = pack_int8,
          .unpack_int8 = unpack_int8,
          .pack_nibbles = pack_nibbles,
          .unpack_nibbles = unpack_nibbles};
}

}  // namespace weighbridge
