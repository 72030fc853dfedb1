// The bodies of `fault`, with which the command line changes a running fabric's faults.
#pragma once

#include "abi/control/protocol.hpp"

namespace softhca::control {

/// The reply is a FaultListing. EINVAL means a bad spec.
struct FaultRequest {
  enum class Action : std::uint32_t {
    add,  ///< The spec follows. The listing has only the new fault.
    list,
    clear,  ///< The ids follow; none means all.
  };

  Action action{};
};

/// Followed by FaultRows.
struct FaultListing {
  std::uint64_t seed = 0;
};

struct FaultRow {
  std::uint32_t id = 0;
  /// It reaches only programs that create a CQ from now on.
  std::uint32_t on_data_path = 0;
  std::uint64_t matched = 0, struck = 0;
  std::array<char, 256> spec{};
};

}  // namespace softhca::control
