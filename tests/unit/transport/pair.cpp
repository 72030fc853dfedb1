#include "unit/transport/pair.hpp"

#include <gtest/gtest.h>

namespace softhca::transport::test {
namespace {

constexpr Duration link_delay = std::chrono::microseconds(1);
constexpr Access all_access = Access::local_write | remote_access;

memory::Segment segment_of(const Endpoint& endpoint, const Work& work) {
  return {work.local, work.length, Lkey{work.lkey != 0 ? work.lkey : endpoint.key}};
}

class Sends final : public SendQueue {
 public:
  explicit Sends(Endpoint& endpoint) : endpoint_(endpoint) {}

  bool fetch(std::uint32_t index, SendWqe& request) override {
    if (index >= endpoint_.sends.size()) return false;
    const Work& work = endpoint_.sends[index];
    request = {.opcode = work.opcode,
               .signaled = true,
               .fenced = work.fenced,
               .span = 1,
               .immediate = index,
               .remote_address = RemoteAddress{work.remote},
               .rkey = Rkey{work.rkey != 0 ? work.rkey : endpoint_.peer_key},
               .atomic = {.swap_or_add = work.operand}};
    request.sges.add(segment_of(endpoint_, work));
    return true;
  }

  bool complete(const Cqe& completion) override {
    if (!endpoint_.cq_busy) endpoint_.sent.push_back(completion);
    return !endpoint_.cq_busy;
  }

 private:
  Endpoint& endpoint_;
};

class Receives final : public ReceiveQueue {
 public:
  explicit Receives(Endpoint& endpoint) : endpoint_(endpoint) {}

  std::optional<memory::Domain> domain_of(Srqn /*srq*/) override { return std::nullopt; }
  Found take(Srqn /*srq*/, ReceiveWqe& request) override { return take_own(request); }

  Found take_own(ReceiveWqe& request) override {
    if (endpoint_.receives.empty()) return Found::empty;
    request = {};
    request.sges.add(segment_of(endpoint_, endpoint_.receives.front()));
    return Found::yes;
  }

  void complete(const Cqe& completion) override {
    endpoint_.receives.pop_front();
    endpoint_.received.push_back(completion);
  }

