// The key, range, access and domain checks, with the status and the event that each end gets.
#include <array>

#include "programs/support/features.hpp"

namespace programs::protection_test {
namespace {

constexpr std::uint32_t size = 8;
constexpr std::array one_sided{IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD,
                               IBV_WR_ATOMIC_CMP_AND_SWP};

unsigned needed_by(ibv_wr_opcode opcode) {
  if (opcode == IBV_WR_RDMA_WRITE) return IBV_ACCESS_REMOTE_WRITE;
  return opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_ATOMIC;
}

enum class Slip {
  wrong_key_tag,
  key_of_no_region,
  deregistered,
  other_domain,
  before_the_start,
  over_the_end,
  offset_for_address,
  wraps_around,
  access_missing,
};

constexpr std::array address_slips{
    Slip::wrong_key_tag,    Slip::key_of_no_region, Slip::deregistered,       Slip::other_domain,
    Slip::before_the_start, Slip::over_the_end,     Slip::offset_for_address, Slip::wraps_around};

std::vector<Slip> all_slips() {
  std::vector<Slip> slips(address_slips.begin(), address_slips.end());
  slips.push_back(Slip::access_missing);
  return slips;
}

/// A region inside a side's buffer, and a wrong way to name `size` bytes of it.
struct Mistake {
  Mistake(const Side& side, Slip slip, unsigned needed) {
    if (slip == Slip::other_domain) domain = own(ibv_alloc_pd(side.device.context()));
    unsigned access = slip == Slip::access_missing ? full_access & ~needed : full_access;
    if ((access & IBV_ACCESS_LOCAL_WRITE) == 0) access = IBV_ACCESS_REMOTE_READ;
    // One byte short at each end, so that an aligned word sticks out by just that byte.
    region = own(ibv_reg_mr(domain ? domain.get() : side.device.pd(), side.buffer.data() + page + 1,
                            page - 2, access));
    const std::uint64_t start = side.buffer.remote(page).address;
    std::uint64_t address = start + size;
    std::uint32_t flipped = 0;
    switch (slip) {
      case Slip::wrong_key_tag: flipped = 1; break;
      case Slip::key_of_no_region: flipped = 0x00f0f000; break;
      case Slip::before_the_start: address = start; break;
      case Slip::over_the_end: address = start + page - size; break;
      case Slip::offset_for_address: address = size; break;
      case Slip::wraps_around: address = -std::uint64_t{size}; break;
      default: break;
    }
    segment = {address, size, region->lkey ^ flipped};
    remote = {address, region->rkey ^ flipped};
    if (slip == Slip::deregistered) region.reset();
  }

  Owned<ibv_pd> domain;
  Owned<ibv_mr> region;
  ibv_sge segment{};
  Remote remote;
};

/// The peer's, in whichever process that lives.
std::optional<Mistake> peers_mistake;

class ProtectionTest : public ConnectedTest {
 protected:
  void TearDown() override {
    if (peer) peer->run([](Side&) { peers_mistake.reset(); });
  }

  void start_afresh(const QpSettings& settings = {}) {
    TearDown();
    reconnect(settings);
    fill(local->buffer.bytes(), 1);
  }

  Remote mistake_at_peer(Slip slip, unsigned needed) {
    return peer->run([=](Side& side) { return peers_mistake.emplace(side, slip, needed).remote; });
  }

  Request request(ibv_wr_opcode opcode, Remote remote) const {
    return {opcode, {local->buffer.segment(0, size)}, remote, 0, 42, 0, 0, 1};
  }

  /// Even an unsignalled request completes when it fails.
  void expect_failure(const Request& request, ibv_wc_status status) {
    local->qp.post(request);
    const ibv_wc sent = local->qp.sent();
    EXPECT_EQ(sent.status, status);
    EXPECT_EQ(sent.wr_id, request.id);
    EXPECT_EQ(sent.qp_num, local->qp.number());
    EXPECT_EQ(local->qp.state(), type() == IBV_QPT_RC ? IBV_QPS_ERR : IBV_QPS_SQE);
    EXPECT_FALSE(local->device.has_event(0ms));
    EXPECT_TRUE(holds(local->buffer.bytes(), 1));
  }

