// The transport as a pair of endpoints, with whole-message bursts and with single packets.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "transport/verdict.hpp"
#include "unit/transport/pair.hpp"

namespace softhca::transport::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

constexpr std::uint32_t whole_messages = 1U << 20;
constexpr Duration timeout = 4096ns * 1024;

std::vector<Status> statuses(const std::vector<Cqe>& completions) {
  std::vector<Status> all;
  all.reserve(completions.size());
  for (const Cqe& completion : completions) all.push_back(completion.status);
  return all;
}

void fill(Endpoint& endpoint, std::uint32_t size, unsigned seed) {
  std::minstd_rand random(seed + 1);
  std::generate_n(endpoint.memory.begin(), size,
                  [&] { return static_cast<std::uint8_t>(random() >> 8); });
}

bool same(const Endpoint& x, std::uint64_t x_at, const Endpoint& y, std::uint64_t y_at,
          std::uint32_t length) {
  return std::memcmp(&x.memory[x_at], &y.memory[y_at], length) == 0;
}

bool raised(const Endpoint& endpoint, EventType type) {
  return (endpoint.connection.events & bit_of(type)) != 0;
}

/// Drops the first packet that matches.
std::function<Fate(bool, Psn)> lose_once(bool answer, Psn lost) {
  return [=, done = false](bool is_answer, Psn psn) mutable {
    const bool hit = !done && is_answer == answer && psn == lost;
    done = done || hit;
    return Fate{hit ? 0U : 1U};
  };
}

/// Sources lie in the first part of each memory, and every request has a target of its own.
class Workload {
 public:
  static constexpr std::uint32_t requests = 40, slot = 2048, targets = 1U << 18,
                                 counter = targets - 8;

  Workload(Endpoint& from, Endpoint& to, unsigned seed, std::uint32_t first_slot)
      : from_(from), to_(to) {
    constexpr std::array opcodes{Opcode::send,  Opcode::send_with_immediate,
                                 Opcode::write, Opcode::write_with_immediate,
                                 Opcode::read,  Opcode::fetch_and_add};
    constexpr std::array<std::uint32_t, 7> lengths{0, 1, mtu - 1, mtu, mtu + 1, 3 * mtu, 1900};
    std::mt19937 random(seed);
    fill(from, requests * slot, seed);
    for (std::uint32_t i = 0; i < requests; ++i) {
      const std::uint64_t source = std::uint64_t{i} * slot;
      const std::uint64_t target = targets + std::uint64_t{first_slot + i} * slot;
      Work work{opcodes[random() % opcodes.size()], source, lengths[random() % lengths.size()],
                target};
      if (traits(work.opcode).fetches) std::swap(work.local, work.remote);
      if (is_atomic(work.opcode)) work = {work.opcode, target, 8, counter, 0, 0, i + 1};
      work.fenced = random() % 8 == 0;
      if (traits(work.opcode).consumes_receive)
        to.receives.push_back({.local = target, .length = slot});
      from.sends.push_back(work);
    }
  }

  void expect_done_once_and_in_order() const {
    ASSERT_EQ(statuses(from_.sent), std::vector(requests, Status::success));
    std::uint64_t sum = 0;
    std::size_t arrivals = 0;
    for (std::uint32_t i = 0; i < requests; ++i) {
      const Work& work = from_.sends[i];
      EXPECT_EQ(from_.sent[i].index, i);
      if (is_atomic(work.opcode)) {
        EXPECT_EQ(from_.word_at(work.local), std::exchange(sum, sum + work.operand)) << i;
        continue;
      }
      EXPECT_TRUE(same(from_, work.local, to_, work.remote, work.length)) << i;
      if (!traits(work.opcode).consumes_receive) continue;
      const Cqe& arrival = to_.received.at(arrivals++);
      EXPECT_EQ(std::tuple(arrival.status, arrival.opcode, arrival.length, arrival.immediate),
                std::tuple(Status::success, work.opcode, work.length, i));
    }
    EXPECT_EQ(to_.received.size(), arrivals);
    EXPECT_EQ(to_.word_at(counter), sum);
    EXPECT_EQ(to_.sequence.expected_psn, from_.requester_state.unsent_psn);
    EXPECT_EQ(to_.responder_state.message_count, requests);
  }

 private:
  Endpoint& from_;
  Endpoint& to_;
};

class Transport : public testing::TestWithParam<std::uint32_t> {
 protected:
  /// Posts `work` and a send behind it.
  void expect_failure(const Work& work, Status status) {
    a.sends = {work, {.length = 1}};
    pair.run();
    EXPECT_THAT(statuses(a.sent), ElementsAre(status, Status::flushed));
    EXPECT_EQ(a.connection.state, QpState::error);
  }

  Pair pair{GetParam()};
  Endpoint& a = pair.a;
  Endpoint& b = pair.b;
};

INSTANTIATE_TEST_SUITE_P(Bursts, Transport, testing::Values(1, 3, whole_messages));