 private:
  Endpoint& endpoint_;
};

class NoDirectory final : public memory::Directory {
  Result<memory::SpaceHandles> find_process(ProcessId /*process*/) override { return refuse({}); }
  Result<memory::FileHandle> find_file(memory::FileId /*file*/) override { return refuse({}); }
  void report(const reasons::StaleKey& /*use*/) override {}
} nobody;

}  // namespace

Machine::Machine()
    : commons_(Mapping::anonymous(sizeof(memory::Commons)).value()),
      keys_(Mapping::anonymous(sizeof(memory::KeyTable)).value()) {
  auto& commons = *reinterpret_cast<memory::Commons*>(commons_.data());
  locker_ = {&commons.processes, *commons.processes.add()};
  spaces_.emplace(commons, locker_, nobody);
  EXPECT_TRUE(spaces_->add(locker_.self, {}));
  lease_.emplace(commons.leases[0]);
  executor_.emplace(memory::Executor{commons, *spaces_, locker_, *lease_});
  reach_.emplace(*executor_, *reinterpret_cast<memory::KeyTable*>(keys_.data()), 0);
}

std::uint32_t Machine::add_region(std::span<std::uint8_t> bytes, Access access) {
  memory::KeyEntry& entry = reinterpret_cast<memory::KeyEntry*>(keys_.data())[++regions_];
  entry.kind = memory::KeyKind::region;
  entry.access = access;
  entry.owner = locker_.self;
  entry.length = bytes.size();
  entry.address = address_of(bytes.data());
  entry.way = memory::Way::pointer;
  return entry.key = regions_ << 8;
}

Endpoint::Endpoint(Machine& machine, QpType type, Psn first_psn)
    : memory(memory_size), key(machine.add_region(memory, all_access)), reach(machine.reach()) {
  connection.state = QpState::rts;
  connection.parameters = {.type = type,
                           .access = remote_access,
                           .initiator_depth = 4,
                           .responder_depth = 4,
                           .min_rnr_timer = 1,
                           .retry_count = 7,
                           .rnr_retry_count = 7,
                           .timeouts = {10, 10},
                           .mtu = mtu,
                           .max_message = memory_size};
  requester_state.start_at(first_psn);
  sequence.expected_psn = first_psn;
}

std::uint64_t Endpoint::word_at(std::uint64_t offset) const {
  return load<std::uint64_t>(reinterpret_cast<const std::byte*>(&memory[offset]));
}

Pair::Pair(std::uint32_t burst_packets, QpType type, Psn first_psn)
    : a(machine, type, first_psn), b(machine, type, first_psn), burst_packets_(burst_packets) {
  a.peer_key = b.key;
  b.peer_key = a.key;
}

/// The payload is read as the packets leave.
template <class Packets>
void Pair::launch(Endpoint& to, const Packets& packets) {
  InFlight flight{&to, packets, std::vector<std::byte>(packets.payload.length)};
  const memory::Extent copy = memory::extent_of(flight.payload.data(), flight.payload.size());
  memory::copy(memory::payload_of(copy), packets.payload);
  const Fate its = fate(std::is_same_v<Packets, Answer>, packets.psn);
  for (unsigned i = 0; i < its.copies; ++i)
    in_flight_.emplace(now + link_delay + its.delay, flight);
}

Instant Pair::drive(Endpoint& from, Endpoint& to, const Answer* answer) {
  Sends queue(from);
  rc::Requester requester(from.connection, from.requester_state, from.recovery, queue, from.reach);
  if (answer != nullptr) requester.receive(*answer);
  requester.expire(now);
  for (Burst burst{}; requester.next_step(burst, burst_packets_) == Requester::Step::burst;
       requester.sent(burst)) {
    ++requests_sent;
    launch(to, burst);
  }
  requester.settle();
  if (from.connection.state == QpState::error) {
    Receives receives(from);
    flush_receives(from.connection, from.responder_state, receives);
  }
  return requester.deadline(now);
}

void Pair::land(InFlight& flight) {
  Endpoint& here = *flight.to;
  Endpoint& there = &here == &a ? b : a;
  const memory::Extent bytes = memory::extent_of(flight.payload.data(), flight.payload.size());
  std::visit([&](auto& packets) { packets.payload = memory::payload_of(bytes); }, flight.packets);
  if (const auto* answer = std::get_if<Answer>(&flight.packets)) {
    drive(here, there, answer);
    return;
  }
  Receives queue(here);
  rc::Responder responder({here.parameters().type, true}, here.connection, here.responder_state,
                          here.sequence, here.atomics, here.reach);
  Plan plan;
  Answer answer{};
  responder.receive(here.records, queue, std::get<Burst>(flight.packets), {}, plan, answer);
  for (std::uint32_t done = 0; answer.kind != Answer::Kind::none && done < answer.packets;
       done += std::min(burst_packets_, answer.packets - done)) {
    launch(there, answer.slice(done, std::min(burst_packets_, answer.packets - done)));
  }
}

void Pair::run(Duration limit) {
  for (const Instant end = now + limit;;) {
    Instant next = std::min(drive(a, b), drive(b, a));
    if (!in_flight_.empty()) next = std::min(next, in_flight_.begin()->first);
    if (next == never) return;
    now = std::min(next, end);
    if (next > end) return;
    if (!in_flight_.empty() && in_flight_.begin()->first == now) {
      land(in_flight_.extract(in_flight_.begin()).mapped());
    }
  }
}

std::function<Fate(bool, Psn)> unreliable(unsigned seed, double share) {
  return [random = std::mt19937(seed), share](bool /*is_answer*/, Psn /*psn*/) mutable {
    const auto happens = [&] { return std::bernoulli_distribution(share)(random); };
    if (happens()) return Fate{0};
    return Fate{happens() ? 2U : 1U,
                happens() ? link_delay * static_cast<int>(1 + random() % 5) : Duration{}};
  };
}

}  // namespace softhca::transport::test
