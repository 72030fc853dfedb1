// What a process remembers of a proven pair of RC QPs, so that a message looks nothing up. A QP
// whose peer is on another machine stands at both ends of its lanes.
#pragma once

#include "adapter/shared_fabric.hpp"

namespace softhca::engine {

class Engine;

/// A CQ as this process reaches it.
struct KnownCq {
  adapter::CqRecord* record;
  /// It holds while the record has counted this many resizes.
  adapter::RingView view;
  std::uint32_t resizes = UINT32_MAX;

  /// With the CQ's lock. False if it cannot be mapped.
  bool look_again(const adapter::Site& site);
};

/// An address to prefetch by, or 0. It is read without the lock, and a wrong one does no harm.
class Hint {
 public:
  Hint() = default;
  Hint(const Hint& other) : value_(other.get()) {}
  Hint& operator=(const Hint& other) {
    if (this != &other) set(other.get());
    return *this;
  }
  ~Hint() = default;

  [[nodiscard]] std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }
  void set(std::uint64_t value) { value_.store(value, std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_{0};
};

/// It has pointers, so it lies in the sender's own memory. The QP's sending lock guards it.
struct alignas(64) Lane {
  /// It holds while both routes have this pairing, and the fabric this topology. 0: never.
  std::uint32_t pairing;
  std::uint32_t topology;
  std::uint32_t longest_packet;
  adapter::QpRecord* peer;
  const ProcessTable::Life* peer_life;
  adapter::Traffic* near_traffic;
  adapter::Traffic* far_traffic;
  std::uint8_t log_mtu;
  std::uint8_t overhead;
  std::uint8_t ack_size;
  bool peer_takes_writes;
  bool signal_all;
  bool peer_is_same_model;
  bool peer_has_own_receives;
  const Engine* engine;
  adapter::QpRecord* qp;
  /// From a remote address to where `write_target` has it; and where the peer's consumer looks for
  /// its next completion.
  Hint write_shift, watched_line;
  adapter::RingView requests;
  KnownCq send_cq;
  adapter::AdapterState* here;

  // Only for messages that take a receive.
  adapter::AdapterState* there;
  adapter::RingView receives;
  KnownCq receive_cq;
  transport::Origin origin;

  /// In place of `pairing`, for a route to another machine.
  std::uint32_t foreign_pairing;
  std::uint32_t longest_message;

  // Call one of these before a request is posted. The peer may be spinning on the line that tells
  // it of the request, and fetching that line takes about as long as posting.
  void expect_write(RemoteAddress address) const {
    if (const auto shift = write_shift.get()) prefetch_to_write(pointer_to(raw(address) + shift));
  }
  void expect_receive() const {
    if (const auto line = watched_line.get()) prefetch_to_write(pointer_to(line));
  }
};

/// False unless the QP and its peer have proven their routes against each other. The caller holds
/// the QP's sending lock.
bool open_lane(const Engine& engine, memory::Lease& lease, adapter::AdapterState& adapter,
               adapter::QpRecord& qp, Lane& lane);

/// False unless `route` leads to another machine. The caller holds the lock that guards it and
/// `lane`.
bool open_foreign_lane(const Engine& engine, adapter::AdapterState& adapter, adapter::QpRecord& qp,
                       adapter::Route& route, Lane& lane);

/// One for each QP that there could be. Only those of QPs that send take memory.
class Lanes {
 public:
  explicit Lanes(std::size_t adapters)
      : table_(Mapping::anonymous(adapters * adapter::qp_capacity * sizeof(Lane))
                   .value_or(Mapping())) {}
  Lanes(const Lanes&) = delete;
  Lanes& operator=(const Lanes&) = delete;
  ~Lanes() = default;

  /// False if there was no address space for them. All QPs then have one lane, which stays closed.
  explicit operator bool() const { return table_.data() != nullptr; }

  /// Those of one adapter.
  class Row {
   public:
    Row() = default;
    Row(Lane* first, std::uint32_t mask) : first_(first), mask_(mask) {}
    [[nodiscard]] Lane& of(Qpn number) const { return first_[raw(number) & mask_]; }

   private:
    Lane* first_ = nullptr;
    std::uint32_t mask_ = 0;
  };
  [[nodiscard]] Row of(const adapter::AdapterState& adapter) const {
    if (!*this) return {&closed, 0};
    return {
        reinterpret_cast<Lane*>(table_.data()) + std::size_t{adapter.index} * adapter::qp_capacity,
        adapter::qp_capacity - 1};
  }
  [[nodiscard]] Lane& of(const adapter::AdapterState& adapter, const adapter::QpRecord& qp) const {
    return of(adapter).of(qp.connection.parameters.number);
  }

 private:
  static inline Lane closed{};

  Mapping table_;
};

}  // namespace softhca::engine
