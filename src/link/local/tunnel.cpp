// Management datagrams that leave or reach an SR-IOV adapter, by way of its one real QP1.
#include "fabric/tunnel.hpp"
#include "link/local/local_link.hpp"

namespace softhca::link {
namespace {

/// A burst whose MAD can be changed on its way. Any other payload stays where it is.
class MadInTransit {
 public:
  explicit MadInTransit(const Burst& original) : burst(original) {
    if (burst.payload.length != wire::mad_size) return;
    const memory::Copied copied = memory::copy(memory::payload_of(extent_), burst.payload);
    if (copied == memory::Copied::yes) burst.payload = memory::payload_of(extent_);
    busy = copied == memory::Copied::busy;
  }
  MadInTransit(const MadInTransit&) = delete;
  MadInTransit& operator=(const MadInTransit&) = delete;

  Burst burst;
  wire::Mad mad{};
  bool busy = false;

 private:
  memory::Extent extent_ = memory::extent_of(mad.data(), mad.size());
};

}  // namespace

[[gnu::cold]] void LocalLink::send_through_tunnel(const Burst& burst) {
  const adapter::SharedFabric& shared = environment_.fabric();
  const PortNumber port = qp_.port();
  const fabric::Tunnel tunnel(shared, adapter_, port);
  MadInTransit transit(burst);
  if (transit.busy) return postpone();
  const bool open = !adapter_.is_virtual() || tunnel.can_send();
  if (!open || !tunnel.mark(transit.mad, adapter_)) {
    drop({}, open ? Reason(reasons::TransactionMarked{}) : Reason(reasons::TunnelClosed{port}));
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

[[gnu::cold]] Outcome LocalLink::deliver_through_tunnel(const Datagram& datagram,
                                                        AdapterState& addressed, PortNumber port) {
  const fabric::Tunnel tunnel(environment_.fabric(), addressed, port);
  MadInTransit transit(datagram.burst);
  if (transit.busy) return Outcome::busy;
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

}  // namespace softhca::link
