// Two transport endpoints, and a link between them that can misbehave, on a virtual clock.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <random>
#include <variant>
#include <vector>

#include "transport/rc/requester.hpp"
#include "transport/rc/responder.hpp"

namespace softhca::transport::test {

inline constexpr std::uint32_t mtu = 256;
inline constexpr std::uint32_t memory_size = 1U << 20;

/// One process, as far as keys and memory go.
class Machine {
 public:
  Machine();
  memory::Reach& reach() { return *reach_; }
  /// The key of a new region, whose iovas start at 0.
  std::uint32_t add_region(std::span<std::uint8_t> bytes, Access access);

 private:
  Mapping commons_, keys_;
  std::optional<memory::Spaces> spaces_;
  Locker locker_;
  std::optional<memory::Lease> lease_;
  std::optional<memory::Executor> executor_;
  std::optional<memory::Reach> reach_;
  std::uint32_t regions_ = 0;
};

/// Addresses are offsets into an endpoint's memory.
struct Work {
  Opcode opcode = Opcode::send;
  std::uint64_t local = 0;
  std::uint32_t length = 0;
  std::uint64_t remote = 0;
  /// 0: the key of all the memory.
  std::uint32_t lkey = 0, rkey = 0;
  std::uint64_t operand = 0;
  bool fenced = false;
};

class Endpoint {
 public:
  Endpoint(Machine& machine, QpType type, Psn first_psn);

  Parameters& parameters() { return connection.parameters; }
  [[nodiscard]] std::uint64_t word_at(std::uint64_t offset) const;

  std::vector<std::uint8_t> memory;
  std::uint32_t key, peer_key = 0;
  std::vector<Work> sends;
  std::deque<Work> receives;
  std::vector<Cqe> sent, received;
  bool cq_busy = false;

  Connection connection{};
  RequesterState requester_state{};
  rc::Recovery recovery{};
  ResponderState responder_state{};
  rc::Sequence sequence{};
  ResponderRecords records{};
  rc::AtomicHistory atomics{};
  memory::Reach& reach;
};

/// What the link does to a packet.
struct Fate {
  unsigned copies = 1;
  Duration delay{};
};

class Pair {
 public:
  /// `burst_packets` 1 is a wire.
  explicit Pair(std::uint32_t burst_packets, QpType type = QpType::rc, Psn first_psn = Psn(0x100));

  /// Until nothing is in flight and no timer runs, or `limit` has passed.
  void run(Duration limit = std::chrono::hours(1));

  Machine machine;
  Endpoint a, b;
  Instant now{};
  /// Given each burst's or answer's first PSN.
  std::function<Fate(bool is_answer, Psn psn)> fate = [](bool, Psn) { return Fate{}; };
  unsigned requests_sent = 0;

 private:
  struct InFlight {
    Endpoint* to;
    std::variant<Burst, Answer> packets;
    std::vector<std::byte> payload;
  };

  template <class Packets>
  void launch(Endpoint& to, const Packets& packets);
  Instant drive(Endpoint& from, Endpoint& to, const Answer* answer = nullptr);
  void land(InFlight& flight);

  std::uint32_t burst_packets_;
  std::multimap<Instant, InFlight> in_flight_;
};

/// Loses, duplicates and reorders that share of all packets each.
std::function<Fate(bool, Psn)> unreliable(unsigned seed, double share);

}  // namespace softhca::transport::test
