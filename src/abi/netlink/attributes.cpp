#include "abi/netlink/attributes.hpp"

#include <linux/netlink.h>

namespace softhca::netlink {

Attributes& Attributes::add(std::uint16_t type, ByteView value) {
  const std::size_t start = bytes_.size();
  const nlattr header{static_cast<std::uint16_t>(sizeof(nlattr) + value.size()), type};
  bytes_.resize(start + NLA_ALIGN(header.nla_len));
  store(bytes_.data() + start, header);
  std::ranges::copy(value, bytes_.data() + start + sizeof header);
  return *this;
}

Attributes& Attributes::add_text(std::uint16_t type, std::string_view text) {
  Bytes terminated(text.size() + 1);
  std::ranges::copy(std::as_bytes(std::span(text)), terminated.begin());
  return add(type, terminated);
}

Attributes& Attributes::append(const Attributes& more) {
  bytes_.insert(bytes_.end(), more.bytes_.begin(), more.bytes_.end());
  return *this;
}

std::optional<ByteView> find_attribute(ByteView attributes, std::uint16_t type) {
  std::optional<ByteView> found;
  while (attributes.size() >= sizeof(nlattr)) {
    const auto header = load<nlattr>(attributes.data());
    if (header.nla_len < sizeof header || header.nla_len > attributes.size()) break;
    if ((header.nla_type & NLA_TYPE_MASK) == type) {
      found = attributes.first(header.nla_len).subspan(sizeof header);
    }
    attributes =
        attributes.subspan(std::min<std::size_t>(NLA_ALIGN(header.nla_len), attributes.size()));
  }
  return found;
}

std::optional<std::uint32_t> find_u32(ByteView attributes, std::uint16_t type) {
  const auto value = find_attribute(attributes, type);
  if (!value || value->size() != sizeof(std::uint32_t)) return std::nullopt;
  return load<std::uint32_t>(value->data());
}

std::string_view find_text(ByteView attributes, std::uint16_t type) {
  const ByteView value = find_attribute(attributes, type).value_or(ByteView{});
  const std::string_view text(reinterpret_cast<const char*>(value.data()), value.size());
  return text.substr(0, text.find('\0'));
}

}  // namespace softhca::netlink
