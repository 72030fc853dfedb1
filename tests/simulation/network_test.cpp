// The link between machines: every opcode, and recovery from what a network does to packets.
#include <gmock/gmock.h>

#include "simulation/two_machines.hpp"

namespace softhca::testbed::network_test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::Field;
using wire::Operation;

RemotePlace place_in(const Node& node, std::size_t offset) { return node.memory.remote(offset); }

std::uint64_t word_at(const Node& node, std::size_t offset) {
  return load<std::uint64_t>(node.memory.bytes().data() + offset);
}

auto all_succeed() { return Each(Field(&Completion::status, Status::success)); }

class Network : public testing::Test, public TwoMachines {
 protected:
  /// Posts a write or a read of `length` bytes at the same offset, with new bytes at its source.
  void move(const Pair& pair, Opcode opcode, std::uint32_t length, std::size_t offset = 0) {
    (opcode == Opcode::read ? b : a).write(offset, pattern(length, ++seed_));
    must(pair.a.post_send(
        {.opcode = opcode, .segments = a.at(offset, length), .remote = place_in(b, offset)}));
  }
  [[nodiscard]] bool memories_agree() const {
    return a.read(0, Node::memory_size) == b.read(0, Node::memory_size);
  }
  /// Loses the `nth` packet of that kind, once.
  void lose_one(Operation operation, int nth = 1) {
    lose = [operation, nth](const Crossing& one) mutable {
      return one.packet.operation == operation && --nth == 0;
    };
  }

 private:
  unsigned seed_ = 0;
};