TEST_P(Transport, EveryOperationArrivesOnceAndInOrderAcrossThePsnWrapWhateverTheLinkDoes) {
  for (unsigned seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Pair lossy(GetParam(), QpType::rc, Psn(0xffffff - seed));
    lossy.fate = unreliable(seed, seed == 0 ? 0 : 0.05);
    const Workload there(lossy.a, lossy.b, seed, 0);
    const Workload back(lossy.b, lossy.a, seed + 1000, Workload::requests);
    lossy.run();
    there.expect_done_once_and_in_order();
    back.expect_done_once_and_in_order();
  }
}

TEST_P(Transport, AMessageTakesOnePsnForEachMtu) {
  a.sends = {{Opcode::write, 0, 0}, {Opcode::write, 0, mtu}, {Opcode::read, 0, 10 * mtu + 1}};
  pair.run();
  EXPECT_EQ(a.requester_state.unsent_psn, Psn(0x100 + 1 + 1 + 11));
  EXPECT_EQ(b.sequence.expected_psn, Psn(0x100 + 1 + 1 + 11));
}

TEST_P(Transport, ALostRequestIsSentAgainAtTheNakWithoutATimeout) {
  pair.fate = lose_once(false, Psn(0x100));
  a.sends = {{Opcode::write, 0, 8}, {Opcode::write, 0, 8}};
  pair.run();
  EXPECT_THAT(statuses(a.sent), ElementsAre(Status::success, Status::success));
  EXPECT_LT(pair.now, Instant(timeout));
}

TEST_P(Transport, AnAtomicWhoseAnswerIsLostIsReplayedAndNotRepeated) {
  pair.fate = lose_once(true, Psn(0x100));
  a.sends = {{.opcode = Opcode::fetch_and_add, .length = 8, .operand = 5}};
  b.memory[0] = 10;
  pair.run();
  EXPECT_THAT(statuses(a.sent), ElementsAre(Status::success));
  EXPECT_EQ(a.word_at(0), 10U);
  EXPECT_EQ(b.word_at(0), 15U);
}

TEST_P(Transport, ALaterAcknowledgementDoesNotCompleteAReadWhoseDataWasLost) {
  pair.fate = lose_once(true, Psn(0x100));
  fill(b, 100, 1);
  a.sends = {{Opcode::read, 0, 100}, {Opcode::write, 4096, 8, 4096}};
  pair.run();
  EXPECT_THAT(statuses(a.sent), ElementsAre(Status::success, Status::success));
  EXPECT_TRUE(same(a, 0, b, 0, 100));
}

TEST_P(Transport, SilenceEndsInRetriesExceededAfterEachTimeout) {
  pair.fate = [](bool, Psn) { return Fate{0}; };
  a.parameters().retry_count = 3;
  a.receives = {{.length = 8}};
  expect_failure({.length = 1}, Status::retries_exceeded);
  EXPECT_EQ(pair.now, Instant(4 * timeout));
  EXPECT_EQ(pair.requests_sent, 2 * 4U);
  EXPECT_THAT(statuses(a.received), ElementsAre(Status::flushed));
}

TEST_P(Transport, ATimeoutOfZeroWaitsForEver) {
  pair.fate = [](bool, Psn) { return Fate{0}; };
  a.parameters().timeouts = {};
  a.sends = {{.length = 1}};
  pair.run();
  EXPECT_TRUE(a.sent.empty());
  EXPECT_EQ(pair.requests_sent, 1U);
}

TEST_P(Transport, RnrRetriesWaitForTheRespondersTimerAndRunOut) {
  b.parameters().min_rnr_timer = 14;
  a.parameters().rnr_retry_count = 2;
  expect_failure({.length = 1}, Status::rnr_retries_exceeded);
  EXPECT_GE(pair.now, Instant(2 * 1280us));
  EXPECT_LT(pair.now, Instant(3 * 1280us));
  EXPECT_EQ(b.connection.state, QpState::rts);
}

TEST_P(Transport, AWriteWithImmediateLandsAllButItsLastPacketWithoutAReceive) {
  fill(a, 3 * mtu, 1);
  a.sends = {{Opcode::write_with_immediate, 0, 3 * mtu}};
  pair.run(1ms);
  EXPECT_TRUE(same(a, 0, b, 0, 2 * mtu));
  EXPECT_EQ(b.word_at(2 * std::uint64_t{mtu}), 0U);
  b.receives = {{}};
  pair.run();
  EXPECT_TRUE(same(a, 0, b, 0, 3 * mtu));
  ASSERT_THAT(statuses(b.received), ElementsAre(Status::success));
  EXPECT_EQ(b.received[0].length, 3 * mtu);
}

TEST_P(Transport, AWritePastTheRegionIsRefusedBeforeItsFirstByte) {
  fill(a, 1000, 1);
  expect_failure({Opcode::write, 0, 1000, memory_size - 999}, Status::remote_access_error);
  EXPECT_EQ(b.word_at(memory_size - 999), 0U);
  EXPECT_TRUE(raised(b, EventType::qp_access_error));
  EXPECT_EQ(b.records.last_refusal.as<reasons::KeyRefused>().value().fault, KeyFault::out_of_range);
}

