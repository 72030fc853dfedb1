#include "base/complaint.hpp"

#include <bit>
#include <cstring>

namespace softhca {
namespace {

/// The length of the printable character that `text` starts with, or 0.
std::size_t printable_length(std::string_view text) {
  const auto first = static_cast<unsigned char>(text[0]);
  if (first < 0x80) return first >= ' ' && first != 0x7f ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(first));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  std::uint32_t code = first & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3fU);
  }
  // Below these lie the C1 controls and the overlong forms.
  constexpr std::array<std::uint32_t, 3> lowest{0xa0, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= lowest[length - 2] && code <= 0x10ffff && !surrogate ? length : 0;
}

}  // namespace

tl::unexpected<Complaint> cannot(const char* action, std::string_view path, int error) {
  return complain(std::string("cannot ") + action + " " + in_quotes(path) + ": " +
                  std::strerror(error));
}

std::string printable(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string result;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    const auto byte = static_cast<unsigned char>(text[0]);
    if (length == 0) result += {'\\', 'x', digits[byte >> 4], digits[byte & 0xf]};
    result += text.substr(0, length);
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return result;
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t longest = 160, head = 60, tail = 40;
  std::string whole = printable(text);
  if (whole.size() <= longest) return whole;
  const auto character_at = [&](std::size_t at) {
    while ((whole[at] & 0xc0) == 0x80) --at;
    return at;
  };
  return whole.substr(0, character_at(head)) + "..." +
         whole.substr(character_at(whole.size() - tail));
}

std::string in_quotes(std::string_view text) { return "'" + excerpt(text) + "'"; }

}  // namespace softhca
