// What an adapter keeps on a network of its own kind, which has no subnet, no IP interface and no
// rdma_cm; see Identity::closed_network. Its one port has one GID, and peers are address handles.
#pragma once

#include "adapter/ring.hpp"
#include "base/system.hpp"
#include "transport/burst.hpp"
#include "transport/srd/flight.hpp"

namespace softhca::adapter {

/// Link-local, with the adapter's index at its end.
constexpr Gid closed_network_gid(std::uint8_t adapter) {
  return {{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0x04, 0, 0, 0xff, 0xfe, 0, 0x01, adapter}};
}

/// The index of the adapter that would have this GID.
constexpr std::optional<std::uint8_t> closed_network_index(const Gid& gid) {
  const std::uint8_t index = gid.bytes.back();
  return gid == closed_network_gid(index) ? std::optional(index) : std::nullopt;
}

/// The QPs and the PDs of such an adapter.
inline constexpr std::uint32_t closed_network_quota = 256;

/// QPNs have 16 bits, so adapters share out the first 15 and only the 128th repeats the first.
constexpr std::uint32_t first_closed_network_qp(std::uint8_t adapter) {
  return (1 + adapter % 127U) * closed_network_quota;
}

/// The number of each PD's address handle for each adapter, or 0. Only the fabric's owner writes
/// it.
class PeerTable {
 public:
  std::atomic<std::uint16_t>& of(memory::Domain domain, std::uint8_t peer) {
    return numbers_[raw(domain) % closed_network_quota][peer];
  }
  /// What a receive's CQE says in place of the sender's LID.
  Lid name_of(memory::Domain domain, std::uint8_t peer) {
    const std::uint16_t number = of(domain, peer).load(std::memory_order_relaxed);
    return number != 0 ? Lid{number} : transport::no_address_handle;
  }

 private:
  std::array<std::array<std::atomic<std::uint16_t>, 256>, closed_network_quota> numbers_;
};

/// Sends, reads and writes, as one end of a QP has counted them.
struct OperationCounts {
  struct Counts {
    Tally requests, bytes, errors;
  };
  Counts sends, reads, writes;

  void count(Opcode opcode, std::uint32_t length, bool failed = false) {
    const transport::OpcodeTraits& kind = transport::traits(opcode);
    Counts& counts = kind.writes ? writes : kind.fetches ? reads : sends;
    (failed ? counts.errors : counts.requests) += 1;
    if (!failed) counts.bytes += length;
  }
};

/// Belongs to a QPN, and goes on counting from one of its QPs to the next.
struct QpAnnex {
  /// Under the sending lock.
  alignas(64) OperationCounts completed;
  transport::srd::Recovery srd;
  /// Under the receiving lock.
  alignas(64) OperationCounts served;
};

/// An SRD QP's flights follow its send ring, from the next page on.
inline memory::AddressRange flights_after(const Ring& send) {
  const std::uint64_t begin = page_ceil(send.entry_range().end);
  return {begin, begin + std::uint64_t{send.count} * sizeof(transport::srd::Flight)};
}

/// Empty if the ring is.
inline std::span<transport::srd::Flight> flights_of(const Ring& send, const RingView& view) {
  if (!view) return {};
  std::byte* first = view.entries + (flights_after(send).begin - send.entries);
  return {reinterpret_cast<transport::srd::Flight*>(first), view.count};
}

}  // namespace softhca::adapter
