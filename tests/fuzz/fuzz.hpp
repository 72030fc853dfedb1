// What every fuzz target has: it defines `fuzz`, and says with `require` what must hold.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "base/bytes.hpp"

namespace softhca {

void fuzz(ByteView input);

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "Not so: %s\n", what);
  std::abort();
}

}  // namespace softhca

// NOLINTNEXTLINE(misc-definitions-in-headers): each target is one file
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  softhca::fuzz(std::as_bytes(std::span(data, size)));
  return 0;
}
