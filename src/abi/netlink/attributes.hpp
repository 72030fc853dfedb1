// Netlink's attributes: each a length, a type and a value, padded to four bytes.
#pragma once

#include <optional>
#include <string_view>

#include "base/bytes.hpp"

namespace softhca::netlink {

class Attributes {
 public:
  Attributes& add(std::uint16_t type, ByteView value);
  Attributes& add_u8(std::uint16_t type, std::uint8_t value) { return add(type, bytes_in(value)); }
  Attributes& add_u32(std::uint16_t type, std::uint32_t value) {
    return add(type, bytes_in(value));
  }
  Attributes& add_u64(std::uint16_t type, std::uint64_t value) {
    return add(type, bytes_in(value));
  }
  Attributes& add_text(std::uint16_t type, std::string_view text);
  Attributes& nest(std::uint16_t type, const Attributes& inner) { return add(type, inner.bytes_); }
  Attributes& append(const Attributes& more);

  [[nodiscard]] ByteView bytes() const { return bytes_; }

 private:
  Bytes bytes_;
};

/// The value of the last attribute of this type in a request. The search ends at a bad length.
std::optional<ByteView> find_attribute(ByteView attributes, std::uint16_t type);
/// Nothing, too, if the value has another size.
std::optional<std::uint32_t> find_u32(ByteView attributes, std::uint16_t type);
std::string_view find_text(ByteView attributes, std::uint16_t type);

}  // namespace softhca::netlink
