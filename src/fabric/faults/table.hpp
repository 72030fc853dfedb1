// The faults that are in force, as all of a fabric's processes see them, and whom they strike.
// Only the fabric's owner adds and removes them. Nobody locks: counts are atomic.
#pragma once

#include "adapter/shared_fabric.hpp"
#include "base/chance.hpp"
#include "fabric/faults/flows.hpp"
#include "fabric/faults/spec.hpp"
#include "wire/packet.hpp"

namespace softhca::fabric {

/// The bits of FabricState::taps: where executors have to look at capture and faults.
enum class Tap : std::uint32_t {
  none = 0,
  capture = 1,
  packets = 2,
  requests = 4,
  receives = 8,
  verbs = 16,
  /// There is a fault of some kind.
  faults = 32,
};
constexpr Tap operator|(Tap a, Tap b) { return static_cast<Tap>(raw(a) | raw(b)); }

/// Those that the fast path would pass by.
inline constexpr Tap traffic_taps = Tap::capture | Tap::packets | Tap::requests | Tap::receives;

inline bool is_tapped(const adapter::SharedFabric& fabric, Tap any_of) {
  return (fabric.state().taps.load() & raw(any_of)) != 0;
}

/// Where a fault has to be looked for.
Tap taps_of(const FaultSpec& spec);

OpcodeClass class_of(Opcode opcode);
OpcodeClass class_of(const wire::Packet& packet);
TrafficClass class_of(QpType type);

/// A packet, request, receive or call that a fault might strike.
struct Occasion {
  /// One bit.
  Tap tap{};
  /// What is not known matches only a spec that does not ask.
  Place place, peer;
  std::optional<std::uint32_t> qp;
  TrafficClass type{};
  OpcodeClass opcode{};
  Verb verb{};
  std::uint16_t command = 0;
  /// A packet that `place` has from the network.
  bool inbound = false;
  /// The caller, or the owner of `qp`.
  ProcessId process{};
  std::optional<Position> position;
  /// More than one only for `charge`.
  std::uint32_t packets = 1;
  /// If its sender has waited for its turn: the earliest that its time on the link may begin.
  std::optional<Instant> paced_from;
};

struct Rule {
  /// One direction of one port, under a rate limit.
  struct Link {
    std::atomic<Instant> taken_until;
    /// These are link::RatePacer's.
    std::atomic<Instant> last_delivery, unhindered_since;
    std::atomic<std::uint64_t> unhindered_bits;
  };
  struct Process {
    /// Its own id, if `process=` means it.
    std::atomic<ProcessId> meant;
    std::atomic<std::uint32_t> calls;
  };

  /// Written last.
  std::atomic<FaultId> id;
  Tap taps;
  FaultSpec spec;
  Instant begins, ends;
  std::array<char, max_fault_text + 1> text;
  alignas(64) std::atomic<std::uint64_t> matched;
  std::atomic<std::uint64_t> struck;
  /// Of a rate that is not reached.
  std::atomic<std::uint32_t> slow_measurements;
  std::atomic<bool> noted;
  std::array<Link, adapter::max_adapters * adapter::max_ports * 2> links;
  /// By slot.
  std::array<Process, ProcessTable::capacity> processes;

  [[nodiscard]] bool aims_at(ProcessId process) const;
  /// Whether its filters and its time let the occasion pass.
  [[nodiscard]] bool covers(const Occasion& occasion, Instant now) const;
  /// Counts an occasion that it covers. If it strikes: the chance for whatever else is to decide.
  std::optional<Chance> roll(const Occasion& occasion, Flows& flows, std::uint64_t seed);
  [[nodiscard]] reasons::Injected reason() const;
  Link& link_of(const Occasion& occasion);
};

/// What the faults together have decided about a packet. Each field names the fault that did.
struct Fate {
  const Rule* lost = nullptr;
  const Rule* corrupted = nullptr;
  const Rule* duplicated = nullptr;
  const Rule* held = nullptr;
  Duration hold{};
  /// Picks the bit that corruption flips.
  Chance chance;
  /// It would pass an answer that is held up for the same QP.
  bool behind_answer = false;

  [[nodiscard]] bool waits() const { return held != nullptr || behind_answer; }
};

/// All zero is empty.
struct FaultTable {
  /// Rules beyond this many have never been used.
  std::atomic<std::uint32_t> used;
  std::array<Rule, max_faults> rules;
  Flows flows;

  [[nodiscard]] std::span<Rule> in_use() {
    return std::span(rules).first(std::min<std::size_t>(used.load(), max_faults));
  }
  /// Null if it has been cleared.
  Rule* find(FaultId id);

  /// Calls `visit(rule, chance)` for each rule that strikes. All that match count the occasion.
  template <class Visitor>
  void strike(const Occasion& occasion, Instant now, std::uint64_t seed, Visitor visit) {
    for (Rule& rule : in_use()) {
      if (!rule.covers(occasion, now) || (occasion.paced_from && rule.spec.paces_senders()))
        continue;
      if (const std::optional<Chance> chance = rule.roll(occasion, flows, seed))
        visit(rule, *chance);
    }
  }

  /// `size` is the packet's on the link.
  Fate judge(const Occasion& packet, std::uint32_t size, Instant now, std::uint64_t seed);
  /// Only for the rate limits that its sender has waited for. `judge` leaves those out.
  void charge(const Occasion& burst, std::uint32_t size, Instant now);
  /// How long the packet would wait for those that a rate limit has queued before it.
  Duration backlog(const Occasion& packet, Instant now);
  /// For a copy of a multicast packet, which had no one peer when it was judged.
  const Rule* partition_between(Place from, Place to, Instant now);
};

}  // namespace softhca::fabric
