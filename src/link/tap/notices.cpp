#include "link/tap/notices.hpp"

namespace softhca::link {

bool post_notice(const queues::Environment& environment, const fabric::NoticeLabel& label,
                 ByteView header, ByteView bytes) {
  fabric::NoticeBox& box = fabric::tap_state_of(environment.fabric()).notices;
  const bool posted = box.post(label, {header, bytes});
  if (box.needs_waking()) environment.surroundings().wake_owner();
  return posted;
}

void hold_up(const queues::Environment& environment, NoticeKind kind, fabric::Stream stream,
             bool is_answer, const fabric::Fate& fate, Instant now, ByteView header,
             ByteView bytes) {
  const fabric::NoticeLabel label{kind, now + fate.hold, stream};
  if (is_answer && fate.waits()) {
    std::atomic<Instant>& last = fabric::tap_state_of(environment.fabric()).last_answer_of(stream);
    for (Instant known = last.load(); known < label.when;) {
      if (last.compare_exchange_weak(known, label.when)) break;
    }
  }
  if (fate.waits()) post_notice(environment, label, header, bytes);
  if (fate.duplicated != nullptr) post_notice(environment, label, header, bytes);
}

void record_frame(const queues::Environment& environment, const fabric::Occasion& occasion,
                  const fabric::Fate& fate, Instant now, ByteView frame) {
  const auto id_of = [](const fabric::Rule* rule) {
    return rule != nullptr ? rule->id.load() : FaultId::none;
  };
  const Record record{
      occasion.place,         occasion.inbound, id_of(fate.lost), id_of(fate.corrupted),
      id_of(fate.duplicated), id_of(fate.held), fate.hold};
  if (!post_notice(environment, {NoticeKind::record, now}, bytes_in(record), frame)) {
    ++fabric::tap_state_of(environment.fabric()).unrecorded;
  }
}

void trace_fate(const queues::Environment& environment, const fabric::Occasion& occasion,
                const fabric::Fate& fate, Instant now) {
  fabric::TapState& state = fabric::tap_state_of(environment.fabric());
  for (const fabric::Rule* rule : {fate.lost, fate.corrupted, fate.duplicated, fate.held}) {
    // What holds up every packet is no event.
    if (rule == nullptr ||
        (rule == fate.held && rule->spec.chance == fabric::FaultSpec::certain &&
         rule->spec.nth == 0) ||
        !state.tally_of(occasion.process).traced.load() || state.crowded()) {
      continue;
    }
    const StruckPacket struck{
        rule->id.load(), occasion.process, occasion.qp.value_or(0), occasion.opcode,
        occasion.position ? state.faults.flows.place_of(*occasion.position) : 0};
    post_notice(environment, {NoticeKind::struck_packet, now}, bytes_in(struck));
  }
}

void flip_bit(std::span<std::byte> packet, Chance& chance) {
  const std::span rest = packet.subspan(wire::bth_size);
  const std::uint64_t bit = chance.below(rest.size() * 8);
  rest[bit / 8] ^= static_cast<std::byte>(1U << bit % 8);
}

}  // namespace softhca::link
