// Big-endian fields of any width, one after the other. A format lists its fields once, in a
// function that takes either cursor, and so cannot be read differently from how it is written.
#pragma once

#include <cassert>
#include <cstdint>
#include <span>

#include "base/bytes.hpp"
#include "softhca/ids.hpp"

namespace softhca::wire {

class FieldReader {
 public:
  explicit FieldReader(ByteView bytes) : bytes_(bytes) {}

  template <class Number>
  void field(Number& value, unsigned width) {
    value = static_cast<Number>(take(width));
  }
  void field(Psn& psn) { psn = Psn(static_cast<std::uint32_t>(take(24))); }
  void field(Gid& gid) { field(std::as_writable_bytes(std::span(gid.bytes))); }
  void field(std::span<std::byte> bytes) {
    std::ranges::copy(bytes_.subspan(bit_ / 8, bytes.size()), bytes.begin());
    bit_ += bytes.size() * 8;
  }
  /// The `width` bits of `value` from `shift` up, for a number that lies in several places.
  void part(std::uint32_t& value, unsigned shift, unsigned width) {
    value |= static_cast<std::uint32_t>(take(width) << shift);
  }
  void reserved(unsigned width) { bit_ += width; }

 private:
  std::uint64_t take(unsigned width) {
    assert(bit_ + width <= bytes_.size() * 8);
    std::uint64_t value = 0;
    for (; width > 0; --width, ++bit_) {
      value = value << 1 | (std::to_integer<unsigned>(bytes_[bit_ / 8]) >> (7 - bit_ % 8) & 1);
    }
    return value;
  }

  ByteView bytes_;
  std::size_t bit_ = 0;
};

/// Writes into zeroed bytes. A value that is too wide loses its upper bits.
class FieldWriter {
 public:
  explicit FieldWriter(std::span<std::byte> bytes) : bytes_(bytes) {}

  template <class Number>
  void field(Number value, unsigned width) {
    put(static_cast<std::uint64_t>(value), width);
  }
  void field(Psn psn) { put(psn.value(), 24); }
  void field(const Gid& gid) { field(bytes_in(gid)); }
  void field(ByteView bytes) {
    std::ranges::copy(bytes, bytes_.subspan(bit_ / 8, bytes.size()).begin());
    bit_ += bytes.size() * 8;
  }
  void part(std::uint32_t value, unsigned shift, unsigned width) { put(value >> shift, width); }
  void reserved(unsigned width) { bit_ += width; }

 private:
  void put(std::uint64_t value, unsigned width) {
    assert(bit_ + width <= bytes_.size() * 8);
    for (; width > 0; --width, ++bit_) {
      bytes_[bit_ / 8] |= static_cast<std::byte>((value >> (width - 1) & 1) << (7 - bit_ % 8));
    }
  }

  std::span<std::byte> bytes_;
  std::size_t bit_ = 0;
};

}  // namespace softhca::wire
