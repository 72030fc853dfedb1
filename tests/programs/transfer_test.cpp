// Every operation and flag, with every byte checked.
#include <arpa/inet.h>

#include <cstring>

#include "programs/support/pair.hpp"

namespace programs::transfer_test {
namespace {

constexpr unsigned inline_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;

/// Around the edges of words, packets and pages.
std::vector<std::size_t> sizes_for(const Side& side) {
  const std::size_t mtu = side.device.mtu_bytes();
  std::vector<std::size_t> sizes{1, 2, 3, 7, 8, 9, 63, 64, 65, 255, mtu - 1, mtu};
  if (side.qp->qp_type != IBV_QPT_UD) {
    sizes.insert(sizes.end(), {mtu + 1, 2 * mtu, 3 * page + 5, 200 * KiB + 1});
  }
  return sizes;
}

void clear(Side& side) { std::memset(side.buffer.data(), 0, side.buffer.size()); }

/// Forgets a datagram's header at the front of the peer's buffer, which may hold anything.
void clear_headroom(Peer& peer) {
  peer.run([](Side& side) { std::memset(side.buffer.data(), 0, side.qp.headroom()); });
}

SCENARIO_SUITE(Send, ConnectedTest, .types = all_types, .places = both_places);

TEST_P(Send, OfAnySizeFillsJustThatMuchOfTheReceive) {
  const std::size_t headroom = local->qp.headroom();
  for (const std::size_t size : sizes_for(*local)) {
    SCOPED_TRACE(size);
    fill(local->buffer.bytes(3, size), size);
    peer->run([](Side& side) { clear(side); });
    peer->receive(0, Side::buffer_size);
    ASSERT_EQ(local->qp.execute({.local = {local->buffer.segment(3, size)}}), IBV_WC_SUCCESS);
    const ibv_wc received = peer->received();
    ASSERT_EQ(received.status, IBV_WC_SUCCESS);
    EXPECT_EQ(received.byte_len, headroom + size);
    clear_headroom(*peer);
    EXPECT_TRUE(peer->holds_only(headroom, size, size));
  }
}

TEST_P(Send, CompletesAtBothEndsWithTheRequestsOwnIdsAndNumbers) {
  peer->receive(0, 100, 0xfedcba9876543210);
  local->qp.post({.local = {local->buffer.segment(0, 10)}, .id = 0x0123456789abcdef});
  const ibv_wc sent = local->qp.sent();
  EXPECT_EQ(sent.status, IBV_WC_SUCCESS);
  EXPECT_EQ(sent.opcode, IBV_WC_SEND);
  EXPECT_EQ(sent.wr_id, 0x0123456789abcdefU);
  EXPECT_EQ(sent.qp_num, local->qp.number());
  const ibv_wc received = peer->received();
  EXPECT_EQ(received.status, IBV_WC_SUCCESS);
  EXPECT_EQ(received.opcode, IBV_WC_RECV);
  EXPECT_EQ(received.wr_id, 0xfedcba9876543210U);
  EXPECT_EQ(received.qp_num, peer->run([](Side& side) { return side.qp.number(); }));
  EXPECT_FALSE(received.wc_flags & IBV_WC_WITH_IMM);
}

TEST_P(Send, OfNothingStillConsumesAReceiveAndCarriesItsImmediate) {
  peer->receive(0, local->qp.headroom() + 1);
  ASSERT_EQ(local->qp.execute({.opcode = IBV_WR_SEND_WITH_IMM, .immediate = htonl(0x80010203)}),
            IBV_WC_SUCCESS);
  const ibv_wc received = peer->received();
  EXPECT_EQ(received.opcode, IBV_WC_RECV);
  EXPECT_EQ(received.byte_len, local->qp.headroom());
  EXPECT_TRUE(received.wc_flags & IBV_WC_WITH_IMM);
  EXPECT_EQ(ntohl(received.imm_data), 0x80010203);
  clear_headroom(*peer);
  EXPECT_TRUE(peer->is_untouched());
}

TEST_P(Send, InlineOfEverySizeNeedsNoKeyAndIsCopiedByThePost) {
  reconnect({}, {.capacity = {4, 4, 2, 1, 200}});
  const std::size_t headroom = local->qp.headroom();
  std::vector<std::uint8_t> unregistered(local->qp.capacity.max_inline_data);
  const auto address = reinterpret_cast<std::uintptr_t>(unregistered.data());
  for (std::uint32_t size = 1; size <= unregistered.size(); ++size) {
    SCOPED_TRACE(size);
    fill(unregistered, size);
    peer->receive(0, headroom + size);
    local->qp.post({.local = {{address, size / 3, 0}, {address + size / 3, size - size / 3, 0}},
                    .flags = inline_flags});
    std::ranges::fill(unregistered, 0);
    ASSERT_EQ(local->qp.sent().status, IBV_WC_SUCCESS);
    ASSERT_EQ(peer->received().byte_len, headroom + size);
    ASSERT_TRUE(peer->holds(headroom, size, size));
  }
}

TEST_P(Send, GathersAndScattersInTheOrderOfTheLists) {
  const Buffer other(local->device, page);
  fill(local->buffer.bytes(5000, 1), 1);
  fill(other.bytes(7, 300), 1, 1);
  fill(local->buffer.bytes(page - 50, 199), 1, 301);
  peer->run([](Side& side) {
    side.qp.receive({side.buffer.segment(9000, side.qp.headroom() + 13),
                     side.buffer.segment(page - 1, 400), side.buffer.segment(100, 1000)});
  });
  ASSERT_EQ(local->qp.execute({.local = {local->buffer.segment(5000, 1), other.segment(7, 300),
                                         local->buffer.segment(page - 50, 199)}}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(peer->received().byte_len, local->qp.headroom() + 500);
  peer->run([](Side& side) {
    EXPECT_TRUE(holds(side.buffer.bytes(9000 + side.qp.headroom(), 13), 1));
    EXPECT_TRUE(holds(side.buffer.bytes(page - 1, 400), 1, 13));
    EXPECT_TRUE(holds(side.buffer.bytes(100, 87), 1, 413));
    EXPECT_TRUE(is_zero(side.buffer.bytes(187, page - 188)));
  });
}

TEST_P(Send, ChainsStayInOrderOverManyLapsOfTheQueues) {
  constexpr unsigned chain_length = 50, slot = 128, size = 80;
  for (unsigned first = 0; first < 20 * chain_length; first += chain_length) {
    std::vector<Request> chain;
    for (unsigned at = 0; at < chain_length; ++at) {
      fill(local->buffer.bytes(at * slot, size), first + at);
      chain.push_back({.local = {local->buffer.segment(at * slot, size)}, .id = first + at});
    }
    peer->run([](Side& side) {
      for (unsigned at = 0; at < chain_length; ++at) {
        side.qp.receive({side.buffer.segment(at * slot, slot)}, at);
      }
    });
    local->qp.post_chain(chain);
    for (const Request& request : chain) ASSERT_EQ(local->qp.sent().wr_id, request.id);
    peer->run([first](Side& side) {
      for (unsigned at = 0; at < chain_length; ++at) {
        ASSERT_EQ(side.qp.received().wr_id, at);
        ASSERT_TRUE(holds(side.buffer.bytes(at * slot + side.qp.headroom(), size), first + at));
      }
    });
  }
}

TEST_P(Send, UnsignalledArrivesAndLeavesNoCompletion) {
  for (std::uint64_t id = 0; id < 3; ++id) {
    peer->receive(0, 100, id);
    local->qp.post({.flags = id == 1 ? unsigned{IBV_SEND_SIGNALED} : 0, .id = id});
    EXPECT_EQ(peer->received().wr_id, id);
  }
  EXPECT_EQ(local->qp.sent().wr_id, 1U);
  EXPECT_TRUE(stays_empty(local->qp->send_cq));
}

TEST_P(Send, UnsignalledCompletesOnAQpThatSignalsAll) {
  reconnect({}, {.signal_all = true});
  peer->receive(0, 100);
  local->qp.post({.flags = 0, .id = 5});
  EXPECT_EQ(local->qp.sent().wr_id, 5U);
}

SCENARIO_SUITE(Datagram, ConnectedTest, .types = {IBV_QPT_UD}, .places = both_places);

TEST_P(Datagram, NamesItsSenderAndHasAGrhOnlyWhereOneTravelled) {
  peer->receive(0, 100);
  ASSERT_EQ(local->qp.execute({}), IBV_WC_SUCCESS);
  const ibv_wc received = peer->received();
  EXPECT_EQ(received.src_qp, local->qp.number());
  EXPECT_EQ((received.wc_flags & IBV_WC_GRH) != 0, link() == Link::roce);
  if (link() == Link::infiniband) {
    EXPECT_EQ(received.slid, local->device.address().lid);
  }
}

TEST_P(Datagram, CanBeAnsweredFromItsCompletionAlone) {
  for (const bool global : {false, true}) {
    reconnect({.global = global});
    peer->receive(0, 100);
    local->qp.receive({local->buffer.segment(0, 100)});
    ASSERT_EQ(local->qp.execute({}), IBV_WC_SUCCESS);
    peer->run([](Side& side) {
      ibv_wc question = side.qp.received();
      ibv_ah_attr path{};
      must(ibv_init_ah_from_wc(side.device.context(), side.device.port.number, &question,
                               reinterpret_cast<ibv_grh*>(side.buffer.data()), &path));
      side.qp.aim(path, question.src_qp);
      fill(side.buffer.bytes(200, 60), 2);
      EXPECT_EQ(side.qp.execute({.local = {side.buffer.segment(200, 60)}}), IBV_WC_SUCCESS);
    });
    EXPECT_EQ((local->qp.received().wc_flags & IBV_WC_GRH) != 0, global || link() == Link::roce);
    EXPECT_TRUE(holds(local->buffer.bytes(grh_bytes, 60), 2));
  }
}

SCENARIO_SUITE(Write, ConnectedTest, .types = connected_types, .places = both_places);

TEST_P(Write, OfAnySizeChangesJustThoseBytes) {
  for (const std::size_t size : sizes_for(*local)) {
    SCOPED_TRACE(size);
    fill(local->buffer.bytes(1, size), size);
    peer->run([](Side& side) { clear(side); });
    local->qp.post({IBV_WR_RDMA_WRITE, {local->buffer.segment(1, size)}, peer->remote(page - 2)});
    const ibv_wc sent = local->qp.sent();
    EXPECT_EQ(sent.status, IBV_WC_SUCCESS);
    EXPECT_EQ(sent.opcode, IBV_WC_RDMA_WRITE);
    // On UC, only a later message shows that the write has landed.
    peer->receive(0, 1, size);
    ASSERT_EQ(local->qp.execute({}), IBV_WC_SUCCESS);
    EXPECT_EQ(peer->received().opcode, IBV_WC_RECV);
    EXPECT_TRUE(peer->holds_only(page - 2, size, size));
  }
}

TEST_P(Write, WithImmediateConsumesAReceiveButNotItsBuffer) {
  constexpr std::size_t size = 10'000;
  fill(local->buffer.bytes(20'000, 4000), 1);
  fill(local->buffer.bytes(0, size - 4000), 1, 4000);
  peer->receive(0, 16, 9);
  local->qp.post({.opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                  .local = {local->buffer.segment(20'000, 4000), local->buffer.segment(0, 6000)},
                  .remote = peer->remote(Side::buffer_size - size),
                  .immediate = htonl(77)});
  EXPECT_EQ(local->qp.sent().opcode, IBV_WC_RDMA_WRITE);
  const ibv_wc received = peer->received();
  EXPECT_EQ(received.status, IBV_WC_SUCCESS);
  EXPECT_EQ(received.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
  EXPECT_EQ(received.wr_id, 9U);
  EXPECT_EQ(received.byte_len, size);
  EXPECT_TRUE(received.wc_flags & IBV_WC_WITH_IMM);
  EXPECT_EQ(ntohl(received.imm_data), 77U);
  EXPECT_TRUE(peer->holds_only(Side::buffer_size - size, size, 1));
}

TEST_P(Write, InlineIntoTheRegionsLastBytesLands) {
  fill(local->buffer.bytes(0, 61), 1);
  peer->run([](Side& side) { side.qp.receive({}); });
  ASSERT_EQ(local->qp.execute({IBV_WR_RDMA_WRITE_WITH_IMM,
                               {local->buffer.segment(0, 61)},
                               peer->remote(Side::buffer_size - 61),
                               inline_flags}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(peer->received().byte_len, 61U);
  EXPECT_TRUE(peer->holds_only(Side::buffer_size - 61, 61, 1));
}

TEST_P(Write, OfNothingNeedsNoKey) {
  peer->receive(0, 1);
  EXPECT_EQ(local->qp.execute({IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  EXPECT_EQ(local->qp.execute({IBV_WR_RDMA_WRITE_WITH_IMM}), IBV_WC_SUCCESS);
  const ibv_wc received = peer->received();
  EXPECT_EQ(received.status, IBV_WC_SUCCESS);
  EXPECT_EQ(received.byte_len, 0U);
}

TEST_P(Write, ArrivesWholeAtEveryPathMtu) {
  for (int mtu = IBV_MTU_256; mtu <= local->device.query_port().active_mtu; ++mtu) {
    reconnect({.mtu = static_cast<ibv_mtu>(mtu)});
    fill(local->buffer.bytes(), 1);
    peer->receive(0, 1);
    ASSERT_EQ(local->qp.execute(
                  {IBV_WR_RDMA_WRITE_WITH_IMM, {local->buffer.segment(0, 9001)}, peer->remote(5)}),
              IBV_WC_SUCCESS);
    EXPECT_EQ(peer->received().byte_len, 9001U);
    EXPECT_TRUE(peer->holds_only(5, 9001, 1));
  }
}

SCENARIO_SUITE(Read, ConnectedTest, .places = both_places);

TEST_P(Read, OfAnySizeFetchesJustThoseBytes) {
  for (const std::size_t size : sizes_for(*local)) {
    SCOPED_TRACE(size);
    peer->fill(page - 3, size, size);
    clear(*local);
    local->qp.post({IBV_WR_RDMA_READ, {local->buffer.segment(9, size)}, peer->remote(page - 3)});
    const ibv_wc sent = local->qp.sent();
    EXPECT_EQ(sent.status, IBV_WC_SUCCESS);
    EXPECT_EQ(sent.opcode, IBV_WC_RDMA_READ);
    EXPECT_EQ(sent.byte_len, size);
    EXPECT_TRUE(local->buffer.holds_only(9, size, size));
  }
}

TEST_P(Read, ScattersInTheOrderOfTheList) {
  peer->fill(0, 9000, 1);
  const Buffer& buffer = local->buffer;
  ASSERT_EQ(local->qp.execute({IBV_WR_RDMA_READ,
                               {buffer.segment(20'000, 5000), buffer.segment(1, 4000)},
                               peer->remote()}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(buffer.bytes(20'000, 5000), 1));
  EXPECT_TRUE(holds(buffer.bytes(1, 4000), 1, 5000));
}

TEST_P(Read, OfNothingNeedsNoKey) {
  EXPECT_EQ(local->qp.execute({IBV_WR_RDMA_READ}), IBV_WC_SUCCESS);
}

TEST_P(Read, BeyondTheInitiatorsDepthWaitsItsTurn) {
  reconnect({.initiator_depth = 1, .responder_depth = 1});
  peer->fill(0, 40 * 5000, 1);
  std::vector<Request> chain;
  for (std::size_t at = 0; at < 40 * 5000; at += 5000) {
    chain.push_back({IBV_WR_RDMA_READ, {local->buffer.segment(at, 5000)}, peer->remote(at)});
  }
  local->qp.post_chain(chain);
  for (std::size_t at = 0; at < chain.size(); ++at) {
    ASSERT_EQ(local->qp.sent().status, IBV_WC_SUCCESS);
  }
  EXPECT_TRUE(local->buffer.holds_only(0, 40 * 5000, 1));
}

TEST_P(Read, SeesAnEarlierWriteAndFeedsAFencedSend) {
  constexpr std::size_t size = 50'000;
  const Buffer& buffer = local->buffer;
  fill(buffer.bytes(0, size), 1);
  peer->receive(size, size);
  local->qp.post_chain({
      {IBV_WR_RDMA_WRITE, {buffer.segment(0, size)}, peer->remote(), 0},
      {IBV_WR_RDMA_READ, {buffer.segment(size, size)}, peer->remote(), 0},
      {IBV_WR_SEND, {buffer.segment(size, size)}, {}, IBV_SEND_FENCE | IBV_SEND_SIGNALED},
  });
  EXPECT_EQ(local->qp.sent().opcode, IBV_WC_SEND);
  EXPECT_EQ(peer->received().byte_len, size);
  EXPECT_TRUE(peer->holds(size, size, 1));
}

class AtomicTest : public ConnectedTest {
 protected:
  void SetUp() override {
    ConnectedTest::SetUp();
    if (!IsSkipped() && local->device.limits.atomic_cap == IBV_ATOMIC_NONE) GTEST_SKIP();
  }

  /// On the peer's second word. Gives what that held before.
  std::uint64_t apply(ibv_wr_opcode opcode, std::uint64_t operand, std::uint64_t swap = 0) {
    local->qp.post({.opcode = opcode,
                    .local = {local->buffer.segment(0, 8)},
                    .remote = peer->remote(8),
                    .compare_or_add = operand,
                    .swap = swap});
    const ibv_wc sent = local->qp.sent();
    EXPECT_EQ(sent.status, IBV_WC_SUCCESS);
    EXPECT_EQ(sent.opcode,
              opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
    EXPECT_EQ(sent.byte_len, 8U);
    return local->buffer.word();
  }

  std::uint64_t target() {
    return peer->run([](Side& side) {
      EXPECT_EQ(side.buffer.word(0) | side.buffer.word(16), 0U);
      return side.buffer.word(8);
    });
  }
};

SCENARIO_SUITE(Atomic, AtomicTest, .places = both_places);

TEST_P(Atomic, FetchAndAddGivesTheOldValueAndWrapsAround) {
  EXPECT_EQ(apply(IBV_WR_ATOMIC_FETCH_AND_ADD, 0x01020304050607ff), 0U);
  EXPECT_EQ(apply(IBV_WR_ATOMIC_FETCH_AND_ADD, 1), 0x01020304050607ffU);
  EXPECT_EQ(apply(IBV_WR_ATOMIC_FETCH_AND_ADD, -std::uint64_t{2}), 0x0102030405060800U);
  EXPECT_EQ(target(), 0x01020304050607feU);
}

TEST_P(Atomic, CompareAndSwapSwapsOnlyOnAMatchOfAllBits) {
  EXPECT_EQ(apply(IBV_WR_ATOMIC_CMP_AND_SWP, 0, 0x1122334455667788), 0U);
  EXPECT_EQ(apply(IBV_WR_ATOMIC_CMP_AND_SWP, 0x55667788, 1), 0x1122334455667788U);
  EXPECT_EQ(target(), 0x1122334455667788U);
  EXPECT_EQ(apply(IBV_WR_ATOMIC_CMP_AND_SWP, 0x1122334455667788, 2), 0x1122334455667788U);
  EXPECT_EQ(target(), 2U);
}

SCENARIO_SUITE(Connection, ScenarioTest, .types = all_types);

TEST_P(Connection, OfAQpToItselfWorks) {
  Side side(port, {.type = type()});
  side.qp.connect(side.qp.address());
  fill(side.buffer.bytes(0, 200), 1);
  side.qp.receive({side.buffer.segment(page, 300)});
  EXPECT_EQ(side.qp.execute({.local = {side.buffer.segment(0, 200)}}), IBV_WC_SUCCESS);
  EXPECT_EQ(side.qp.received().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(side.buffer.bytes(page + side.qp.headroom(), 200), 1));
}

TEST_P(Connection, WorksFromEveryEntryOfTheGidTable) {
  const int rows = Device(port).query_port().gid_tbl_len;
  for (int index = 0; index < rows; ++index) {
    SCOPED_TRACE(index);
    Side side(port, {.type = type()});
    side.device.gid_index = index;
    if (side.device.address().gid.global.interface_id == 0) break;
    QueuePair other(side.device, {.type = type()});
    connect(side.qp, other, {.global = true});
    fill(side.buffer.bytes(0, 200), index);
    other.receive({side.buffer.segment(page, 300)});
    ASSERT_EQ(side.qp.execute({.local = {side.buffer.segment(0, 200)}}), IBV_WC_SUCCESS);
    ASSERT_EQ(other.received().status, IBV_WC_SUCCESS);
    EXPECT_TRUE(holds(side.buffer.bytes(page + other.headroom(), 200), index));
  }
}

TEST_P(Connection, CarriesTheLongestListsThatTheDeviceReports) {
  // A datagram's address takes room in the entry.
  const auto most = static_cast<std::uint32_t>(Device(port).limits.max_sge);
  const std::uint32_t count = type() == IBV_QPT_UD ? most - most / 8 : most;
  const Pair pair(port, {.type = type(), .capacity = {2, 2, count, count, 0}});
  std::vector<ibv_sge> gather, scatter;
  for (std::size_t at = 0; at < count; ++at) {
    fill(pair.a.buffer.bytes((count - at) * 100, 7), 1, at * 7);
    gather.push_back(pair.a.buffer.segment((count - at) * 100, 7));
    scatter.push_back(pair.b.buffer.segment(at * 9, at + 1 < count ? 9 : 100));
  }
  pair.b.qp.receive(scatter);
  EXPECT_EQ(pair.a.qp.execute({.local = gather}), IBV_WC_SUCCESS);
  EXPECT_EQ(pair.b.qp.received().byte_len, pair.b.qp.headroom() + count * 7);
  EXPECT_TRUE(holds(pair.b.buffer.bytes(pair.b.qp.headroom(), count * 7), 1));
}

// Both ends exit with their buffers registered, which saves seconds of moving pages back.
TEST_IN_CHILD(LargeMessage, AsLongAsThePortAllowsIsWrittenAndReadBackWhole) {
  const std::size_t size = Device().query_port().max_msg_sz;
  Child target([&](const Pipe& parent) {
    static Side side;
    static const Buffer buffer(side.device, size);
    parent.send(side.qp.address());
    side.qp.connect(parent.receive<QpAddress>());
    parent.send(buffer.remote());
    parent.await();
    EXPECT_TRUE(holds(buffer.bytes(), 1));
    fill(buffer.bytes(), 2);
    parent.notify();
    parent.await();
  });
  static Side side;
  static const Buffer buffer(side.device, size);
  fill(buffer.bytes(), 1);
  side.qp.connect(target.receive<QpAddress>());
  target.send(side.qp.address());
  const auto remote = target.receive<Remote>();
  EXPECT_EQ(side.qp.execute({IBV_WR_RDMA_WRITE, {buffer.segment(0, size)}, remote}),
            IBV_WC_SUCCESS);
  target.notify();
  target.await();
  EXPECT_EQ(side.qp.execute({IBV_WR_RDMA_READ, {buffer.segment(0, size)}, remote}), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(buffer.bytes(), 2));
  target.notify();
}

}  // namespace
}  // namespace programs::transfer_test
