#include "engine/express.hpp"

#include "engine/counting.hpp"
#include "engine/local_link.hpp"

namespace softhca::engine {
namespace {

using transport::SendRequest;

constexpr std::uint32_t most_segments = 8;
using Extents = std::array<memory::Extent, most_segments>;

/// A locked pair of QPs whose routes are proven.
class Express {
 public:
  Express(const Engine& engine, memory::Executor& executor, AdapterState& here, QpRecord& qp,
          AdapterState& there, QpRecord& peer)
      : engine_(engine), executor_(executor), here_(here), qp_(qp), there_(there), peer_(peer) {}

  /// False if nothing has changed that the transport would not do again.
  bool deliver(const SendRequest& request) {
    // One copy of the code for the commonest shape of each, with the loops and choices gone.
    const std::uint32_t pieces = request.segments.count;
    if (request.opcode == Opcode::write && pieces == 1) return deliver(request, Opcode::write, 1);
    if (request.opcode == Opcode::send && pieces == 1) return deliver(request, Opcode::send, 1);
    return is_ordinary(request.opcode) && pieces <= most_segments &&
           deliver(request, request.opcode, pieces);
  }

 private:
  static bool is_ordinary(Opcode opcode) {
    return opcode == Opcode::write || opcode == Opcode::send ||
           opcode == Opcode::send_with_immediate || opcode == Opcode::write_with_immediate;
  }

  bool deliver(const SendRequest& request, Opcode opcode, std::uint32_t segment_count) {
    const transport::Parameters& parameters = qp_.connection.parameters;
    if (request.malformed || request.segments.length == 0 ||
        request.segments.length > std::min(engine_.tuning().burst_bytes, parameters.max_message) ||
        !peer_.receiving.state.awaits_message_at(qp_.sending.state.next_psn)) {
      return false;
    }
    const auto length = static_cast<std::uint32_t>(request.segments.length);
    Extents source;
    if (!gather(request, segment_count, source)) return false;
    const memory::Payload payload{source.data(), 0, length};
    const std::uint32_t packets = transport::packets_for(length, parameters.mtu);
    if (!(opcode == Opcode::write ? write(request, payload, packets)
                                  : place_in_receive(request, payload, packets))) {
      return false;
    }
    count(opcode, packets, length);
    qp_.sending.state.sent_and_acknowledged(request.span, packets);
    return true;
  }

  bool gather(const SendRequest& request, std::uint32_t segment_count, Extents& extents) {
    memory::Reach reach(executor_, here_.keys, here_.index);
    for (std::uint32_t i = 0; i < segment_count; ++i) {
      const auto& [address, length, key] = request.segments.entries[i];
      if (request.inlined) {
        extents[i] = memory::extent_of(pointer_to(address), length);
      } else if (!reach.resolve_region(qp_.connection.parameters.domain, raw(key), Access::none,
                                       address, length, extents[i])) {
        return false;
      }
    }
    return true;
  }

  bool scatter(const transport::ReceiveRequest& receive, std::uint32_t length, Extents& extents) {
    memory::Reach reach(executor_, there_.keys, there_.index);
    for (std::uint32_t i = 0; length != 0; ++i) {
      const memory::Segment& segment = receive.segments.entries[i];
      const std::uint32_t size = std::min(length, segment.length);
      if (!reach.resolve_region(receive.domain, raw(segment.key), Access::local_write,
                                segment.address, size, extents[i])) {
        return false;
      }
      length -= size;
    }
    return true;
  }

  bool copy_to_rkey(const SendRequest& request, const memory::Payload& payload) {
    const transport::Parameters& parameters = peer_.connection.parameters;
    memory::Extent target;
    return allows(parameters.access, Access::remote_write) &&
           memory::Reach(executor_, there_.keys, there_.index)
               .resolve_region(parameters.domain, raw(request.rkey), Access::remote_write,
                               raw(request.remote_address), payload.length, target) &&
           memory::copy(memory::payload_of(target), payload, memory::Order::last_byte_last) ==
               memory::Copied::yes;
  }

  bool copy_to_receive(const transport::ReceiveRequest& receive, const memory::Payload& payload) {
    Extents target;
    return receive.segments.count <= most_segments && payload.length <= receive.segments.length &&
           scatter(receive, payload.length, target) &&
           memory::copy({target.data(), 0, payload.length}, payload) == memory::Copied::yes;
  }

