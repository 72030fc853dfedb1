#include "adapter/completion_ring.hpp"

#include "adapter/channel_events.hpp"

namespace softhca::adapter {

/// The dead holder's entry counts if its last store was made.
[[gnu::cold, gnu::noinline]] void recover_cq(const Codec& codec, AdapterState& adapter,
                                             CqRecord& cq, const RingView& ring) {
  const bool written = ring && codec.completion_written(ring, cq.produced);
  const std::uint32_t receiver = cq.intent.qp.load();
  if (written && receiver != 0 && cq.intent.before == cq.produced) {
    adapter.qp(receiver).receiving.hold.store(cq.intent.hold);
  }
  cq.intent.qp.store(0);
  if (const std::uint64_t slot = cq.intent.slot.load();
      slot != 0 && (written || cq.intent.before != cq.produced)) {
    cq.last_slot = static_cast<std::uint32_t>(slot);
  }
  cq.intent.slot.store(0);
  if (written) ++cq.produced;
  cq.room = 0;
  // An event too many does no harm, and one too few does. The fabric's owner announces it.
  if (cq.armed != Notify::none && cq.notified_until != cq.produced) fire_cq_event(adapter, cq);
}

/// It counts before it disarms, so that a death in between loses nothing.
[[gnu::noinline]] CqNews fire_cq_event(AdapterState& adapter, CqRecord& cq) {
  const bool heard = cq.channel.load() != ChannelId::none;
  if (heard) {
    CqEvents events = cq.events.load();
    if (events.waiting == 0) draw_ticket(adapter, cq);
    while (!cq.events.compare_exchange_weak(events, {events.waiting + 1, events.delivered})) {
    }
  }
  ++cq.events_fired;
  cq.held_back = 0;
  cq.armed = Notify::none;
  cq.notified_until = cq.produced;
  return heard ? CqNews::event : CqNews::none;
}

[[gnu::noinline]] CqNews moderate_cq_event(AdapterState& adapter, CqRecord& cq) {
  const Moderation moderation = cq.moderation.load();
  if (moderation.microseconds == 0 || ++cq.held_back >= moderation.count) {
    return fire_cq_event(adapter, cq);
  }
  return cq.held_back == 1 ? CqNews::held_back : CqNews::none;
}

CqNews CompletionRing::release_event() {
  return cq_.held_back != 0 ? fire_cq_event(adapter_, cq_) : CqNews::none;
}

CqNews CompletionRing::arm(Notify notify) {
  cq_.arming_is_heard = true;
  return raise_arming(notify);
}

CqNews CompletionRing::raise_arming(Notify notify) {
  if (!ring_ || notify == Notify::none) return CqNews::none;
  cq_.armed = std::max(cq_.armed, notify);
  const std::uint32_t unannounced = std::min(
      codec_.completions_unread_when_armed(ring_, cq_.produced), cq_.produced - cq_.notified_until);
  const std::uint32_t since_cause = notify == Notify::any ? 0 : cq_.produced - cq_.solicited_until;
  return since_cause < unannounced ? fire_cq_event(adapter_, cq_) : CqNews::none;
}

CqNews CompletionRing::arm_as_asked(const Site& site) {
  Ring asking = cq_.ring;
  if (cq_.arm_record != 0) asking.record = cq_.arm_record;
  const RingView view = site.view(cq_.owner, asking);
  const Notify owed = cq_.arm_owed.exchange(Notify::none);
  if (!view) return CqNews::none;
  const Notify taken = cq_.arming_is_heard ? Notify::none : codec_.take_arm_request(view);
  return raise_arming(std::max({owed, taken, codec_.armed_for(view, cq_.events_fired)}));
}

std::uint32_t CompletionRing::void_entries_of(const QpRecord& qp, QpEnd end) {
  return ring_ ? codec_.void_completions(ring_, cq_.produced, qp.completion_handle, end) : 0;
}

Result<> CompletionRing::resize(const CqLayout& layout, const RingView& to) {
  if (!ring_ || !to) return refuse(reasons::SystemError{ENOMEM});
  SOFTHCA_TRY(at_most(Quantity::cq_entries, unread(), layout.capacity));
  const std::uint32_t produced = codec_.switch_completions(ring_, to, cq_.produced);
  cq_.solicited_until += produced - cq_.produced;
  cq_.notified_until += produced - cq_.produced;
  cq_.produced = produced;
  cq_.ring = layout.ring;
  ++cq_.resizes;
  cq_.capacity = layout.capacity;
  cq_.room = 0;
  return {};
}

}  // namespace softhca::adapter
