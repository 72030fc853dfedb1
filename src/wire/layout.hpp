// Packing and unpacking a format that lists its fields in a member `layout`.
#pragma once

#include <vector>

#include "wire/bit_fields.hpp"

namespace softhca::wire {

template <class Format>
Format unpack_from(ByteView bytes) {
  Format format;
  format.layout(FieldReader(bytes));
  return format;
}

/// What `format` leaves of `bytes` becomes zero.
template <class Format>
void pack_into(std::span<std::byte> bytes, Format format) {
  std::ranges::fill(bytes, std::byte{0});
  format.layout(FieldWriter(bytes));
}

/// A third cursor, which only notes how many bits each field has.
struct FieldWidths {
  template <class Number>
  void field(const Number& /*value*/, unsigned width) {
    widths.push_back(width);
  }
  void field(const Gid& /*gid*/) { widths.push_back(128); }
  void field(ByteView bytes) { widths.push_back(static_cast<unsigned>(bytes.size() * 8)); }
  void reserved(unsigned width) { widths.push_back(width); }

  std::vector<unsigned> widths;
};

}  // namespace softhca::wire