  bool write(const SendRequest& request, const memory::Payload& payload, std::uint32_t packets) {
    if (!copy_to_rkey(request, payload)) return false;
    peer_.receiving.state.received_whole(packets);
    return true;
  }

  bool place_in_receive(const SendRequest& request, const memory::Payload& payload,
                        std::uint32_t packets) {
    ReceiveSide queue(engine_, executor_.lease, there_, peer_);
    transport::ReceiveRequest receive;
    if (queue.take(Srqn{}, receive) != ReceiveSide::Found::yes ||
        !(request.opcode == Opcode::write_with_immediate ? copy_to_rkey(request, payload)
                                                         : copy_to_receive(receive, payload))) {
      return false;
    }
    peer_.receiving.state.received_whole(packets);
    transport::Origin origin = origin_of(qp_, qp_.sending.route, qp_.path().address);
    origin.pkey_index = peer_.path().pkey_index;
    queue.complete({.opcode = request.opcode,
                    .solicited = request.solicited,
                    .id = receive.id,
                    .length = payload.length,
                    .immediate = request.immediate,
                    .origin = origin});
    return true;
  }

  void count(Opcode opcode, std::uint32_t packets, std::uint32_t length) {
    const adapter::Route& route = qp_.sending.route;
    const Volume message = volume_of(opcode, true, packets, length, route.overhead);
    const Volume ack{1, peer_.receiving.route.overhead + wire::aeth_size};
    count_sent(qp_.sending.traffic, route.from_port, message);
    count_received(qp_.sending.traffic, route.from_port, ack);
    count_received(peer_.receiving.traffic, route.to_port, message);
    count_sent(peer_.receiving.traffic, route.to_port, ack);
  }

  const Engine& engine_;
  memory::Executor& executor_;
  AdapterState& here_;
  QpRecord& qp_;
  AdapterState& there_;
  QpRecord& peer_;
};

/// Whether `peer`, which is locked, is still what `qp` has proven its route against.
bool still_paired(const memory::Executor& executor, const AdapterState& adapter, const QpRecord& qp,
                  const QpRecord& peer) {
  const adapter::Route& back = peer.receiving.route;
  return peer.identity.load() == raw(qp.destination) &&
         back.proven_at == qp.sending.route.proven_at && back.to_adapter == adapter.index &&
         peer.destination == qp.connection.parameters.number &&
         peer.connection.state.load() != QpState::error &&
         !executor.commons.processes.may_have_ended(peer.owner);
}

}  // namespace

[[gnu::flatten]] bool run_express(const Engine& engine, memory::Executor& executor,
                                  AdapterState& adapter, QpRecord& qp) {
  const adapter::SharedFabric& fabric = engine.site().fabric;
  transport::RequesterState& state = qp.sending.state;
  if (qp.sending.route.proven_at != fabric.state().topology.load() || !state.idle() ||
      qp.connection.state.load() != QpState::rts) {
    return false;
  }
  SendSide queue(engine, adapter, qp);
  SendRequest request;
  if (!queue.fetch(state.next, request)) return true;

  AdapterState& there = fabric.adapters()[qp.sending.route.to_adapter];
  QpRecord& peer = there.qp(raw(qp.destination));
  if (peer.identity.load() != raw(qp.destination) || peer.wanted.load()) return false;
  const Locked locked(peer.receiving.lock, executor.locker);
  if (!locked) return false;
  if (locked.inherited()) {
    ReceiveSide(engine, executor.lease, there, peer).catch_up();
    return false;
  }
  if (!still_paired(executor, adapter, qp, peer)) return false;

  Express express(engine, executor, adapter, qp, there, peer);
  // The transport takes over after one burst's worth, which bounds the time that the peer is
  // locked.
  constexpr std::uint64_t least_work = 4096;
  for (std::uint64_t work = 0; work < engine.tuning().burst_bytes;
       work += std::max(request.segments.length, least_work)) {
    const std::uint32_t index = state.next;
    if (!express.deliver(request)) return false;
    if ((request.signaled || qp.connection.parameters.signal_all) &&
        !queue.complete(transport::completion_of(request, index, Status::success))) {
      state.set_timer(transport::Timer::resume);
      return false;
    }
    state.retire_all();
    queue.release(state.oldest);
    if (!queue.fetch(state.next, request)) return true;
  }
  return false;
}

}  // namespace softhca::engine
