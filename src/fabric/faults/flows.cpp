#include "fabric/faults/flows.hpp"

namespace softhca::fabric {

void Flows::add(std::uint8_t adapter, std::uint32_t qp, std::uint64_t label) {
  Qp& flow = slot_of(adapter, qp);
  std::construct_at(&flow)->label = label;
  flow.key.store(key_of(adapter, qp));
}

Flows::Qp* Flows::find(std::uint8_t adapter, std::uint32_t qp) {
  Qp& flow = slot_of(adapter, qp);
  return qp != 0 && flow.key.load() == key_of(adapter, qp) ? &flow : nullptr;
}

std::uint32_t Flows::place_of(const Position& position) {
  using Sequence = Position::Sequence;
  constexpr std::uint32_t psn_mask = 0xffffff;
  const Qp* flow = find(position.adapter, position.qp);
  if (flow == nullptr || position.sequence > Sequence::received_psn) return position.index;
  const bool sent = position.sequence == Sequence::sent_psn;
  return (position.index - (sent ? flow->first_sent_psn : flow->first_received_psn)) & psn_mask;
}

Chance Flows::chance_at(Chance dice, const Position& position) {
  const Qp* flow = find(position.adapter, position.qp);
  return dice.about(flow != nullptr ? flow->label : key_of(position.adapter, position.qp))
      .about(raw(position.sequence))
      .about(place_of(position));
}

std::uint32_t Flows::strikes_of(std::uint64_t packet) const {
  const std::uint64_t known = strikes_[packet & count_mask].load();
  return (known ^ packet) <= count_mask ? known & count_mask : 0;
}

void Flows::count_strike(std::uint64_t packet) {
  const std::uint64_t count = (strikes_of(packet) + 1) & count_mask;
  strikes_[packet & count_mask].store((packet & ~count_mask) | count);
}

}  // namespace softhca::fabric
