// Matching, counting and rolling the dice.
#include "fabric/faults/table.hpp"

#include "transport/packets.hpp"

namespace softhca::fabric {
namespace {

/// Takes the link for as long as the packet needs, and says how long that is from now.
Duration queue_up(std::atomic<Instant>& link, std::uint64_t bits_per_second, std::uint32_t size,
                  Instant now) {
  // A reader may meet a slot that is being given to another fault.
  const Duration needed(size * 8ULL * std::nano::den / std::max<std::uint64_t>(bits_per_second, 1));
  Instant taken = link.load();
  while (!link.compare_exchange_weak(taken, std::max(taken, now) + needed)) {
  }
  return std::max(taken, now) + needed - now;
}

}  // namespace

Tap taps_of(const FaultSpec& spec) {
  if (affects_packets(spec.kind)) return Tap::packets;
  if (spec.kind == FaultKind::fail) return Tap::verbs;
  if (spec.kind != FaultKind::status) return spec.nth != 0 ? Tap::requests : Tap::none;
  constexpr std::uint16_t receives = bit_for(OpcodeClass::recv);
  return (spec.opcodes != receives ? Tap::requests : Tap::none) |
         ((spec.opcodes & receives) != 0 ? Tap::receives : Tap::none);
}

OpcodeClass class_of(Opcode opcode) {
  if (transport::traits(opcode).sends) return OpcodeClass::send;
  if (transport::is_atomic(opcode)) return OpcodeClass::atomic;
  if (opcode == Opcode::read) return OpcodeClass::read;
  return opcode == Opcode::flush ? OpcodeClass::flush : OpcodeClass::write;
}

OpcodeClass class_of(const wire::Packet& packet) {
  const memory::Extent nothing{};
  if (!wire::is_response(packet.operation)) {
    return class_of(transport::burst_of(packet, nothing, 0).opcode);
  }
  switch (transport::answer_of(packet, nothing, 0).kind) {
    case transport::Answer::Kind::ack: return OpcodeClass::ack;
    case transport::Answer::Kind::read_data: return OpcodeClass::read_response;
    case transport::Answer::Kind::atomic_data: return OpcodeClass::atomic_response;
    default: return OpcodeClass::nak;
  }
}

TrafficClass class_of(QpType type) {
  switch (type) {
    case QpType::dc_initiator:
    case QpType::dc_target:
    case QpType::rc: return TrafficClass::rc;
    case QpType::uc: return TrafficClass::uc;
    case QpType::ud: return TrafficClass::ud;
    case QpType::srd: return TrafficClass::srd;
    case QpType::raw_packet: return TrafficClass::raw;
    default: return is_special(type) ? TrafficClass::mad : TrafficClass::xrc;
  }
}

bool Rule::aims_at(ProcessId process) const {
  if (spec.pid == 0 && spec.process_name[0] == '\0') return true;
  return process != ProcessId::none &&
         processes[ProcessTable::slot_of(process)].meant.load() == process;
}

bool Rule::covers(const Occasion& occasion, Instant now) const {
  if (id.load() == FaultId::none || (raw(taps) & raw(occasion.tap)) == 0 || now < begins ||
      now >= ends || !aims_at(occasion.process)) {
    return false;
  }
  const auto joins = [&](Place one, Place other) {
    return spec.place.includes(one) && spec.peer.includes(other);
  };
  if (spec.kind == FaultKind::partition) {
    // A host that is cut off still reaches itself.
    const auto holds_both = [&](Place side) {
      return side.is_host() && side.includes(occasion.place) && side.includes(occasion.peer);
    };
    if (holds_both(spec.place) || holds_both(spec.peer)) return false;
    return joins(occasion.place, occasion.peer) || joins(occasion.peer, occasion.place);
  }
  if (spec.kind == FaultKind::fail &&
      (spec.verb == Verb::any ? !sets_up(occasion.verb) : spec.verb != occasion.verb)) {
    return false;
  }
  if (spec.command != 0 && spec.command != occasion.command) return false;
  return joins(occasion.place, occasion.peer) && spec.selects(occasion.qp, occasion.type) &&
         spec.selects(occasion.opcode);
}

/// Each attempt to send a packet that has been struck gets a new chance. One that has passed passes
/// again, since how often it is resent for the sake of others depends on timing.
std::optional<Chance> Rule::roll(const Occasion& occasion, Flows& flows, std::uint64_t seed) {
  const std::uint64_t ordinal = ++matched;
  const Chance dice = Chance(seed).about(raw(id.load()));
  Chance chance = dice.about(ordinal);
  std::optional<std::uint64_t> packet;
  if (occasion.position) {
    const Position& position = *occasion.position;
    chance = flows.chance_at(dice, position).about(raw(occasion.opcode));
    packet = chance.about(position.qp).about(position.adapter).next();
    chance = chance.about(flows.strikes_of(*packet));
  } else if (occasion.tap == Tap::verbs) {
    chance = dice.about(flows.label_of(occasion.process))
                 .about(processes[ProcessTable::slot_of(occasion.process)].calls++);
  }
  if (ordinal < spec.nth || chance.below(FaultSpec::certain) >= spec.chance) return std::nullopt;
  for (std::uint64_t before = struck.load(); before < spec.count;) {
    if (!struck.compare_exchange_weak(before, before + 1)) continue;
    if (packet) flows.count_strike(*packet);
    return chance;
  }
  return std::nullopt;
}

reasons::Injected Rule::reason() const {
  reasons::Injected reason{raw(id.load()), spec.error, spec.status, {}};
  fault_kind_names[raw(spec.kind)].copy(reason.kind.data(), reason.kind.size());
  return reason;
}

Rule::Link& Rule::link_of(const Occasion& occasion) {
  const std::size_t port = occasion.place.adapter * adapter::max_ports + occasion.place.port - 1;
  return links[(port * 2 + (occasion.inbound ? 1 : 0)) % links.size()];
}

Rule* FaultTable::find(FaultId id) {
  for (Rule& rule : in_use()) {
    if (id != FaultId::none && rule.id.load() == id) return &rule;
  }
  return nullptr;
}

Fate FaultTable::judge(const Occasion& packet, std::uint32_t size, Instant now,
                       std::uint64_t seed) {
  Fate fate;
  strike(packet, now, seed, [&](Rule& rule, Chance chance) {
    const FaultSpec& spec = rule.spec;
    const auto up_to = [&](Duration most) { return Duration(chance.below(most.count() + 1)); };
    switch (spec.kind) {
      case FaultKind::duplicate: fate.duplicated = &rule; return;
      case FaultKind::corrupt:
        fate.corrupted = &rule;
        fate.chance = chance;
        return;
      case FaultKind::reorder: fate.hold += std::max(up_to(spec.time), Duration(1)); break;
      case FaultKind::delay: fate.hold += spec.time - spec.jitter + up_to(2 * spec.jitter); break;
      case FaultKind::rate:
        fate.hold += queue_up(rule.link_of(packet).taken_until, spec.bits_per_second, size, now);
        break;
      default: fate.lost = &rule; return;
    }
    fate.held = &rule;
  });
  return fate;
}

Duration FaultTable::backlog(const Occasion& packet, Instant now) {
  Duration longest{};
  for (Rule& rule : in_use()) {
    if (rule.spec.kind == FaultKind::rate && rule.covers(packet, now)) {
      longest = std::max(longest, rule.link_of(packet).taken_until.load() - now);
    }
  }
  return longest;
}

void FaultTable::charge(const Occasion& burst, std::uint32_t size, Instant now) {
  for (Rule& rule : in_use()) {
    if (!rule.spec.paces_senders() || !rule.covers(burst, now)) continue;
    rule.matched += burst.packets;
    rule.struck += burst.packets;
    queue_up(rule.link_of(burst).taken_until, rule.spec.bits_per_second, size,
             burst.paced_from.value_or(now));
  }
}

const Rule* FaultTable::partition_between(Place from, Place to, Instant now) {
  for (Rule& rule : in_use()) {
    if (rule.spec.kind == FaultKind::partition && rule.covers({Tap::packets, from, to}, now)) {
      ++rule.matched;
      ++rule.struck;
      return &rule;
    }
  }
  return nullptr;
}

}  // namespace softhca::fabric
