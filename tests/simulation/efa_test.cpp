// The EFA model and SRD through the embedded API: statuses, order, timers and faults.
#include <gmock/gmock.h>

#include "engine/strict.hpp"
#include "simulation/two_machines.hpp"

namespace softhca::testbed::efa_test {
namespace {

using testing::UnorderedElementsAreArray;

constexpr std::uint32_t longest_send = 8928;

FabricOptions two_efas(std::uint64_t seed = 1) {
  FabricOptions options{.adapters = {{"efa"}, {"efa"}}};
  options.seed = seed;
  return options;
}

struct Bed : Testbed {
  explicit Bed(std::uint64_t seed = 1) : Testbed(two_efas(seed)) {}

  [[nodiscard]] Pair srd(std::uint8_t rnr_retries = 7) const {
    return pair(QpType::srd, {.qkey = test_qkey, .rnr_retry_count = rnr_retries});
  }
  void send(const Pair& qps, std::uint64_t id, std::uint32_t length = 8) const {
    must(qps.a.post_send({.id = id, .segments = a.at(0, length), .to = to(qps.b)}));
  }
  [[nodiscard]] SendRequest rdma(const Pair& qps, Opcode opcode, std::uint32_t length) const {
    return {.opcode = opcode,
            .segments = a.at(0, length),
            .remote = b.memory.remote(4096),
            .to = to(qps.b),
            .immediate = 77};
  }
};

class Efa : public testing::Test, public Bed {
 protected:
  /// The request fails so, and both QPs go on as before.
  void expect_spared(const Pair& qps, const SendRequest& request, Status status) const {
    must(qps.a.post_send(request));
    EXPECT_EQ(a.next().status, status);
    EXPECT_EQ(qps.a.query().state, QpState::rts);
    EXPECT_EQ(qps.b.query().state, QpState::rts);
    static_cast<void>(b.completions());
    b.receive(qps.b, 9);
    send(qps, 9);
    EXPECT_EQ(a.statuses(), Statuses{Status::success});
    EXPECT_EQ(b.ids(), Ids{9});
    EXPECT_EQ(a.events(), Events{});
    EXPECT_EQ(b.events(), Events{});
  }
};

TEST_F(Efa, HasOnlyUdAndSrdAndShortNumbers) {
  for (const QpType type : {QpType::rc, QpType::uc, QpType::gsi, QpType::raw_packet}) {
    EXPECT_EQ(errno_of(a.try_qp({.type = type, .port = 1})), EOPNOTSUPP);
  }
  EXPECT_EQ(errno_of(a.domain.create_srq({8, 1})), EOPNOTSUPP);
  EXPECT_EQ(errno_of(a.cq.resize(2048)), EOPNOTSUPP);
  std::vector<QueuePair> all;
  while (const auto qp = b.try_qp({.type = QpType::srd})) all.push_back(*qp);
  EXPECT_EQ(all.size(), 256U);
  EXPECT_LE(raw(all.back().number()), 0xffffU);
}

TEST_F(Efa, SendsWithoutAPrefixOnSrdAndWithOneOnUd) {
  const std::string text = pattern(longest_send);
  a.write(0, text);
  for (const auto& [type, prefix] : {std::pair(QpType::srd, 0U), {QpType::ud, grh_bytes}}) {
    const Pair qps = pair(type, {.qkey = test_qkey});
    b.receive(qps.b, 1, 1, 10'000);
    send(qps, 5, longest_send);
    const Completion arrived = b.next();
    EXPECT_EQ(arrived.length, prefix + longest_send);
    EXPECT_EQ(b.read(10'000 + prefix, longest_send), text);
    EXPECT_EQ(a.ids(), Ids{5});

    a.receive(qps.a, 100);
    must(qps.b.post_send({.segments = b.at(0, 1), .to = must(qps.b.sender_of(arrived, {}))}));
    EXPECT_EQ(a.next().sender.qp, qps.b.number());
    EXPECT_EQ(b.statuses(), Statuses{Status::success});
  }
  EXPECT_EQ(counter(a, "send_wrs"), 2U);
  EXPECT_EQ(counter(a, "send_bytes"), 2 * longest_send);
  EXPECT_EQ(counter(b, "recv_wrs"), 2U);
  EXPECT_EQ(counter(b, "recv_bytes"), 2 * longest_send);
}

TEST_F(Efa, FindsReceivesOfAnyNumberOfSegmentsLapAfterLap) {
  const Pair qps{a.qp(QpType::srd),
                 must(b.try_qp({.type = QpType::srd, .capacity = {4, 5, 1, 3}}))};
  connect(qps, {.qkey = test_qkey});
  // Until the doorbell's count of descriptors has wrapped round.
  for (std::uint32_t id = 0; id < 34'000; id += 2) {
    for (const std::uint32_t each : {id, id + 1}) {
      ReceiveRequest request{each};
      for (std::uint32_t i = 0; i <= each % 3; ++i)
        request.segments.push_back(b.memory.segment(8 * i, 4));
      must(qps.b.post_receive(request));
    }
    for (const std::uint32_t each : {id, id + 1}) send(qps, each, 4 * (1 + each % 3));
    ASSERT_EQ(b.ids(), (Ids{id, id + 1}));
    ASSERT_EQ(a.statuses(), Statuses(2, Status::success));
  }
}

TEST_F(Efa, ReadsAndWritesAndCountsThem) {
  const Pair qps = srd();
  constexpr std::uint32_t length = 300'001;
  a.write(0, pattern(length));
  b.receive(qps.b);
  must(qps.a.post_send(rdma(qps, Opcode::write_with_immediate, length)));
  const Completion arrived = b.next();
  EXPECT_EQ(arrived.opcode, Opcode::write_with_immediate);
  EXPECT_EQ(arrived.length, length);
  EXPECT_EQ(arrived.immediate, 77U);
  EXPECT_EQ(b.read(4096, length), pattern(length));

  b.write(4096, pattern(length, 2));
  must(qps.a.post_send(rdma(qps, Opcode::read, length)));
  EXPECT_EQ(a.statuses(), Statuses(2, Status::success));
  EXPECT_EQ(a.read(0, length), pattern(length, 2));
  for (const char* name : {"rdma_write_bytes", "rdma_read_bytes"})
    EXPECT_EQ(counter(a, name), length);
  for (const char* name : {"rdma_write_recv_bytes", "rdma_read_resp_bytes"})
    EXPECT_EQ(counter(b, name), length);
}

TEST_F(Efa, NoFailedRequestBreaksAQp) {
  const Pair qps = srd(2);
  const SendRequest plain{.segments = a.at(0, 300), .to = to(qps.b)};
  expect_spared(qps, plain, Status::rnr_retries_exceeded);
  EXPECT_EQ(counter(b, "rx_drops"), 3U);

  b.receive(qps.b);
  expect_spared(qps, plain, Status::remote_invalid_request);

  SendRequest wrong = plain;
  wrong.segments = a.at(0, longest_send + 1);
  expect_spared(qps, wrong, Status::local_length_error);
  wrong = plain;
  wrong.segments[0].key = Lkey{0x1234};
  expect_spared(qps, wrong, Status::local_protection_error);
  wrong = plain;
  wrong.to.qkey = Qkey{1};
  expect_spared(qps, wrong, Status::no_remote_qp);
  wrong = plain;
  wrong.to.qp = Qpn{0x7777};
  expect_spared(qps, wrong, Status::no_remote_qp);
  for (const Opcode opcode : {Opcode::read, Opcode::write}) {
    wrong = rdma(qps, opcode, 8);
    wrong.remote.key = Rkey{0x1234};
    expect_spared(qps, wrong, Status::remote_access_error);
  }
  EXPECT_EQ(counter(a, "rdma_read_wr_err"), 1U);
  EXPECT_EQ(counter(a, "rdma_write_wr_err"), 1U);
}

TEST_F(Efa, ServesRdmaOnlyForAPeerThatItHasAnAddressHandleFor) {
  const Pair qps{a.ready_qp({.type = QpType::srd}), b.ready_qp({.type = QpType::srd})};
  expect_spared(qps, rdma(qps, Opcode::read, 8), Status::remote_operation_error);
  static_cast<void>(srd());
  must(qps.a.post_send(rdma(qps, Opcode::read, 8)));
  EXPECT_EQ(a.next().status, Status::success);
}

TEST_F(Efa, ARequestThatWaitsHoldsUpNoOtherAndOutlivesItsWqe) {
  const Pair stuck = srd();
  const Pair other{stuck.a, srd().b};
  a.write(1000, "patient");
  must(stuck.a.post_send({.id = 1, .segments = a.at(1000, 7), .to = to(stuck.b)}));
  for (std::uint64_t id = 2; id < 200; ++id) {
    b.receive(other.b, id);
    send(other, id);
    ASSERT_EQ(a.ids(), Ids{id});
    ASSERT_EQ(b.ids(), Ids{id});
  }
  fabric.advance(10s);
  b.receive(stuck.b, 1);
  EXPECT_EQ(a.next().id, 1U);
  EXPECT_EQ(b.read(256, 7), "patient");
}

TEST_F(Efa, FlushesTheRequestsThatWaitAndThoseBehindThem) {
  const Pair qps = srd();
  for (const std::uint64_t id : {1, 2}) send(qps, id);
  must(qps.a.modify({.state = QpState::error}));
  send(qps, 3);
  EXPECT_EQ(a.statuses(), Statuses(3, Status::flushed));
  EXPECT_TRUE(fabric.run_until_idle());
}

TEST_F(Efa, IsDrainedOnlyOnceNoRequestWaits) {
  const Pair qps = srd();
  send(qps, 1);
  must(qps.a.modify({.state = QpState::sqd, .notify_when_drained = true}));
  fabric.advance(1s);
  EXPECT_TRUE(qps.a.query().draining);
  b.receive(qps.b);
  EXPECT_EQ(a.next().id, 1U);
  EXPECT_EQ(a.events(), (Events{{.type = EventType::send_queue_drained, .qp = qps.a.number()}}));
}

TEST_F(Efa, RidesOutAShortSilenceAndGivesUpAfterFiveSeconds) {
  const Pair qps = srd();
  b.receive(qps.b);
  b.port().set_up(false);
  send(qps, 1);
  fabric.advance(3s);
  b.port().set_up(true);
  EXPECT_EQ(a.next().status, Status::success);

  b.port().set_up(false);
  const Instant start = fabric.now();
  send(qps, 2);
  const Completion failed = a.next();
  EXPECT_EQ(failed.status, Status::response_timeout);
  EXPECT_TRUE(as<reasons::NoResponse>(failed.reason).answered_before);
  EXPECT_GT(fabric.now() - start, 4s);
  EXPECT_LT(fabric.now() - start, 6s);
  EXPECT_EQ(qps.a.query().state, QpState::rts);
  EXPECT_EQ(counter(a, "unresponsive_remote_events"), 1U);
}

TEST(EfaUnderFaults, DeliversEachMessageOnceAndEveryByte) {
  for (std::uint64_t seed = 1; seed <= 5; ++seed) {
    const Bed bed(seed);
    for (const char* fault :
         {"drop=15%", "duplicate=20%", "corrupt=5%", "reorder=30%", "delay=3ms"}) {
      bed.fabric.add_fault(fault).value();
    }
    const Pair qps = bed.srd();
    constexpr std::uint32_t messages = 40, length = 700'001;
    bed.b.receive(qps.b, 0, messages + 10, 8);
    bed.a.write(0, pattern(length));
    std::vector<std::uint32_t> expected{77}, arrived;
    must(qps.a.post_send(bed.rdma(qps, Opcode::write_with_immediate, length)));
    for (std::uint32_t i = 0; i < messages; ++i) {
      must(qps.a.post_send(
          {.opcode = Opcode::send_with_immediate, .to = bed.to(qps.b), .immediate = i}));
      expected.push_back(i);
    }
    while (arrived.size() < expected.size()) {
      arrived.push_back(bed.b.next().immediate.value());
      if (arrived.back() == 77) {
        EXPECT_EQ(bed.b.read(4096, length), pattern(length));
      }
    }
    bed.fabric.run_until_idle();
    EXPECT_THAT(arrived, UnorderedElementsAreArray(expected));
    EXPECT_EQ(bed.b.ids(), Ids{});
    EXPECT_EQ(bed.a.statuses(), Statuses(messages + 1, Status::success));
    EXPECT_GT(counter(bed.a, "retrans_pkts"), 0U);

    bed.b.write(4096, pattern(length, 2));
    must(qps.a.post_send(bed.rdma(qps, Opcode::read, length)));
    EXPECT_EQ(bed.a.next().status, Status::success);
    EXPECT_EQ(bed.a.read(0, length), pattern(length, 2));
  }
}

TEST_F(Efa, ARefusalThatIsLostCostsNoSecondReceive) {
  const Pair qps = srd();
  fabric.add_fault("drop,opcode=nak,count=2").value();
  b.receive(qps.b, 1, 3);
  send(qps, 1, 300);
  EXPECT_EQ(a.next().status, Status::remote_invalid_request);
  EXPECT_EQ(b.statuses(), Statuses{Status::local_length_error});
}

TEST_F(Efa, AFaultFailsOnlyTheRequestThatItStrikes) {
  const Pair qps = srd();
  fabric.add_fault("status=REM_ACCESS_ERR,type=srd,nth=2").value();
  b.receive(qps.b, 1, 3);
  const std::vector<SendRequest> chain(3, {.segments = a.at(0, 8), .to = to(qps.b)});
  ASSERT_TRUE(qps.a.post_sends(chain));
  fabric.run_until_idle();
  EXPECT_EQ(a.statuses(),
            (Statuses{Status::success, Status::remote_access_error, Status::success}));
}

/// The order of arrival, and that of the sender's completions.
std::pair<Ids, Ids> strict_orders(std::uint64_t seed) {
  const Bed bed(seed);
  Checks checks;
  checks.set(Check::shuffle, true);
  engine::start_strict_mode(bed.fabric.state().core(), checks);
  const Pair qps = bed.srd();
  bed.b.receive(qps.b, 1, 8);
  for (std::uint32_t id = 0; id < 8; ++id) {
    must(qps.a.post_send(
        {.id = id, .opcode = Opcode::send_with_immediate, .to = bed.to(qps.b), .immediate = id}));
  }
  bed.fabric.run_until_idle();
  Ids arrived;
  for (const Completion& each : bed.b.completions()) arrived.push_back(each.immediate.value());
  return {arrived, bed.a.ids()};
}

TEST(EfaInStrictMode, ReordersMessagesAndCompletionsByTheSeed) {
  const Ids in_order{0, 1, 2, 3, 4, 5, 6, 7};
  const auto [arrived, completed] = strict_orders(1);
  EXPECT_THAT(arrived, UnorderedElementsAreArray(in_order));
  EXPECT_THAT(completed, UnorderedElementsAreArray(in_order));
  EXPECT_NE(arrived, in_order);
  EXPECT_NE(completed, in_order);
  EXPECT_NE(completed, arrived);
  EXPECT_EQ(strict_orders(1), std::pair(arrived, completed));
  EXPECT_NE(strict_orders(2).first, arrived);
}

}  // namespace
}  // namespace softhca::testbed::efa_test
