// Where in the program something was called from.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace softhca::preload::strict {

struct CallSite {
  /// The callers of this library.
  static CallSite here();

  /// One line a frame, each after a line break, as control::FindingHeader describes them. It reads
  /// the symbol tables, which takes a while.
  [[nodiscard]] std::string backtrace() const;

  auto operator<=>(const CallSite&) const = default;

  /// Return addresses, and then zeros. A command comes through half a dozen frames of rdma-core.
  std::array<std::uint64_t, 12> frames{};
};

}  // namespace softhca::preload::strict
