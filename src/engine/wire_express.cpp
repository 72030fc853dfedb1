#include "engine/wire_express.hpp"

#include "engine/express_completion.hpp"
#include "engine/wire_link.hpp"
#include "engine/wire_outbox.hpp"

namespace softhca::engine::express {
namespace {

bool has_foreign_lane(const Engine& engine, AdapterState& adapter, QpRecord& qp,
                      adapter::Route& route, Lane& lane) {
  return (route.pairing != 0 && lane.foreign_pairing == route.pairing &&
          lane.topology == engine.topology()) ||
         open_foreign_lane(engine, adapter, qp, route, lane);
}

/// Null unless the QP is sending as usual.
Lane* sending_lane(const Engine& engine, AdapterState& adapter, QpRecord& qp) {
  Lane& lane = engine.lanes().of(adapter, qp);
  const bool usual = engine.lanes() && qp.connection.state.load() == QpState::rts &&
                     qp.connection.events.load() == 0 &&
                     has_foreign_lane(engine, adapter, qp, qp.sending.route, lane);
  return usual ? &lane : nullptr;
}

/// Whether the oldest request is the only one, and a send or a write of one packet.
bool fetch_lone_request(const Lane& lane, PlainRequest& request, transport::InlineRoom& room) {
  return lane.engine->model_of(*lane.here)
                 .fetch_plain(lane.requests, lane.qp->sending.state.oldest, request, room) ==
             adapter::Model::Fetched::last_plain &&
         request.opcode != Opcode::read && request.data.length - 1 < lane.longest_packet;
}

/// Null if it takes a system call to reach, or its key does not grant it.
const std::byte* bytes_to_send(const Sender& /*sender*/, const PlainRequest& request) {
  if (request.inlined) return pointer_to(request.data.address);
  return nullptr;
}

std::optional<Opcode> whole_message_in(wire::Operation operation) {
  switch (operation) {
    case wire::Operation::send_only: return Opcode::send;
    case wire::Operation::send_only_with_immediate: return Opcode::send_with_immediate;
    case wire::Operation::write_only: return Opcode::write;
    case wire::Operation::write_only_with_immediate: return Opcode::write_with_immediate;
    default: return std::nullopt;
  }
}

}  // namespace

[[gnu::flatten, gnu::noinline]] void send_abroad(const Engine& engine, memory::Lease& lease,
                                                 AdapterState& adapter, QpRecord& qp) {
  transport::RequesterState& state = qp.sending.state;
  Lane* lane = state.idle() ? sending_lane(engine, adapter, qp) : nullptr;
  PlainRequest request{};
  transport::InlineRoom room;
  if (lane == nullptr || !fetch_lone_request(*lane, request, room)) return;
  const std::byte* bytes = bytes_to_send({*lane, lease}, request);
  if (bytes == nullptr) return;

  const std::uint32_t length = request.data.length;
  const memory::Extent payload = memory::extent_of(bytes, length);
  const adapter::Course course = course_of(adapter, qp, qp.sending.route);
  Outbox outbox(*engine.wire());
  acknowledge_first(outbox, qp, course);
  if (outbox.add(course, transport::Burst{.opcode = request.opcode,
                                          .first = true,
                                          .last = true,
                                          .solicited = request.solicited,
                                          .wants_ack = true,
                                          .migrated = true,
                                          .psn = state.next_psn,
                                          .packets = 1,
                                          .immediate = request.immediate,
                                          .address = request.remote_address,
                                          .rkey = request.rkey,
                                          .total_length = length,
                                          .payload = memory::payload_of(payload)}) !=
      memory::Copied::yes) {
    return;
  }
  outbox.add_held_acknowledgement();
  flush_for(engine, outbox, adapter, qp);

  // The rest happens while the packet travels.
  const Instant now = engine.surroundings().now();
  qp.abroad.pacing.observe(state, now, engine.wire()->greatest_window(1U << lane->log_mtu));
  qp.abroad.pacing.note_sent(state, now);
  state.sent_whole(request.span, 1);
  count_sent(*lane->near_traffic, plain_volume_of(request.opcode, 1, length, lane->overhead));
  note_speech(engine, qp, now);
}

[[gnu::flatten, gnu::noinline]] bool take_acknowledgement(const Engine& engine,
                                                          memory::Lease& lease,
                                                          AdapterState& adapter, QpRecord& qp,
                                                          const wire::Packet& packet) {
  transport::RequesterState& state = qp.sending.state;
  if (!transport::is_plain_acknowledgement(packet) || !state.awaits_only(packet.psn)) return false;
  Lane* lane = sending_lane(engine, adapter, qp);
  PlainRequest request{};
  transport::InlineRoom room;
  if (lane == nullptr || !fetch_lone_request(*lane, request, room) ||
      state.oldest + request.span != state.unbegun) {
    return false;
  }
  state.progress_to(state.unsent_psn);
  const adapter::Model& model = engine.model_of(adapter);
  if ((request.signaled || lane->signal_all) && !complete_send(model, {*lane, lease}, request)) {
    return true;
  }
  state.retire_all();
  if (qp.send_ring.reports_progress) model.report_progress(lane->requests, state.oldest);
  return true;
}

[[gnu::flatten, gnu::noinline]] bool take_message(const Engine& engine, memory::Lease& lease,
                                                  AdapterState& adapter, QpRecord& qp, Lane& lane,
                                                  const wire::Packet& packet, ByteView payload) {
  transport::ResponderState& state = qp.receiving.state;
  const std::optional<Opcode> opcode = whole_message_in(packet.operation);
  const auto length = static_cast<std::uint32_t>(payload.size());
  if (!opcode || !packet.wants_ack || !state.established || !state.awaits_message_at(packet.psn) ||
      length - 1 >= qp.connection.parameters.mtu ||
      (transport::traits(*opcode).writes && packet.length != length) ||
      qp.abroad.response_due.load(std::memory_order_relaxed) != Instant{} ||
      !has_foreign_lane(engine, adapter, qp, qp.receiving.route, lane)) {
    return false;
  }
  const Sender sender{lane, lease};
  const PlainRequest request{.opcode = *opcode,
                             .inlined = true,
                             .solicited = packet.solicited,
                             .immediate = packet.immediate,
                             .rkey = packet.rkey,
                             .remote_address = packet.address,
                             .data = {address_of(payload.data()), length}};
  if (request.opcode == Opcode::write) {
    if (!copy_to_rkey(sender, request)) return false;
    state.received_whole(1);
    return true;
  }
  // If this fails, the transport finds the same message, and takes the flag back.
  qp.abroad.owes_acknowledgement.store(true, std::memory_order_release);
  return place_in_receive(engine.model_of(adapter), sender, request, 1);
}

}  // namespace softhca::engine::express