TEST_F(Network, SendsWritesAndReadsOfEverySizeCrossOverIpv4AndIpv6) {
  for (const std::uint8_t index : {ipv4_index, ipv6_index}) {
    const Pair both = pair(QpType::rc, {}, index);
    for (const std::uint32_t length : {0U, 1U, 61U, 1024U, 1025U, 3501U, 70'000U, 1U << 20}) {
      for (const Opcode opcode : {Opcode::write, Opcode::read}) {
        move(both, opcode, length);
        EXPECT_THAT(await(a), all_succeed());
        EXPECT_TRUE(memories_agree()) << length;
      }
      a.write(0, pattern(length, length));
      must(both.b.post_receive({1, b.at(0, Node::memory_size)}));
      must(both.a.post_send({.opcode = Opcode::send_with_immediate,
                             .segments = a.at(0, length),
                             .immediate = length + 7}));
      const Completion received = await(b).at(0);
      EXPECT_EQ(received.length, length);
      EXPECT_EQ(received.immediate, length + 7);
      EXPECT_THAT(await(a), all_succeed());
      EXPECT_TRUE(memories_agree()) << length;
    }
    EXPECT_EQ(sent.back().path.source.ipv4(), index == ipv4_index);
  }
  EXPECT_EQ(counter(a, "net_tx_probes") + counter(b, "rq_num_dup"), 0);
  EXPECT_EQ(counter(a, "port_xmit_packets") + counter(b, "port_xmit_packets"), sent.size());
  EXPECT_EQ(counter(a, "port_xmit_packets"), counter(b, "port_rcv_packets"));
  EXPECT_EQ(counter(a, "port_rcv_packets"), counter(b, "port_xmit_packets"));
}

TEST_F(Network, AWriteWithImmediateAndASendWithInvalidateTellTheReceiver) {
  const Pair both = pair();
  const Window window = must(b.domain.create_window(WindowType::two));
  const WindowBinding binding = window.binding(b.memory, 0, 4096, Access::remote_write);
  const Rkey key = binding.key;
  must(both.b.post_send({.opcode = Opcode::bind_window, .bind = binding}));
  EXPECT_THAT(await(b), all_succeed());
  b.receive(both.b, 100, 2);
  a.write(0, pattern(3000));
  const SendRequest write{.opcode = Opcode::write_with_immediate,
                          .segments = a.at(0, 3000),
                          .remote = {place_in(b, 0).address, key},
                          .immediate = 9};
  must(both.a.post_send(write));
  must(both.a.post_send({.opcode = Opcode::send_with_invalidate, .invalidate = key}));
  const auto received = await(b, 2);
  EXPECT_EQ(received[0].immediate, 9);
  EXPECT_EQ(received[1].invalidated, key);
  EXPECT_EQ(b.read(0, 3000), pattern(3000));
  must(both.a.post_send(write));
  EXPECT_EQ(await(a, 3).back().status, Status::remote_access_error);
}

TEST(NetworkOfSoftRoce, AtomicWritesAndFlushesCross) {
  TwoMachines two("rxe");
  const Region region = must(two.b.domain.allocate(4096, full_access | Access::flush_global));
  const Pair both = two.pair(QpType::rc, {.access = remote_access | Access::flush_global});
  must(both.a.post_send(
      {.opcode = Opcode::atomic_write, .remote = region.remote(8), .swap_or_add = 0x1122}));
  must(both.a.post_send({.opcode = Opcode::flush, .remote = region.remote(0), .flush_length = 64}));
  EXPECT_THAT(two.await(two.a, 2), all_succeed());
  EXPECT_EQ(load<std::uint64_t>(region.bytes().data() + 8), 0x1122);
  EXPECT_EQ(two.count(Operation::flush), 1);
}

TEST_F(Network, XrcReachesTheSharedQueueThatARequestNames) {
  const XrcDomain domain = must(b.adapter.create_xrc_domain());
  const SharedReceiveQueue srq = must(b.domain.create_srq({.xrc_domain = domain, .cq = b.cq}));
  const Pair both{a.qp(QpType::xrc_initiator), must(domain.create_target())};
  connect(both);
  must(srq.post_receive({5, b.at(0, 4096)}));
  a.write(0, pattern(3000));
  must(both.a.post_send({.segments = a.at(0, 3000), .srq = srq.number()}));
  must(both.a.post_send({.opcode = Opcode::read,
                         .segments = a.at(8192, 3000),
                         .remote = place_in(b, 0),
                         .srq = srq.number()}));
  EXPECT_THAT(await(a, 2), all_succeed());
  EXPECT_THAT(b.ids(), ElementsAre(5));
  EXPECT_EQ(a.read(8192, 3000), pattern(3000));
  for (const Crossing& one : sent) EXPECT_EQ(one.packet.service, wire::Service::xrc);
}

TEST_F(Network, ADatagramBringsItsIpHeaderAndCanBeAnswered) {
  const QueuePair client = a.ready_qp({.type = QpType::ud});
  const QueuePair server = b.ready_qp({.type = QpType::ud});
  for (const std::uint8_t index : {ipv4_index, ipv6_index}) {
    a.receive(client);
    b.receive(server);
    a.write(0, "ping");
    must(client.post_send({.segments = a.at(0, 4),
                           .to = {address_of(2, index), server.number(), test_qkey},
                           .signaled = false}));
    const Completion request = await(b).at(0);
    EXPECT_EQ(b.read(256 + grh_bytes, 4), "ping");
    const Destination back = must(server.sender_of(request, b.memory.bytes().subspan(256)));
    EXPECT_EQ(back.address.global.value().destination,
              address_of(1, index).global.value().destination);
    must(server.post_send({.segments = b.at(256 + grh_bytes, 2), .to = back, .signaled = false}));
    EXPECT_EQ(await(a).at(0).sender.qp, server.number());
  }
}

TEST_F(Network, AnUnreliableConnectionLosesOnlyTheMessageWithTheGap) {
  const Pair both = pair(QpType::uc);
  b.receive(both.b, 1, 3, 4096);
  lose_one(Operation::send_middle, 2);
  for (const std::uint32_t length : {3001U, 3002U, 3003U}) {
    must(both.a.post_send({.segments = a.at(0, length)}));
  }
  run_until_idle();
  EXPECT_THAT(b.completions(),
              ElementsAre(Field(&Completion::length, 3001), Field(&Completion::length, 3003)));
  EXPECT_EQ(count(Operation::acknowledge), 0);
}

TEST_F(Network, ALocalPeerIsReachedWithoutAPacket) {
  const Pair both{a.qp(), a.qp()};
  must(both.a.make_ready({.address = address_of(1), .destination = both.b.number()}));
  must(both.b.make_ready({.address = address_of(1), .destination = both.a.number()}));
  a.receive(both.b);
  must(both.a.post_send({.segments = a.at(0, 8)}));
  EXPECT_THAT(a.statuses(), ElementsAre(Status::success, Status::success));
  EXPECT_TRUE(sent.empty());
}

TEST_F(Network, AGapIsAnsweredByOneNakAndTheRequesterGoesBackToIt) {
  const Pair both = pair();
  lose_one(Operation::write_middle, 3);
  move(both, Opcode::write, 10 * 1024);
  EXPECT_THAT(await(a), all_succeed());
  EXPECT_TRUE(memories_agree());
  EXPECT_EQ(counter(a, "sq_num_oos"), 1);
  EXPECT_EQ(counter(b, "port_rcv_packets"), 9 + 7);
  EXPECT_EQ(counter(a, "net_tx_probes"), 0);
}

TEST_F(Network, ALostLastPacketOrAcknowledgementCostsNeitherATimeoutNorARetry) {
  const Pair both = pair(QpType::rc, {.timeout = 20, .retry_count = 0});
  b.receive(both.b, 1, 3);
  for (const Operation operation : {Operation::send_only, Operation::acknowledge}) {
    lose_one(operation);
    must(both.a.post_send({.segments = a.at(0, 8)}));
    EXPECT_THAT(await(a), all_succeed());
  }
  EXPECT_LT(now(), Instant(50ms));
  EXPECT_THAT(b.ids(), ElementsAre(1, 2));
  EXPECT_EQ(counter(b, "rq_num_dup"), 1);
}

TEST_F(Network, AQpThatHasJustGoneRepeatsItsLastAcknowledgementAndGivesNoOther) {
  Pair both = pair();
  b.receive(both.b, 1, 2);
  lose_one(Operation::acknowledge);
  must(both.a.post_send({.segments = a.at(0, 8)}));
  await(b);
  both.b = {};
  EXPECT_THAT(await(a), all_succeed());
  must(both.a.post_send({.segments = a.at(0, 8)}));
  EXPECT_EQ(await(a).at(0).status, Status::retries_exceeded);
}

TEST_F(Network, AQpThatIsResetTakesNoPacketOfItsNextConnectionForADuplicate) {
  const Pair both = pair();
  b.receive(both.b, 1, 2);
  must(both.a.post_send({.segments = a.at(0, 8)}));
  EXPECT_THAT(await(a), all_succeed());
  for (const QueuePair& qp : {both.a, both.b}) must(qp.modify({.state = QpState::reset}));
  connect(both);
  must(both.b.modify({.state = QpState::error}));
  must(both.a.post_send({.segments = a.at(0, 8)}));
  EXPECT_EQ(await(a).at(0).status, Status::retries_exceeded);
}

TEST_F(Network, AnAcknowledgementWaitsForASenderThatHasLostItsCoreButNotForAStoppedOne) {
  const Locker& locker = fabric_a.state().core().engine().site().locker;
  const Pair held = pair(), other = pair();
  for (const Duration absence : {30ms, 60ms}) {
    move(held, Opcode::write, 8);
    {
      const Locked locked(record_of(held.a).sending.lock, locker);
      const Instant back = now() + absence;
      run_until([&] { return now() >= back; });
      EXPECT_EQ(counter(a, "net_rx_qp_busy"), absence < 50ms ? 0 : 1);
      if (absence > 50ms) {
        move(other, Opcode::write, 8);
        EXPECT_EQ(await(a).at(0).qp, other.a.number());
      }
    }
    EXPECT_THAT(await(a), ElementsAre(Field(&Completion::status, Status::success)));
  }
}

TEST_F(Network, AnAtomicWhoseAnswerIsLostHappensOnce) {
  const Pair both = pair();
  lose_one(Operation::atomic_acknowledge);
  must(both.a.post_send({.opcode = Opcode::fetch_and_add,
                         .segments = a.at(0, 8),
                         .remote = place_in(b, 0),
                         .swap_or_add = 5}));
  must(both.a.post_send({.opcode = Opcode::compare_and_swap,
                         .segments = a.at(8, 8),
                         .remote = place_in(b, 0),
                         .compare = 5,
                         .swap_or_add = 77}));
  EXPECT_THAT(await(a, 2), all_succeed());
  EXPECT_EQ(count(Operation::fetch_and_add), 2);
  EXPECT_EQ(word_at(a, 0), 0);
  EXPECT_EQ(word_at(a, 8), 5);
  EXPECT_EQ(word_at(b, 0), 77);
}

TEST_F(Network, AReadIsResumedWhereItsResponseBrokeOff) {
  const Pair both = pair();
  lose_one(Operation::read_response_middle, 4);
  move(both, Opcode::read, 10 * 1024);
  EXPECT_THAT(await(a), all_succeed());
  EXPECT_TRUE(memories_agree());
  const wire::Packet again = sent.at(11).packet;
  EXPECT_EQ(again.operation, Operation::read_request);
  EXPECT_EQ(again.psn, Psn(4));
  EXPECT_EQ(again.address, place_in(b, 4096).address);
  EXPECT_EQ(again.length, 6 * 1024);
}

TEST_F(Network, ThePiecesOfALongReadStayWithinTheInitiatorDepth) {
  const Pair both = pair(QpType::rc, {.initiator_depth = 2});
  std::ptrdiff_t most = 0;
  move(both, Opcode::read, 1U << 19);
  move(both, Opcode::read, 1U << 19, 1U << 19);
  run_until([&] {
    const Psn answered = record_of(both.a).sending.state.unacknowledged_psn;
    most = std::max(most, std::ranges::count_if(sent, [&](const Crossing& one) {
                      return one.packet.operation == Operation::read_request &&
                             one.packet.psn + one.packet.length / 1024 > answered;
                    }));
    return false;
  });
  EXPECT_THAT(a.statuses(), ElementsAre(Status::success, Status::success));
  EXPECT_TRUE(memories_agree());
  EXPECT_EQ(count(Operation::read_request), 16);
  EXPECT_LE(most, 2);
}

TEST_F(Network, AMegabyteInOneReadIsAnsweredInPartsAndWhatFollowsIsAskedForAgain) {
  const Pair both = pair();
  lose = [](const Crossing&) { return true; };
  wire::Packet read{.operation = Operation::read_request,
                    .pkey = default_pkey,
                    .destination_qp = both.b.number(),
                    .address = place_in(b, 0).address,
                    .rkey = place_in(b, 0).key,
                    .length = 1U << 20};
  const fabric::Batch batch{{ipv4_host(1), ipv4_host(2)}, 4791, 32, 32};
  plug_b.coming.emplace(now(), std::pair(batch, forge(read, "")));
  read.psn = Psn(1024);
  inject(forge(read, ""));
  ASSERT_EQ(sent.size(), 1025);
  for (std::uint32_t i = 0; i < sent.size(); ++i) EXPECT_EQ(sent[i].packet.psn, Psn(i));
  EXPECT_EQ(count(Operation::read_response_middle), 1022);
  EXPECT_EQ(sent[1023].packet.operation, Operation::read_response_last);
  EXPECT_EQ(sent[1024].packet.syndrome, 0x60);
  EXPECT_GT(now(), Instant(500us));
}

TEST_F(Network, AMixOfRequestsSurvivesLossRepetitionAndReorderingAcrossThePsnWrap) {
  const Pair both = pair(QpType::rc, {.send_psn = Psn(0xfffe00), .initiator_depth = 4});
  constexpr std::size_t slot = 100'000, word = 10 * slot;
  loss = 0.05;
  duplication = lateness = 0.02;
  for (std::uint64_t round = 0; round < 12; ++round) {
    for (std::size_t i = 0; i < 8; ++i) {
      move(both, random() % 2 == 0 ? Opcode::read : Opcode::write,
           static_cast<std::uint32_t>(random() % slot), i * slot);
    }
    a.write(8 * slot, pattern(5000, static_cast<unsigned>(round)));
    must(both.b.post_receive({round, b.at(8 * slot, 5000)}));
    must(both.a.post_send({.segments = a.at(8 * slot, 5000)}));
    must(both.a.post_send({.opcode = Opcode::fetch_and_add,
                           .segments = a.at(word, 8),
                           .remote = place_in(b, word),
                           .swap_or_add = 1}));
    ASSERT_THAT(await(a, 10), all_succeed());
    ASSERT_THAT(b.ids(), ElementsAre(round));
    ASSERT_EQ(word_at(a, word), round);
    ASSERT_TRUE(a.read(0, word) == b.read(0, word));
  }
  EXPECT_EQ(word_at(b, word), 12);
  EXPECT_GT(counter(a, "sq_num_oos"), 10);
  EXPECT_GT(counter(b, "rq_num_dup"), 10);
}

TEST_F(Network, TheWindowShrinksToWhatTheReceiverHolds) {
  const Pair both = pair();
  room = 100;
  packet_time = 1us;
  for (int i = 0; i < 4; ++i) move(both, Opcode::write, 1U << 20);
  EXPECT_THAT(await(a, 4), all_succeed());
  EXPECT_TRUE(memories_agree());
  EXPECT_GT(counter(a, "sq_num_oos"), 0);
  EXPECT_LT(counter(a, "port_xmit_packets"), 4096 * 5 / 4);
}

TEST_F(Network, PacketsGoInTrainsUnlessTheKernelRefusesThem) {
  const Pair both = pair();
  move(both, Opcode::write, 1U << 20);
  EXPECT_THAT(await(a), all_succeed());
  EXPECT_LT(calls, sent.size() / 10);

  refuses_batches = true;
  sent.clear();
  calls = 0;
  move(both, Opcode::write, 100'000);
  EXPECT_THAT(await(a), all_succeed());
  EXPECT_TRUE(memories_agree());
  EXPECT_EQ(calls, sent.size());
  EXPECT_EQ(counter(a, "net_tx_probes"), 0);
}

TEST_F(Network, ASendWaitsForItsReceive) {
  const Pair both = pair();
  must(both.a.post_send({.segments = a.at(0, 3000)}));
  run_until([&] { return counter(a, "sq_num_rnr") == 3; });
  b.receive(both.b, 1, 1, 4096);
  EXPECT_THAT(await(a), all_succeed());
  EXPECT_THAT(b.ids(), ElementsAre(1));
}

TEST_F(Network, ASilentMachineEndsInRetriesExceededAndIsNamed) {
  const Pair both = pair(QpType::rc, {.timeout = 1, .retry_count = 3});
  loss = 1;
  must(both.a.post_send({.segments = a.at(0, 8)}));
  EXPECT_EQ(await(a).at(0).status, Status::retries_exceeded);
  EXPECT_EQ(as<reasons::NoAnswer>(both.a.diagnose().last_drop).address, ipv4_host(2));
  EXPECT_EQ(counter(a, "sq_num_to"), 4);
  EXPECT_GE(now(), Instant(4 * 67ms));
  run_until_idle();
  EXPECT_LT(sent.size(), 12);
}

TEST_F(Network, RoceV1StaysInTheFabric) {
  const Pair both = pair(QpType::rc, {}, roce_v1_index);
  must(both.a.post_send({.segments = a.at(0, 8)}));
  EXPECT_EQ(await(a).at(0).status, Status::retries_exceeded);
  EXPECT_EQ(as<reasons::NotRoceV2>(both.a.diagnose().last_drop).address, ipv4_host(2));
  EXPECT_TRUE(sent.empty());
}

TEST_F(Simulation, WithoutListeningAForeignGidFailsWithThatReason) {
  const QueuePair qp = a.qp();
  Address address = a_to_b(ethernet, 3);
  address.global.value().destination = ipv4_host(2);
  must(qp.make_ready({.address = address, .destination = Qpn{100}}));
  must(qp.post_send({.segments = a.at(0, 8)}));
  EXPECT_EQ(a.next().status, Status::retries_exceeded);
  EXPECT_THAT(describe(qp.diagnose().last_drop),
              testing::AllOf(testing::HasSubstr("192.0.2.2"), testing::HasSubstr("--listen")));
}

class HostilePackets : public Network {
 protected:
  /// The counters that these bytes raise by one, apart from those of traffic.
  std::vector<std::string> counted(const Bytes& bytes,
                                   const fabric::IpPath& path = {ipv4_host(1), ipv4_host(2)}) {
    const auto before = b.port(1).counters();
    inject(bytes, path);
    std::vector<std::string> names;
    for (const auto& [name, value] : b.port(1).counters()) {
      if (value != before.at(name) && !name.ends_with("_packets") && !name.ends_with("_data") &&
          name != "port_rcv_errors") {
        names.push_back(name);
      }
    }
    return names;
  }

  Pair both = pair();
  const wire::Packet write{.operation = Operation::write_only,
                           .wants_ack = true,
                           .pkey = default_pkey,
                           .destination_qp = both.b.number(),
                           .address = place_in(b, 0).address,
                           .rkey = place_in(b, 0).key,
                           .length = 4};
};

TEST_F(HostilePackets, EachFailedCheckIsCountedAndChangesNothing) {
  const auto with = [&](auto change) {
    wire::Packet packet = write;
    change(packet);
    return forge(packet, "evil");
  };
  const Bytes good = forge(write, "evil");
  for (const std::ptrdiff_t size : {0, 1, 15, 28, 35}) {
    EXPECT_THAT(counted({good.begin(), good.begin() + size}), ElementsAre("net_rx_malformed"));
  }
  EXPECT_THAT(counted(Bytes(65'000)), ElementsAre("net_rx_malformed"));
  Bytes flipped = good;
  flipped[29] ^= std::byte{1};
  EXPECT_THAT(counted(flipped), ElementsAre("net_rx_bad_icrc"));
  for (const fabric::IpPath& path : {fabric::IpPath{ipv4_host(3), ipv4_host(2)},
                                     {ipv4_host(2), ipv4_host(2)},
                                     {ipv4_host(1), ipv4_host(9)},
                                     {ipv6_host(1), ipv6_host(2)}}) {
    EXPECT_THAT(counted(forge(write, "evil", path), path), ElementsAre("net_rx_wrong_address"));
  }
  EXPECT_THAT(counted(with([](wire::Packet& packet) { packet.pkey = Pkey{0x8001}; })),
              ElementsAre("port_rcv_constraint_errors"));
  EXPECT_THAT(counted(with([](wire::Packet& packet) { packet.service = wire::Service::uc; })),
              ElementsAre("net_rx_no_qp"));
  const QueuePair unconnected = b.qp();
  for (const Qpn qp : {Qpn{0}, Qpn{1}, unconnected.number(), Qpn{0x12345}, multicast_qpn}) {
    EXPECT_THAT(counted(with([&](wire::Packet& packet) { packet.destination_qp = qp; })),
                ElementsAre("net_rx_no_qp"));
  }
  EXPECT_TRUE(sent.empty());
  EXPECT_EQ(word_at(b, 0), 0);

  EXPECT_THAT(counted(good), ElementsAre());
  EXPECT_EQ(b.read(0, 4), "evil");
}

TEST_F(HostilePackets, ATrainOfTinyPacketsIsCountedOneByOne) {
  const fabric::Batch batch{{ipv4_host(1), ipv4_host(2)}, 4791, 301, 3};
  plug_b.coming.emplace(now(), std::pair(batch, Bytes(batch.size, std::byte{0x11})));
  run_until_idle();
  EXPECT_EQ(counter(b, "net_rx_malformed"), 101);
}

TEST_F(HostilePackets, AWrongKeyIsRefusedAndEndsTheConnection) {
  wire::Packet packet = write;
  packet.rkey = Rkey{raw(write.rkey) ^ 1U << 31};
  EXPECT_THAT(counted(forge(packet, "evil")), ElementsAre("rq_num_rae"));
  EXPECT_EQ(sent.at(0).packet.syndrome, 0x62);
  EXPECT_EQ(both.b.query().state, QpState::error);
  EXPECT_EQ(word_at(b, 0), 0);
}

TEST_F(HostilePackets, APayloadBeyondTheAnnouncedLengthDoesNotLand) {
  EXPECT_THAT(counted(forge(write, "far too long")), ElementsAre("rq_num_rire"));
  EXPECT_EQ(word_at(b, 0), 0);
}

TEST_F(HostilePackets, AResponseThatNobodyAskedForIsIgnored) {
  const wire::Packet response{.operation = Operation::read_response_only,
                              .pkey = default_pkey,
                              .destination_qp = both.b.number()};
  EXPECT_THAT(counted(forge(response, "evil")), ElementsAre());
  EXPECT_THAT(b.completions(), ElementsAre());
  EXPECT_EQ(both.b.query().state, QpState::rts);
}

TEST_F(HostilePackets, AScanOfQpNumbersTakesNoMemory) {
  const adapter::SharedFabric& shared = fabric_b.state().core().fabric();
  const std::uint64_t before = shared.resident_bytes();
  wire::Packet packet = write;
  for (std::uint32_t number = 1000; number < adapter::qp_capacity; number += 257) {
    packet.destination_qp = Qpn{number};
    inject(forge(packet, "evil"));
  }
  EXPECT_GT(counter(b, "net_rx_no_qp"), 500);
  // A few small tables are read, and no page for each QP.
  EXPECT_LE(shared.resident_bytes(), before + 20 * 4096);
}

TEST_F(Network, EveryBitOfAKeyIsLeftToChance) {
  std::uint32_t ever_set = 0, ever_clear = 0;
  std::set<std::uint32_t> steps;
  std::uint32_t last = 0;
  for (int i = 0; i < 100; ++i) {
    const std::uint32_t key = raw(must(b.domain.allocate(1)).remote(0).key);
    ever_set |= key;
    ever_clear |= ~key;
    steps.insert(key - std::exchange(last, key));
  }
  EXPECT_EQ(ever_set & ever_clear, UINT32_MAX);
  EXPECT_GT(steps.size(), 95);
}

}  // namespace
}  // namespace softhca::testbed::network_test
