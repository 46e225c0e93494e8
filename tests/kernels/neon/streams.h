// Arrays in on standard input, and out on standard output.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "matrix.h"

using weighbridge::Byte;

inline std::vector<Byte> receive(size_t size) {
  std::vector<Byte> bytes(size);
  if (std::fread(bytes.data(), 1, size, stdin) != size) std::exit(EXIT_FAILURE);
  return bytes;
}

template <class Fill>
std::vector<Byte> send(size_t size, Fill fill) {
  std::vector<Byte> bytes(size);
  fill(bytes.data());
  std::fwrite(bytes.data(), 1, size, stdout);
  return bytes;
}
