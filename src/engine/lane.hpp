// What a process remembers of a proven pair of RC QPs, so that a message looks nothing up.
#pragma once

#include "adapter/shared_fabric.hpp"
#include "memory/cached_key.hpp"

namespace softhca::engine {

/// It has pointers, so it lies in the sender's own memory. The QP's sending lock guards it.
struct alignas(64) Lane {
  /// It holds while both routes have this pairing, and the fabric this topology. 0: never.
  std::uint32_t pairing;
  std::uint32_t topology;
  /// The keys hold while the same lease slot is in the same era.
  std::uint32_t era;
  std::uint32_t longest_message;
  const memory::LeaseSlot* slot;
  adapter::QpRecord* peer;
  const adapter::Model* model;
  adapter::Traffic* near_traffic;
  adapter::Traffic* far_traffic;
  std::uint8_t log_mtu;
  std::uint8_t overhead;
  std::uint8_t ack_size;
  bool peer_takes_writes;
  bool signal_all;
  bool reports_progress;
  adapter::RingView requests;
  memory::CachedKey source;
  memory::CachedKey write_target;

  // Only for messages that take a receive.
  memory::CachedKey receive_target;
  adapter::AdapterState* there;
  const adapter::Model* peer_model;
  /// Empty if the peer has an SRQ.
  adapter::RingView receives;
  transport::Origin origin;
};

/// One for each QP that there could be. Only those of QPs that send take memory.
class Lanes {
 public:
  explicit Lanes(std::size_t adapters)
      : table_(Mapping::anonymous(adapters * adapter::qp_capacity * sizeof(Lane))
                   .value_or(Mapping())) {}

  /// False if there was no address space for them.
  explicit operator bool() const { return table_.data() != nullptr; }
  [[nodiscard]] Lane& of(const adapter::AdapterState& adapter, const adapter::QpRecord& qp) const {
    const std::uint32_t index = adapter::index_of_qp(raw(qp.connection.parameters.number));
    return reinterpret_cast<Lane*>(table_.data())[adapter.index * adapter::qp_capacity + index];
  }

 private:
  Mapping table_;
};

}  // namespace softhca::engine
