// Datagrams, multicast and raw Ethernet frames on the local link.
#include "engine/local_link.hpp"
#include "engine/wire_link.hpp"
#include "fabric/steering.hpp"
#include "wire/mad.hpp"

namespace softhca::engine {
namespace {

/// The index of the P_Key under which `qp` accepts a packet.
Result<std::uint16_t> accepted_pkey(const adapter::PortRecord& port, const QpRecord& qp,
                                    Pkey sent) {
  const QpType type = qp.connection.parameters.type;
  const std::uint16_t own = qp.path().pkey_index;
  if (type == QpType::smi || type == QpType::raw_packet) return own;
  if (type == QpType::gsi) {
    const auto* found = std::ranges::find_if(
        port.pkeys, [&](Pkey pkey) { return fabric::partitions_match(pkey, sent); });
    if (found != port.pkeys.end()) return static_cast<std::uint16_t>(found - port.pkeys.begin());
  } else if (fabric::partitions_match(port.pkeys[own], sent)) {
    return own;
  }
  return refuse(reasons::PkeyMismatch{sent, port.pkeys[own]});
}

bool takes_datagrams_of(QpType receiver, QpType sender) {
  const bool by_qkey = receiver == QpType::ud || receiver == QpType::gsi;
  return receiver == sender || (by_qkey && (sender == QpType::ud || sender == QpType::gsi));
}

}  // namespace

transport::Outcome LocalLink::deliver(const Datagram& datagram,
                                      const fabric::Recipient& recipient) {
  AdapterState& there = *recipient.adapter;
  Receiver receiver(engine_, executor_, there, there.qp(recipient.identity));
  const auto arrive = [&](QpRecord& peer) {
    const QpType peer_type = peer.connection.parameters.type;
    if (!takes_datagrams_of(peer_type, type()))
      return refuse_at(peer, reasons::ServiceMismatch{type(), peer_type});
    if (peer.port() == 0) return refuse_at(peer, reasons::PeerNotReady{QpState::reset});
    if (peer.port() != recipient.port) {
      return refuse_at(peer, reasons::PeerOnOtherPort{recipient.port, peer.port()});
    }
    const auto pkey_index = accepted_pkey(there.port(recipient.port), peer, datagram.pkey);
    if (!pkey_index) return refuse_at(peer, pkey_index.error());
    transport::Origin origin = datagram.origin;
    origin.pkey_index = *pkey_index;
    return receiver.responder.receive_datagram(datagram.burst, origin, datagram.grh);
  };
  return with_responder(there, recipient.identity, receiver, [&](QpRecord& peer) {
    const Outcome outcome = arrive(peer);
    if (outcome < Outcome::busy) {
      count_received(peer.receiving.traffic, recipient.port, datagram.volume);
      if (datagram.multicast) there.port(recipient.port).count(adapter::Count::multicast_received);
    }
    conclude(there, peer, receiver, outcome, transport::Answer::Kind::none);
    return outcome;
  });
}

/// One of several copies. It cannot be sent again for one recipient, so a busy one loses it.
transport::Outcome LocalLink::deliver_copy(const Datagram& datagram,
                                           const fabric::Recipient& recipient, Outcome so_far) {
  const bool own = recipient.adapter == &adapter_ && recipient.identity == qp_.identity.load();
  if (so_far == Outcome::bad_source || (own && datagram.multicast && qp_.blocks_own_multicast)) {
    return so_far;
  }
  if (tap_ != nullptr && tap_->is_cut_off(recipient)) return so_far;
  return deliver(datagram, recipient) == Outcome::bad_source ? Outcome::bad_source : so_far;
}

[[gnu::noinline]] void LocalLink::carry_datagram(const transport::Burst& burst) {
  const bool tunnelled = type() == QpType::gsi && adapter_.virtual_functions != 0 &&
                         (tap_ == nullptr || !tap_->is_releasing());
  return tunnelled ? send_through_tunnel(burst) : send_datagram(burst);
}

[[gnu::noinline]] void LocalLink::send_datagram(const transport::Burst& burst) {
  const transport::DatagramTarget& target = tap_ != nullptr ? tap_->target() : requester_.target();
  const Address& address = target.address;
  if (address.port != qp_.port()) {
    requester_.fail_unsent(reasons::PortsDiffer{address.port, qp_.port()});
    requester_.postpone();
    return;
  }
  if (engine_.wire() != nullptr && (tap_ == nullptr || !tap_->is_releasing()) &&
      WireLink(engine_, executor_, adapter_, qp_, requester_).carry_datagram(burst)) {
    return;
  }
  const adapter::SharedFabric& shared = engine_.site().fabric;
  adapter::PortRecord& port = adapter_.port(address.port);
  const bool multicast = target.qp == multicast_qpn && address.global;
  const Path path{address, qp_.path().pkey_index};
  const Route route =
      multicast ? fabric::depart(adapter_, path, qp_.sending.last_drop)
                : fabric::resolve(shared, adapter_, path, target.qp, qp_.sending.last_drop);
  Datagram datagram{burst,
                    origin_of(qp_, route, address),
                    nullptr,
                    target.pkey.value_or(route.pkey),
                    volume_of(burst, type(), route),
                    multicast};
  if (tap_ != nullptr && !tap_->lets_pass(burst, route, datagram.volume)) return;
  const auto finish = [&](Outcome outcome) {
    const Lid lid = multicast ? address.lid : route.to_lid;
    if (report(burst, outcome, route, datagram.volume) &&
        port.link_layer == LinkLayer::infiniband && !port.has_lid(lid)) {
      shared.destinations_of(port.place).count(lid, datagram.volume.packets, datagram.volume.bytes);
    }
  };
  if (!route.reachable) {
    engine_.report_drop(adapter_, qp_, {}, qp_.sending.last_drop);
    return finish(Outcome::refused);
  }

  wire::Grh grh;
  if (address.global) {
    const auto transport_size = static_cast<std::uint32_t>(datagram.volume.bytes - route.overhead +
                                                           wire::bth_size + wire::icrc_size);
    grh = wire::make_grh(port.gids[address.global->source_gid_index], *address.global,
                         transport_size);
    datagram.grh = &grh;
    datagram.origin.global = true;
  }
  Outcome outcome = Outcome::accepted;
  if (multicast) {
    port.count(adapter::Count::multicast_sent);
    fabric::for_each_member(shared, fabric::Audience(shared, port, address.lid),
                            address.global->destination, [&](const fabric::Recipient& member) {
                              outcome = deliver_copy(datagram, member, outcome);
                            });
  } else {
    AdapterState& there = shared.adapters()[route.to_adapter];
    datagram.origin.path_bits = there.port(route.to_port).path_bits_of(raw(route.to_lid));
    outcome = target.qp == wire::gsi_qpn && there.virtual_functions != 0
                  ? deliver_through_tunnel(datagram, there, route.to_port)
                  : deliver(datagram,
                            {&there, there.identity_of(target.qp, route.to_port), route.to_port});
  }
  finish(outcome);
}

[[gnu::noinline]] void LocalLink::carry_frame(const transport::Burst& burst) {
  const std::uint32_t length = burst.payload.length;
  if (length < wire::ethernet_header_size) {
    requester_.fail_unsent(reasons::BadMessageLength{length, wire::ethernet_header_size});
    requester_.postpone();
    return;
  }
  adapter::PortRecord& port = adapter_.port(qp_.port());
  const Route route{.reachable = port.up, .from_port = qp_.port()};
  std::array<std::byte, fabric::steering_bytes> headers;
  const memory::Extent copy =
      memory::extent_of(headers.data(), std::min<std::size_t>(length, headers.size()));
  const memory::Copied copied =
      memory::copy(memory::payload_of(copy), burst.payload.slice(0, copy.length));
  if (copied == memory::Copied::busy) return requester_.postpone();
  Outcome outcome = copied == memory::Copied::yes ? Outcome::accepted : Outcome::bad_source;
  const Volume volume{1, length};
  if (tap_ != nullptr && !tap_->lets_pass(burst, route, volume)) return;
  if (route.reachable && outcome == Outcome::accepted) {
    const FlowFields fields = fabric::fields_of({headers.data(), copy.length});
    const Datagram frame{burst,   {.ethernet = true},
                         nullptr, Pkey{},
                         volume,  fabric::is_multicast(fields.destination_mac)};
    if (frame.multicast) port.count(adapter::Count::multicast_sent);
    const auto hand_over = [&](const fabric::Recipient& recipient) {
      outcome = deliver_copy(frame, recipient, outcome);
    };
    fabric::steer(engine_.site().fabric, adapter_, qp_.port(), fields, std::cref(hand_over));
  }
  report(burst, outcome, route, volume);
}

}  // namespace softhca::engine
