// Management datagrams that leave or reach an SR-IOV adapter, by way of its one real QP1.
#include "engine/local_link.hpp"
#include "fabric/tunnel.hpp"

namespace softhca::engine {
namespace {

/// A burst whose MAD can be changed on its way. Any other payload stays where it is.
class MadInTransit {
 public:
  explicit MadInTransit(const transport::Burst& original) : burst(original) {
    if (burst.payload.length == wire::mad_size &&
        memory::copy(memory::payload_of(extent_), burst.payload) == memory::Copied::yes) {
      burst.payload = memory::payload_of(extent_);
    }
  }
  MadInTransit(const MadInTransit&) = delete;
  MadInTransit& operator=(const MadInTransit&) = delete;

  transport::Burst burst;
  wire::Mad mad{};

 private:
  memory::Extent extent_ = memory::extent_of(mad.data(), mad.size());
};

}  // namespace

[[gnu::cold]] void LocalLink::send_through_tunnel(const transport::Burst& burst) {
  const adapter::SharedFabric& shared = engine_.site().fabric;
  const PortNumber port = qp_.port();
  const fabric::Tunnel tunnel(shared, adapter_, port);
  MadInTransit transit(burst);
  const bool open = !adapter_.is_virtual() || tunnel.can_send();
  if (!open || !tunnel.mark(transit.mad, adapter_)) {
    drop(open ? Reason(reasons::TransactionMarked{}) : Reason(reasons::TunnelClosed{port}));
    engine_.report_drop(adapter_, qp_, {}, qp_.sending.last_drop);
    adapter_.port(port).count(adapter::Count::transmit_discards);
    return requester_.sent(burst);
  }
  // On the link they have one sequence of PSNs.
  auto& tunnelled = shared.adapters()[adapter_.physical].port(port).tunnelled;
  if (adapter_.is_virtual()) transit.burst.psn = tunnel.real_qp()->sending.state.next_psn;
  transit.burst.psn += tunnelled.load();
  // The link to other machines may read the payload after this has returned.
  if (adapter_.port(port).link_layer == LinkLayer::ethernet) transit.burst.payload = burst.payload;
  send_datagram(transit.burst);
  if (adapter_.is_virtual() && qp_.sending.state.next_psn != burst.psn) ++tunnelled;
}

[[gnu::cold]] transport::Outcome LocalLink::deliver_through_tunnel(const Datagram& datagram,
                                                                   AdapterState& addressed,
                                                                   PortNumber port) {
  const fabric::Tunnel tunnel(engine_.site().fabric, addressed, port);
  MadInTransit transit(datagram.burst);
  AdapterState& there = tunnel.sort(transit.mad, datagram.grh != nullptr ? &addressed : nullptr);
  const std::uint32_t identity = there.identity_of(wire::gsi_qpn, port);
  if (there.is_virtual() && !tunnel.can_receive()) {
    return miss({there.index, identity}, reasons::TunnelClosed{port});
  }
  if (there.is_virtual() && !there.port(port).up) {
    return miss({there.index, identity}, reasons::PortDown{port});
  }
  return deliver({transit.burst, datagram.origin, datagram.grh, datagram.pkey, datagram.volume,
                  datagram.multicast},
                 {&there, identity, port});
}

}  // namespace softhca::engine