  void expect_peer_fails_with(ibv_event_type expected) {
    peer->run([=](Side& side) {
      const ibv_async_event event = side.device.next_event();
      EXPECT_EQ(event.event_type, expected);
      EXPECT_EQ(event.element.qp, side.qp.get());
      EXPECT_EQ(side.qp.state(), IBV_QPS_ERR);
      EXPECT_FALSE(side.device.has_event(0ms));
    });
    EXPECT_TRUE(peer->is_untouched());
  }

  /// An error that a completion reports raises no event.
  void expect_receive_fails_with(ibv_wc_status expected) {
    peer->run([=](Side& side) {
      EXPECT_EQ(side.qp.received().status, expected);
      EXPECT_EQ(side.qp.state(), IBV_QPS_ERR);
      EXPECT_FALSE(side.device.has_event(0ms));
    });
  }

  /// Only a reliable connection hears of trouble at the other end.
  ibv_wc_status if_reliable(ibv_wc_status status) const {
    return type() == IBV_QPT_RC ? status : IBV_WC_SUCCESS;
  }
};

std::string trace(Slip slip, ibv_wr_opcode opcode = IBV_WR_SEND) {
  return "slip " + std::to_string(static_cast<int>(slip)) + ", opcode " + std::to_string(opcode);
}

SCENARIO_SUITE(RemoteProtection, ProtectionTest, .places = both_places);

TEST_P(RemoteProtection, AWrongKeyRangeDomainOrRegionAccessIsAnAccessErrorAtBothEnds) {
  for (const ibv_wr_opcode opcode : one_sided) {
    for (const Slip slip : all_slips()) {
      SCOPED_TRACE(trace(slip, opcode));
      start_afresh();
      expect_failure(request(opcode, mistake_at_peer(slip, needed_by(opcode))),
                     IBV_WC_REM_ACCESS_ERR);
      expect_peer_fails_with(IBV_EVENT_QP_ACCESS_ERR);
    }
  }
}

TEST_P(RemoteProtection, AnOperationThatTheQpDoesNotAllowIsAnInvalidRequest) {
  for (const ibv_wr_opcode opcode : one_sided) {
    SCOPED_TRACE(opcode);
    start_afresh({.access = full_access & ~needed_by(opcode)});
    expect_failure(request(opcode, peer->remote()), IBV_WC_REM_INV_REQ_ERR);
    expect_peer_fails_with(IBV_EVENT_QP_REQ_ERR);
  }
}

TEST_P(RemoteProtection, JustTheAccessThatAnOperationNeedsIsEnough) {
  for (const ibv_wr_opcode opcode : one_sided) {
    const unsigned access = needed_by(opcode);
    start_afresh({.access = access});
    const Remote remote = peer->run([=](Side& side) {
      const unsigned implied = opcode == IBV_WR_RDMA_READ ? 0 : IBV_ACCESS_LOCAL_WRITE;
      side.buffer.region = side.device.register_memory(side.buffer.bytes(8, 8), access | implied);
      return side.buffer.remote();
    });
    EXPECT_EQ(local->qp.execute({opcode, {local->buffer.segment(0, size)}, remote}),
              IBV_WC_SUCCESS);
  }
}

TEST_P(RemoteProtection, AKeyThatHasWorkedFailsOnceItIsDeregistered) {
  const Request write{IBV_WR_RDMA_WRITE, {local->buffer.segment(0, size)}, peer->remote()};
  ASSERT_EQ(local->qp.execute(write), IBV_WC_SUCCESS);
  peer->run([](Side& side) {
    side.buffer.region.reset();
    side.buffer.region = side.device.register_memory(side.buffer.bytes());
  });
  fill(local->buffer.bytes(), 1);
  expect_failure(write, IBV_WC_REM_ACCESS_ERR);
  expect_peer_fails_with(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_P(RemoteProtection, ALongWriteThatOverrunsByOneByteWritesNothing) {
  fill(local->buffer.bytes(), 1);
  expect_failure(
      {IBV_WR_RDMA_WRITE, {local->buffer.segment(0, Side::buffer_size)}, peer->remote(1)},
      IBV_WC_REM_ACCESS_ERR);
  expect_peer_fails_with(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_P(RemoteProtection, AWriteWithImmediateReportsAWrongKeyInTheReceive) {
  start_afresh();
  peer->receive(0, size);
  const Remote remote = mistake_at_peer(Slip::wrong_key_tag, 0);
  expect_failure(request(IBV_WR_RDMA_WRITE_WITH_IMM, remote), IBV_WC_REM_ACCESS_ERR);
  expect_receive_fails_with(IBV_WC_LOC_ACCESS_ERR);
}

TEST_P(RemoteProtection, AMisalignedAtomicIsAnInvalidRequest) {
  start_afresh();
  if (is_model(local->device, "rxe")) {
    // Its provider sees that first.
    EXPECT_EQ(local->qp.try_post(request(IBV_WR_ATOMIC_CMP_AND_SWP, peer->remote(4))), EINVAL);
    return;
  }
  expect_failure(request(IBV_WR_ATOMIC_CMP_AND_SWP, peer->remote(4)), IBV_WC_REM_INV_REQ_ERR);
  expect_peer_fails_with(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_P(RemoteProtection, AResponseNeedsLocalMemoryThatItMayWrite) {
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    for (const Slip slip : all_slips()) {
      SCOPED_TRACE(trace(slip, opcode));
      start_afresh();
      const Mistake mistake(*local, slip, IBV_ACCESS_LOCAL_WRITE);
      expect_failure({opcode, {mistake.segment}, peer->remote()}, IBV_WC_LOC_PROT_ERR);
      EXPECT_EQ(peer->state(), IBV_QPS_RTS);
    }
  }
}

TEST_P(RemoteProtection, AMessageAboveThePortsLimitIsALengthError) {
  start_afresh();
  const std::size_t half = local->device.query_port().max_msg_sz / 2;
  const Buffer untouched(local->device, half + 1);
  expect_failure({.local = {untouched.segment(0, half), untouched.segment(0, half + 1)}},
                 IBV_WC_LOC_LEN_ERR);
  EXPECT_EQ(peer->state(), IBV_QPS_RTS);
}

SCENARIO_SUITE(LocalProtection, ProtectionTest, .types = all_types, .places = both_places);

TEST_P(LocalProtection, AWrongKeyRangeOrDomainInASendFailsItAndSendsNothing) {
  for (const Slip slip : address_slips) {
    SCOPED_TRACE(trace(slip));
    start_afresh();
    peer->receive(0, page);
    const Mistake mistake(*local, slip, 0);
    expect_failure({.local = {local->buffer.segment(0, size), mistake.segment}, .flags = 0},
                   IBV_WC_LOC_PROT_ERR);
    EXPECT_TRUE(peer->run([](Side& side) { return stays_empty(side.qp->recv_cq, 0ms); }));
    EXPECT_EQ(peer->state(), IBV_QPS_RTS);
  }
}

TEST_P(LocalProtection, ASendNeedsNoAccessFlag) {
  const Buffer source(local->device, page, 0);
  fill(source.bytes(), 1);
  peer->receive(0, page);
  EXPECT_EQ(local->qp.execute({.local = {source.segment(0, 100)}}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer->received().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(peer->holds(local->qp.headroom(), 100, 1));
}

TEST_P(LocalProtection, AWrongKeyRangeDomainOrAccessInAReceiveFailsItWhenAMessageComes) {
  for (const Slip slip : all_slips()) {
    SCOPED_TRACE(trace(slip));
    start_afresh();
    peer->run([=](Side& side) {
      std::vector segments{peers_mistake.emplace(side, slip, IBV_ACCESS_LOCAL_WRITE).segment};
      if (side.qp.headroom() > 0) segments.insert(segments.begin(), side.buffer.segment(0, 40));
      side.qp.receive(segments);
    });
    EXPECT_EQ(local->qp.execute({.local = {local->buffer.segment(0, size)}}),
              if_reliable(IBV_WC_REM_OP_ERR));
    expect_receive_fails_with(IBV_WC_LOC_PROT_ERR);
    peer->run([](Side& side) { EXPECT_TRUE(is_zero(side.buffer.bytes(grh_bytes))); });
  }
}

TEST_P(LocalProtection, AReceiveThatIsOneByteShortIsALengthError) {
  fill(local->buffer.bytes(), 1);
  const std::size_t room = local->qp.headroom() + 99;
  peer->receive(0, room);
  EXPECT_EQ(local->qp.execute({.local = {local->buffer.segment(0, 100)}}),
            if_reliable(IBV_WC_REM_INV_REQ_ERR));
  expect_receive_fails_with(IBV_WC_LOC_LEN_ERR);
  peer->run([=](Side& side) { EXPECT_TRUE(is_zero(side.buffer.bytes(room))); });
}

SCENARIO_SUITE(UnreliableProtection, ProtectionTest, .types = {IBV_QPT_UC}, .places = both_places);

TEST_P(UnreliableProtection, ARefusedWriteIsDroppedAndTheConnectionLives) {
  fill(local->buffer.bytes(), 1);
  for (const Slip slip : all_slips()) {
    SCOPED_TRACE(trace(slip));
    const Remote remote = mistake_at_peer(slip, IBV_ACCESS_REMOTE_WRITE);
    EXPECT_EQ(local->qp.execute({IBV_WR_RDMA_WRITE, {local->buffer.segment(0, size)}, remote}),
              IBV_WC_SUCCESS);
    peer->receive(0, size);
    EXPECT_EQ(local->qp.execute({}), IBV_WC_SUCCESS);
    EXPECT_EQ(peer->received().status, IBV_WC_SUCCESS);
    EXPECT_TRUE(peer->is_untouched());
  }
}

SCENARIO_SUITE(DatagramProtection, ProtectionTest, .types = {IBV_QPT_UD});

TEST_P(DatagramProtection, ADatagramAboveTheMtuIsALengthError) {
  start_afresh();
  const auto largest = std::size_t{128} << local->device.query_port().max_mtu;
  expect_failure({.local = {local->buffer.segment(0, largest + 1)}}, IBV_WC_LOC_LEN_ERR);
}

TEST(Ownership, RemoteWriteOrAtomicAccessNeedsLocalWriteAccess) {
  const Device device;
  const Mapping memory(page);
  for (const unsigned access : {IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_ATOMIC}) {
    EXPECT_EQ(error_of(ibv_reg_mr(device.pd(), memory.data(), page, access)), EINVAL);
  }
}

TEST(Ownership, AnObjectInUseCannotBeDestroyedAndKeepsWorking) {
  const Pair pair;
  EXPECT_EQ(ibv_dealloc_pd(pair.a.device.pd()), EBUSY);
  EXPECT_EQ(ibv_destroy_cq(pair.a.qp->send_cq), EBUSY);
  EXPECT_EQ(ibv_destroy_cq(pair.b.qp->recv_cq), EBUSY);
  pair.b.qp.receive({});
  EXPECT_EQ(pair.a.qp.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(pair.b.qp.received().status, IBV_WC_SUCCESS);
}

TEST(Ownership, ARegionAloneKeepsItsDomainInUse) {
  const Device device;
  const Buffer buffer(device, page);
  EXPECT_EQ(ibv_dealloc_pd(device.pd()), EBUSY);
}

}  // namespace
}  // namespace programs::protection_test
