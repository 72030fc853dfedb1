// The devices of a fabric that a program sees, by their indexes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace softhca {

/// Plain data. At first it has them all.
class DeviceSet {
 public:
  static constexpr std::size_t capacity = 256;
  static constexpr std::size_t max_text_size = capacity / 4;

  [[nodiscard]] constexpr bool has(std::size_t index) const {
    return index < capacity && (hidden_[index / 4] >> index % 4 & 1) == 0;
  }
  constexpr void remove(std::size_t index) {
    hidden_[index % capacity / 4] |= static_cast<std::uint8_t>(1U << index % 4);
  }
  constexpr void keep_only(const DeviceSet& others) {
    for (std::size_t i = 0; i < hidden_.size(); ++i) hidden_[i] |= others.hidden_[i];
  }
  /// The lowest index that it has, or 0. It tells which host a program is on.
  [[nodiscard]] constexpr std::uint32_t first() const {
    std::uint32_t index = 0;
    while (index < capacity && !has(index)) ++index;
    return index % capacity;
  }

  /// Fit for a file's name. Empty if it has them all.
  [[nodiscard]] std::string text() const {
    std::string text;
    for (const std::uint8_t four : hidden_) text += digits[four % digits.size()];
    return text.substr(0, text.find_last_not_of('0') + 1);
  }
  static constexpr bool is_text(std::string_view text) {
    return text.size() <= max_text_size && text.find_first_not_of(digits) == text.npos;
  }
  static constexpr DeviceSet from_text(std::string_view text) {
    DeviceSet set;
    for (std::size_t i = 0; i < std::min(text.size(), max_text_size); ++i) {
      set.hidden_[i] = static_cast<std::uint8_t>(digits.find(text[i]));
    }
    return set;
  }

 private:
  static constexpr std::string_view digits = "0123456789abcdef";
  /// Four devices to an element.
  std::array<std::uint8_t, max_text_size> hidden_{};
};

}  // namespace softhca