TEST_P(Transport, ARegionWithoutTheAccessGivesAnAccessError) {
  const std::uint32_t read_only = pair.machine.add_region(b.memory, Access::remote_read);
  expect_failure({.opcode = Opcode::write, .length = 1000, .rkey = read_only},
                 Status::remote_access_error);
}

TEST_P(Transport, AQpWithoutTheAccessGivesAnInvalidRequest) {
  b.parameters().responder_depth = 0;
  expect_failure({Opcode::read, 0, 1000}, Status::remote_invalid_request);
  EXPECT_TRUE(raised(b, EventType::qp_invalid_request));
}

TEST_P(Transport, ASendThatOutgrowsItsReceiveFailsAtBothEnds) {
  b.receives = {{.length = 999}, {.length = 999}};
  expect_failure({.length = 1000}, Status::remote_invalid_request);
  EXPECT_THAT(statuses(b.received), ElementsAre(Status::local_length_error, Status::flushed));
}

TEST_P(Transport, AReceiveWithABadKeyFailsAtBothEnds) {
  b.receives = {{.length = 1000, .lkey = 0x7700}};
  expect_failure({.length = 1000}, Status::remote_operation_error);
  EXPECT_THAT(statuses(b.received), ElementsAre(Status::local_protection_error));
}

TEST_P(Transport, ALocalErrorWaitsForTheRequestsBeforeIt) {
  a.sends = {{Opcode::write, 0, 1000}, {.length = 8, .lkey = 0x7700}, {Opcode::write, 0, 8}};
  pair.run();
  EXPECT_THAT(statuses(a.sent),
              ElementsAre(Status::success, Status::local_protection_error, Status::flushed));
  EXPECT_EQ(b.connection.state, QpState::rts);
}

TEST_P(Transport, UnequalMtusFailOnlyMessagesOfSeveralPackets) {
  b.parameters().mtu = 2 * mtu;
  a.sends = {{Opcode::write, 0, mtu}, {Opcode::write, 0, mtu + 1}};
  pair.run();
  EXPECT_THAT(statuses(a.sent), ElementsAre(Status::success, Status::remote_invalid_request));
}

TEST_P(Transport, AReadAcrossUnequalMtusIsABadResponse) {
  b.parameters().mtu = 2 * mtu;
  b.receives = {{.length = 1}};
  expect_failure({Opcode::read, 0, 4 * mtu}, Status::bad_response);
}

TEST_P(Transport, NoMoreReadsAreOutThanTheDepthAndAFenceWaitsForThem) {
  a.sends.assign(6, {Opcode::read, 0, 8});
  a.sends.push_back({.opcode = Opcode::write, .length = 8, .fenced = true});
  pair.run(1ns);
  EXPECT_EQ(pair.requests_sent, 4U);
  pair.run(2us);
  EXPECT_EQ(pair.requests_sent, 6U);
  pair.run();
  EXPECT_EQ(statuses(a.sent), std::vector(7, Status::success));
}

TEST_P(Transport, ABusyCompletionQueueDelaysCompletionsAndLosesNone) {
  a.cq_busy = true;
  a.sends = {{Opcode::write, 0, 1000},
             {Opcode::read, 0, 1000},
             {.opcode = Opcode::write, .length = 8, .rkey = 0x7700},
             {}};
  pair.run(1s);
  a.cq_busy = false;
  pair.run();
  EXPECT_THAT(statuses(a.sent), ElementsAre(Status::success, Status::success,
                                            Status::remote_access_error, Status::flushed));
}

TEST(UnreliableConnection, AMessageWithALostPacketIsDroppedWholeAndItsReceiveIsUsedAgain) {
  Pair pair(1, QpType::uc);
  pair.fate = lose_once(false, Psn(0x101));
  fill(pair.a, 4096, 1);
  pair.a.sends = {{Opcode::send, 0, 3 * mtu}, {Opcode::send, 1024, 2 * mtu}};
  pair.b.receives = {{.length = 1024}, {.length = 1024}};
  pair.run();
  EXPECT_THAT(statuses(pair.a.sent), ElementsAre(Status::success, Status::success));
  ASSERT_THAT(statuses(pair.b.received), ElementsAre(Status::success));
  EXPECT_EQ(pair.b.received[0].length, 2 * mtu);
  EXPECT_TRUE(same(pair.a, 1024, pair.b, 0, 2 * mtu));
}

TEST(Timers, RnrCodesMeanWhatTheSpecificationSays) {
  const std::map<std::uint8_t, Duration> delays{{0, 655360us}, {1, 10us},     {2, 20us},
                                                {3, 30us},     {5, 60us},     {12, 640us},
                                                {19, 7680us},  {31, 491520us}};
  for (const auto& [code, delay] : delays) EXPECT_EQ(rnr_delay(code), delay) << int{code};
}

}  // namespace
}  // namespace softhca::transport::test
