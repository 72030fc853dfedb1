// Datagrams, multicast and raw Ethernet frames inside a fabric.
#include "fabric/foreign.hpp"
#include "fabric/steering.hpp"
#include "link/local/local_link.hpp"
#include "queues/send_queue.hpp"
#include "wire/mad.hpp"

namespace softhca::link {
namespace {

bool is_steered(const fabric::Recipient& recipient) {
  AdapterState& adapter = *recipient.adapter;
  if (!adapter.has_qp_record(adapter.index_of_qp(recipient.identity))) return false;
  const QpRecord& qp = adapter.qp(recipient.identity);
  return qp.identity.load() == recipient.identity && qp.is_steered() && qp.port() == recipient.port;
}

}  // namespace

Outcome LocalLink::deliver(const Datagram& datagram, const fabric::Recipient& recipient) {
  return deliver_to(*recipient.adapter, recipient.identity, [&](Receiver& receiver) {
    Answer none;
    Burst burst = datagram.burst;
    // A frame has no immediate, and its completion has the hash in that place.
    if (type() == QpType::raw_packet) burst.immediate = recipient.receive_hash;
    const Outcome outcome =
        receiver.admit({type(), datagram.pkey, true, recipient.port, &adapter_, qp_.port()})
            ? receiver.receive(burst, datagram.origin, datagram.grh, none)
            : Outcome::refused;
    if (outcome < Outcome::busy) {
      count_received(receiver.qp.receiving.traffic, recipient.port, datagram.volume);
      if (datagram.multicast) {
        receiver.adapter.port(recipient.port).count(adapter::Count::multicast_received);
      }
    }
    conclude(receiver, outcome, Answer::Kind::none);
    return outcome;
  });
}

/// After a busy recipient it goes on from that one, when the datagram is sent again.
template <class Recipients>
Outcome LocalLink::deliver_copies(const Datagram& datagram, Recipients recipients) {
  const std::uint32_t served = std::exchange(qp_.sending.copies_delivered, 0);
  std::uint32_t position = 0;
  Outcome outcome = Outcome::accepted;
  recipients([&](const fabric::Recipient& recipient) {
    const bool own = recipient.adapter == &adapter_ && recipient.identity == qp_.identity.load();
    if (outcome >= Outcome::busy || position++ < served ||
        (own && datagram.multicast && qp_.blocks_own_multicast) || !reaches(recipient)) {
      return;
    }
    const memory::Lease::Scope claims(executor_.lease);
    if (const Outcome one = deliver(datagram, recipient); one >= Outcome::busy) outcome = one;
  });
  if (outcome == Outcome::busy) qp_.sending.copies_delivered = position - 1;
  if (outcome == Outcome::accepted && datagram.multicast) {
    adapter_.port(qp_.port()).count(adapter::Count::multicast_sent);
  }
  return outcome;
}

/// False if it has not left by the ordinary way.
template <class Recipients, class Deliver>
bool LocalLink::send_to(const Datagram& datagram, const Route& route, Recipients recipients,
                        Deliver deliver_all) {
  const Burst& burst = datagram.burst;
  bool may_go = true;
  if (route.reachable) {
    recipients([&](const fabric::Recipient& one) {
      may_go =
          may_go && await_send_cqes(environment_.site().locker, *one.adapter, one.identity, {});
    });
  }
  DeliveryMark marked;
  if (!may_go || !mark(burst, marked)) return postpone(), false;
  if (!lets_pass(burst, route, datagram.volume)) return false;
  if (!route.reachable && type() != QpType::raw_packet) {
    queues::report_drop(environment_, adapter_, qp_, {}, qp_.sending.last_drop);
  }
  return report(burst, route.reachable ? deliver_all() : Outcome::refused, route, datagram.volume);
}

bool LocalLink::inspect(const Burst& burst, LinkLayer link_layer, transport::ud::PacketStart& start,
                        transport::Origin& origin) {
  memory::Copied copied = start.read(burst.payload, link_layer);
  if (copied == memory::Copied::yes) copied = start.inspect(origin.inspection);
  if (copied != memory::Copied::yes) give_back(burst, copied != memory::Copied::busy);
  return copied == memory::Copied::yes;
}

void LocalLink::send_datagram(const Burst& burst) {
  const transport::DatagramTarget& to = target();
  const Address& address = to.address;
  const adapter::SharedFabric& shared = environment_.fabric();
  if (address.port != qp_.port()) {
    requester_.fail_unsent(reasons::PortsDiffer{address.port, qp_.port()});
    return requester_.postpone();
  }
  if (remote_ != nullptr && fabric::leaves_fabric(shared, adapter_, address)) {
    Burst copy = burst;
    remote_->send(copy);
    return;
  }
  adapter::PortRecord& port = adapter_.port(address.port);
  const bool multicast = to.qp == multicast_qpn && address.global;
  const Path path{address, qp_.path().pkey_index};
  const Route route = multicast
                          ? fabric::depart(adapter_, path, qp_.sending.last_drop)
                          : fabric::resolve(shared, adapter_, path, to.qp, qp_.sending.last_drop);
  Datagram datagram{burst,
                    origin_of(qp_, route),
                    nullptr,
                    to.pkey.value_or(route.pkey),
                    volume_of(burst, type(), route),
                    multicast};
  const Volume volume = datagram.volume;
  wire::Grh grh;
  if (address.global && route.reachable) {
    const auto transport_size = static_cast<std::uint32_t>(volume.bytes - route.overhead +
                                                           wire::bth_size + wire::icrc_size);
    grh = wire::make_grh(port.gids[address.global->source_gid_index], *address.global,
                         transport_size);
    datagram.grh = &grh;
    datagram.origin.global = true;
  }

  transport::ud::PacketStart start;
  const bool may_be_ip = type() == QpType::ud && port.link_layer == LinkLayer::infiniband &&
                         burst.payload.length >= wire::ipv4_header_size;
  if (may_be_ip && !inspect(burst, LinkLayer::infiniband, start, datagram.origin)) return;

  const Lid lid = multicast ? address.lid : route.to_lid;
  bool left = false;
  if (multicast) {
    const fabric::Audience audience(shared, port, address.lid);
    const auto members = [&](const auto& visit) {
      fabric::for_each_member(shared, audience, address.global->destination, visit);
    };
    left = send_to(datagram, route, members, [&] { return deliver_copies(datagram, members); });
  } else {
    AdapterState& there = shared.adapters()[route.to_adapter];
    const fabric::Recipient one{&there, there.identity_of(to.qp, route.to_port), route.to_port};
    datagram.origin.path_bits = there.port(route.to_port).path_bits_of(raw(route.to_lid));
    const bool tunnelled = to.qp == wire::gsi_qpn && there.virtual_functions != 0;
    const auto only = [&](const auto& visit) { visit(one); };
    if (route.reachable && !start.headers().addresses.empty() && is_steered(one)) {
      const fabric::Frame seen(start.bytes(), start.headers(), LinkLayer::infiniband);
      const auto steered = [&](const auto& visit) { fabric::steer(one, seen, std::cref(visit)); };
      left = send_to(datagram, route, steered, [&] { return deliver_copies(datagram, steered); });
    } else {
      left = send_to(datagram, route, only, [&] {
        return tunnelled ? deliver_through_tunnel(datagram, there, route.to_port)
                         : deliver(datagram, one);
      });
    }
  }
  if (left && port.link_layer == LinkLayer::infiniband && !port.has_lid(lid)) {
    shared.destinations_of(port.place).count(lid, volume.packets, volume.bytes);
  }
}

void LocalLink::send_frame(const Burst& burst) {
  transport::ud::PacketStart start;
  transport::Origin origin{.ethernet = true};
  if (!inspect(burst, LinkLayer::ethernet, start, origin)) return;

  const fabric::Frame seen(start.bytes(), start.headers(), LinkLayer::ethernet);
  const Datagram frame{burst,
                       origin,
                       nullptr,
                       Pkey{},
                       {1, burst.payload.length},
                       fabric::is_multicast(seen.fields.destination_mac)};
  const auto steered = [&](const auto& visit) {
    fabric::steer(environment_.fabric(), adapter_, qp_.port(), seen, std::cref(visit));
  };
  send_to(frame, {.reachable = adapter_.port(qp_.port()).up, .from_port = qp_.port()}, steered,
          [&] { return deliver_copies(frame, steered); });
}

}  // namespace softhca::link
