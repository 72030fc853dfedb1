// A fuzzer's input as a series of choices. When it runs out, every choice is zero.
#pragma once

#include <algorithm>

#include "base/bytes.hpp"

namespace softhca {

class Script {
 public:
  explicit Script(ByteView input) : rest_(input) {}

  [[nodiscard]] bool over() const { return rest_.empty(); }

  ByteView bytes(std::size_t most) {
    const ByteView taken = rest_.first(std::min(most, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return taken;
  }
  template <class Plain>
  Plain take() {
    return load_prefix<Plain>(bytes(sizeof(Plain)));
  }
  /// `limit` is from 1 to 256.
  unsigned below(std::size_t limit) { return static_cast<unsigned>(take<std::uint8_t>() % limit); }

  /// `size` bytes that are mostly what commands are made of: zeros, small numbers, powers of two,
  /// and the `known` words, such as handles. Random bytes would seldom pass a command's first
  /// check.
  Bytes fields(std::size_t size, std::span<const std::uint32_t> known) {
    Bytes made(size);
    for (unsigned left = below(32); left != 0 && size >= 4; --left) {
      store(made.data() + std::size_t{4} * below(std::min<std::size_t>(size / 4, 256)),
            word(known));
    }
    return made;
  }

 private:
  std::uint32_t word(std::span<const std::uint32_t> known) {
    const unsigned choice = below(256);
    if (choice < 32) return choice;
    if (choice < 64) return 1U << choice % 32;
    if (choice < 96) return (2U << choice % 32) - 1;
    return choice < 208 && !known.empty() ? known[choice % known.size()] : take<std::uint32_t>();
  }

  ByteView rest_;
};

}  // namespace softhca
