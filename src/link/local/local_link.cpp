// What connections and datagrams share on the local link.
#include "link/local/local_link.hpp"

#include "queues/send_queue.hpp"

namespace softhca::link {
namespace {

/// Whether a receiver that has just run dry did not merely fall behind a stream.
bool is_late_with_receives(AdapterState& adapter, const QpRecord& receiver) {
  const transport::Parameters& parameters = receiver.connection.parameters;
  if (parameters.type == QpType::xrc_target) return false;
  return !(parameters.shared_receives ? adapter.srq(receiver.srq).kept_deep.load()
                                      : receiver.receiving.kept_deep.load());
}

}  // namespace

LocalLink::LocalLink(const Sender& sender, Link* remote) : Link(sender), remote_(remote) {
  const std::uint32_t mtu = std::max(qp_.connection.parameters.mtu, 1U);
  max_packets_ = std::max(environment_.tuning().burst_bytes >> (std::bit_width(mtu) - 1), 1U);
}

bool LocalLink::send(Burst& burst) {
  if (is_connected(type())) {
    if (burst.last && burst.payload.length > longest_marked_burst &&
        needs_mark(send_cq(), burst.opcode, signaled())) {
      burst = burst.slice(0, burst.packets - 1);
    }
    send_on_connection(burst);
  } else if (type() == QpType::srd) {
    send_reliable_datagram(burst);
  } else if (type() == QpType::raw_packet) {
    send_frame(burst);
  } else if (type() == QpType::gsi && adapter_.virtual_functions != 0) {
    send_through_tunnel(burst);
  } else {
    send_datagram(burst);
  }
  return true;
}

bool LocalLink::mark(const Burst& burst, DeliveryMark& mark) const {
  return !burst.last || !needs_mark(send_cq(), burst.opcode, signaled()) ||
         mark.take(environment_.site().locker, send_cq());
}

[[gnu::cold]] void LocalLink::drop(QpName recipient, const Reason& reason) {
  qp_.sending.last_drop = reason;
  // On Ethernet the route depends on where the peer is.
  qp_.sending.route.forget();
  queues::report_drop(environment_, adapter_, qp_, recipient, reason);
}

[[gnu::cold]] Outcome LocalLink::miss(QpName recipient, const Reason& reason) {
  missed_ = true;
  drop(recipient, reason);
  return Outcome::refused;
}

void LocalLink::conclude(Receiver& receiver, Outcome outcome, Answer::Kind nak) {
  const QpRecord& peer = receiver.qp;
  if (outcome == Outcome::refused) {
    drop(name_of(receiver.adapter, peer), receiver.refusal());
    if (nak == Answer::Kind::receiver_not_ready) {
      qp_.sending.state.unkindness.receive_was_late = is_late_with_receives(receiver.adapter, peer);
    }
  } else if (outcome == Outcome::duplicate && is_connected(type()) && !is_dc(type()) &&
             !peer.has_heard_peer()) {
    // It repeats nothing: the two ends started at different PSNs.
    environment_.report_sparingly(
        {.kind = queues::Incident::Kind::dropped,
         .qp = name_of(adapter_, qp_),
         .reason = reasons::OutOfSequence{qp_.sending.state.next_psn.value(),
                                          peer.receiving.rc.expected_psn.value()},
         .recipient = name_of(receiver.adapter, peer)});
  }
  receiver.conclude(outcome, nak);
}

bool LocalLink::report(const Burst& burst, Outcome outcome, const Route& route, Volume volume) {
  if (outcome >= Outcome::busy) {
    give_back(burst, outcome == Outcome::bad_source);
    return false;
  }
  adapter::PortRecord& port = adapter_.port(route.from_port);
  if (route.reachable || port.up) {
    count_sent(qp_.sending.traffic, route.from_port, volume);
  } else {
    port.count(adapter::Count::transmit_discards);
  }
  if ((std::exchange(missed_, false) || !route.reachable) && route.to_port != 0) {
    auto& counts = environment_.fabric().adapters()[route.to_adapter].port(route.to_port).counts;
    counts[raw(adapter::Count::stray_packets)] += volume.packets;
    counts[raw(adapter::Count::stray_bytes)] += volume.bytes;
  }
  requester_.sent(burst);
  return true;
}

}  // namespace softhca::link
