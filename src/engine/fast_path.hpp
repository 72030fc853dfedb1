// The fast path: the transport's own checks and commits, compiled for a model's codec and for two
// RC QPs that have admitted each other. It states no rule and refuses nothing. A check changes
// nothing, so a WQE that fails one is simply left to the general way, which meets the same refusal.
#pragma once

#include "engine/streams.hpp"
#include "memory/copy_batch.hpp"
#include "queues/queue_view.hpp"

namespace softhca::engine {

/// What the general way would look up for each WQE. It has pointers, so it lies in the sender's own
/// memory. The QP's sending lock guards it, and all zero is unknown.
struct alignas(64) KnownConnection {
  /// It holds while both QPs' routes have this pairing, and the fabric this topology.
  std::uint32_t pairing;
  std::uint32_t topology;
  /// On SRD, the peer has a pairing of its own; see datagram_path.hpp.
  std::uint32_t peer_pairing;
  const ProcessTable::Life* peer_life;
  adapter::Traffic* own_traffic;
  adapter::Traffic* peer_traffic;
  queues::QueueView sends;
  /// The peer's.
  queues::QueueView receives;
  transport::Origin origin;
  bool peer_has_same_codec;
  Stream stream;

  [[nodiscard]] bool holds(const queues::Environment& environment,
                           const adapter::QpRecord& qp) const {
    return pairing != 0 && pairing == qp.sending.route.pairing &&
           topology == environment.topology() && qp.sending.state.idle() &&
           qp.connection.state.load() == QpState::rts;
  }
  /// After the general way, which may have paired the QP with its peer.
  void learn(const queues::Environment& environment, adapter::AdapterState& adapter,
             adapter::QpRecord& qp);
};

/// Short writes, or short reads, whose copies share a system call.
class Batch {
 public:
  /// The next WQEs, from their checks to their CQEs. Returns how many, which may be none.
  std::uint32_t carry(queues::LeasedExecutor& executor, KnownConnection& known);

 private:
  struct Checked {
    transport::Burst burst;
    transport::Cqe cqe;
    std::uint32_t span;
    bool signaled;
  };

  transport::SendWqe wqe_;
  transport::Extents extents_;
  transport::Plan plan_;
  memory::CopyBatch copies_;
  std::array<Checked, memory::CopyBatch::capacity> checked_;
};

}  // namespace softhca::engine
