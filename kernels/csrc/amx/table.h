#pragma once

#include "matrix.h"

namespace weighbridge {

// Rows are packed in blocks of this many. The last block of a matrix may have fewer.
inline constexpr size_t kAmxBlockRows = 32;

// Bytes that an int8 row's compensation adds to it.
inline constexpr size_t kAmxCompensationBytes = 4;

// A shape is that of the plain matrix, with its columns counted in bytes.
struct AmxKernels {
  // Transposes each block, moving `unit` bytes (1, 2 or 4) as one.
  void (*pack)(const Byte* plain, Shape shape, size_t unit, Byte* packed);
  void (*unpack)(const Byte* packed, Shape shape, size_t unit, Byte* plain);

  // These take whole blocks only. unpack_int8 tells whether every compensation was right.
  void (*pack_int8)(const Byte* plain, Shape shape, Byte* packed);
  bool (*unpack_int8)(const Byte* packed, Shape shape, Byte* plain);
  void (*pack_nibbles)(const Byte* plain, Shape shape, Byte* packed);
  void (*unpack_nibbles)(const Byte* packed, Shape shape, Byte* plain);
};

}  // namespace weighbridge
