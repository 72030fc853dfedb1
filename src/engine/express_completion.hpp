// Receives and completions on the express paths. `Codec` is a model's own type, or adapter::Model.
#pragma once

#include "engine/express_payload.hpp"

namespace softhca::engine::express {

using transport::PlainRequest;
using transport::ReceiveRequest;

// Completions.

/// Whether a locked CQ needs nothing but the entry written.
template <class Codec>
bool takes_entry_quietly(const Codec& codec, const adapter::Site& site, KnownCq& cq) {
  return cq.record->armed == Notify::none && !cq.record->timestamps &&
         (cq.resizes == cq.record->resizes || cq.look_again(site)) &&
         adapter::has_room(codec, *cq.record, cq.view);
}

void complete_receive_in_any_state(Sender sender, const transport::Completion& completion);

template <class Codec>
void complete_receive(const Codec& codec, const Sender& sender, const PlainRequest& request,
                      std::uint64_t id) {
  Lane& lane = sender.lane;
  QpRecord& peer = *lane.peer;
  const adapter::Site& site = sender.engine().site();
  const adapter::Hold held = peer.receiving.hold.load(std::memory_order_relaxed);
  const auto completion = [&] {
    return transport::Completion{.opcode = request.opcode,
                                 .solicited = request.solicited,
                                 .index = held.position,
                                 .id = id,
                                 .length = request.data.length,
                                 .immediate = request.immediate,
                                 .origin = lane.origin};
  };
  if (const Locked locked(lane.receive_cq.record->lock, site.locker.self, Locked::IfFree{});
      locked && takes_entry_quietly(codec, site, lane.receive_cq)) [[likely]] {
    if (peer.receive_ring.reports_progress) codec.report_progress(lane.receives, held.position + 1);
    adapter::append(codec, *lane.receive_cq.record, lane.receive_cq.view, completion(),
                    {.qp = peer.connection.parameters.number,
                     .handle = peer.completion_handle,
                     .from_srq = held.from_srq},
                    &peer, held.after_completion());
    lane.watched_line.set(
        address_of(codec.watched_for(lane.receive_cq.view, lane.receive_cq.record->produced)));
    return;
  }
  complete_receive_in_any_state(sender, completion());
}

/// False if the CQ is busy: the transport then owes the completion.
bool complete_send_in_any_state(Sender sender, const transport::Completion& completion);

template <class Codec>
bool complete_send(const Codec& codec, const Sender& sender, const PlainRequest& request) {
  Lane& lane = sender.lane;
  const QpRecord& qp = sender.qp();
  const adapter::Site& site = sender.engine().site();
  const auto completion = [&, index = qp.sending.state.oldest] {
    return transport::Completion{
        .opcode = request.opcode, .index = index, .id = request.id, .length = request.data.length};
  };
  if (const Locked locked(lane.send_cq.record->lock, site.locker.self, Locked::IfFree{});
      locked && takes_entry_quietly(codec, site, lane.send_cq)) [[likely]] {
    // Whoever sees the completion must find its entry free.
    if (qp.send_ring.reports_progress) codec.report_progress(lane.requests, completion().index + 1);
    adapter::append(
        codec, *lane.send_cq.record, lane.send_cq.view, completion(),
        {.qp = qp.connection.parameters.number, .is_send = true, .handle = qp.completion_handle});
    return true;
  }
  return complete_send_in_any_state(sender, completion());
}

// Receives.

template <class Codec>
bool take_own_receive(const Codec& codec, const Lane& lane, ReceiveRequest& receive) {
  QpRecord::Receiving& receiving = lane.peer->receiving;
  const adapter::Hold held = receiving.hold.load(std::memory_order_relaxed);
  if (!lane.peer_has_own_receives || held.parked ||
      (receiving.posted == held.position &&
       !receiving.note_posted(held.position, codec.receives_posted(lane.receives, held.position))))
      [[unlikely]] {
    return false;
  }
  fetch_own_receive(codec, *lane.peer, lane.receives, held.position, receive);
  return true;
}

bool take_any_receive(Sender sender, memory::Segment data, bool inlined, ReceiveRequest& receive);

/// `codec` is the peer's.
template <class Codec>
bool place_in_receive(const Codec& codec, const Sender& sender, const PlainRequest& request,
                      std::uint32_t packets) {
  ReceiveRequest receive;
  if (!(take_own_receive(codec, sender.lane, receive) ||
        take_any_receive(sender, request.data, request.inlined, receive)) ||
      !(request.opcode == Opcode::write_with_immediate ? copy_to_rkey(sender, request)
                                                       : copy_to_receive(sender, request, receive)))
      [[unlikely]] {
    return false;
  }
  sender.lane.peer->receiving.state.received_whole(packets);
  complete_receive(codec, sender, request, receive.id);
  return true;
}

}  // namespace softhca::engine::express
