// Departures from the specification that particular programs need. No other program gets them.
#pragma once

#include <cstdint>

namespace softhca::adapter {

enum class Allowance : std::uint8_t {
  /// A datagram over RoCE v2 and IPv4 completes with `sl` 2, whatever its priority was.
  header_type_in_sl = 1,
  /// Strict mode does not poison the last 512 bytes of a receive.
  overlapping_receives = 2,
  /// A receive that a full queue refuses is not explained.
  fills_receive_queues = 4,
  /// In its domains, a read of 8 bytes at address 0 with a bad rkey of 16 bits gives zeros.
  keyless_fence = 8,
  /// A change to an RDMA write's buffer before its completion is a warning, and not a finding.
  changes_written_memory = 16,
};

/// All zero: not looked up yet.
struct alignas(2) Allowances {
  bool known;
  std::uint8_t bits;

  [[nodiscard]] bool has(Allowance one) const { return (bits & static_cast<unsigned>(one)) != 0; }
};

/// By the program and the libraries that this process has loaded now. It allocates nothing.
Allowances allowances_of_this_process();

}  // namespace softhca::adapter
