// Protection domains and XRC domains of the embedded API, and what is created in them.
#pragma once

#include "softhca/memory.hpp"
#include "softhca/queues.hpp"

namespace softhca {

class XrcDomain : public embedded::Handle<embedded::XrcDomainState> {
 public:
  using Handle::Handle;

  Result<QueuePair> create_target() const;
  /// One more hold on a target of this domain. Each gets the target's events.
  Result<QueuePair> open_target(Qpn number) const;
};

/// Consecutive QP numbers that no other QP gets, until the range and its QPs have gone.
class QpNumberRange : public embedded::Handle<embedded::RangeState> {
 public:
  using Handle::Handle;

  [[nodiscard]] Qpn first() const;
  [[nodiscard]] std::uint32_t size() const;
};

struct SrqOptions {
  std::uint32_t requests = 64;
  std::uint32_t segments = 1;
  /// Both, for an XRC SRQ.
  XrcDomain xrc_domain;
  CompletionQueue cq;
};

struct QpOptions {
  QpType type = QpType::rc;
  CompletionQueue send_cq;
  /// Empty: the same as `send_cq`.
  CompletionQueue receive_cq;
  /// With one, a `capacity` other than the default must ask mlx4 for no receives.
  SharedReceiveQueue srq;
  QpCapacity capacity{
      .send_requests = 64, .receive_requests = 64, .send_segments = 1, .receive_segments = 1};
  bool signal_all = false;
  /// Of QP0 or QP1.
  PortNumber port = 0;

  // For UD QPs.
  bool block_own_multicast = false;
  /// Leaves room for a large send's header in each entry.
  bool large_send = false;
  /// It takes its number from the steering range, and is registered with its port outside RESET.
  bool network_interface = false;

  /// With a range, the QP's number is the range's first plus `number_offset`.
  QpNumberRange numbers;
  std::uint32_t number_offset = 0;

  /// What initiators must present to a DC target, which also needs an `srq`.
  std::uint64_t dc_key = 0;
};

class ProtectionDomain : public embedded::Handle<embedded::DomainState> {
 public:
  using Handle::Handle;

  /// A region that owns its memory, which starts as zeros on a page boundary.
  Result<Region> allocate(std::size_t size, Access access = full_access) const;
  /// A region over the caller's memory, which must outlive it.
  Result<Region> register_memory(std::span<std::byte> memory, Access access = full_access) const;
  Result<Window> create_window(WindowType type) const;
  Result<SharedReceiveQueue> create_srq(const SrqOptions& options = {}) const;
  Result<QueuePair> create_qp(const QpOptions& options) const;
};

}  // namespace softhca
