// Requests that complete with an error, and packets that are dropped in silence.
#include <map>

#include "programs/support/features.hpp"
#include "programs/support/rdma_cm.hpp"
#include "programs/support/transcript.hpp"

namespace programs {
namespace {

using std::to_string;

bool has_infiniband() { return !ports_of(Link::infiniband).empty(); }
bool offers(ibv_qp_type type) { return Device().offers(type); }

/// For twins: the corrected one must not run out of retries on a busy machine.
QpSettings settings_for(bool wrong) { return wrong ? impatient : QpSettings{}; }

Request write_to(const Side& from, Remote where, std::size_t length = 8) {
  return {IBV_WR_RDMA_WRITE, {from.buffer.segment(0, length)}, where, IBV_SEND_SIGNALED, 7};
}

Request send_of(const Side& from, std::size_t length = 8) {
  return {.local = {from.buffer.segment(0, length)}, .id = 7};
}

void expect_status(const Side& side, const Request& request, bool wrong, ibv_wc_status status,
                   Caller caller = Caller::current()) {
  ASSERT_EQ(side.qp.execute(request, caller), wrong ? status : IBV_WC_SUCCESS) << transcript();
}

/// Connects `a` to what `change` makes of `b`'s address, and `b` to `a`.
void connect_with(Side& a, Side& b, bool wrong, const std::function<void(QpAddress&)>& change) {
  QpAddress address = b.qp.address();
  if (wrong) change(address);
  a.qp.connect(address, settings_for(wrong));
  b.qp.connect(a.qp.address());
}

// Retries.

MISTAKE_IF(has_infiniband(), Mistake, NoLidOnInfiniBand) {
  Side a(ports_of(Link::infiniband).front()), b(a.device.port);
  connect_with(a, b, wrong, [](QpAddress& address) { address.port.lid = 0; });
  expect_status(a, write_to(a, b.buffer.remote()), wrong, IBV_WC_RETRY_EXC_ERR);
  if (!wrong) return;
  expect_told(
      {"ah_attr.dlid is 0", name_of(b.qp), "whose LID is " + to_string(b.device.address().lid)});
}

MISTAKE_IF(has_roce(), Mistake, AGidThatNoPortHas) {
  Side a(ports_of(Link::roce).front()), b(a.device.port);
  connect_with(a, b, wrong, [](QpAddress& address) { address.port.gid.raw[15] ^= 0x55; });
  expect_status(a, write_to(a, b.buffer.remote()), wrong, IBV_WC_RETRY_EXC_ERR);
  if (wrong)
    expect_told({"ah_attr.grh.dgid is ", "no port of this fabric has that GID", "index 0: "});
}

MISTAKE(Mistake, APeerThatIsNotYetInRtr) {
  Peer peer;
  Side side;
  side.qp.connect(peer.run([](Side& there) { return there.qp.address(); }), settings_for(wrong));
  peer.run([wrong, other = side.qp.address()](Side& there) {
    must(there.qp.modify(there.qp.to_init()));
    if (!wrong) must(there.qp.modify(there.qp.to_rtr(other)));
  });
  expect_status(side, write_to(side, peer.remote()), wrong, IBV_WC_RETRY_EXC_ERR);
  if (!wrong) return;
  expect_told(
      {"RDMA write (wr_id 7) on " + name_of(side.qp) + " completed with IBV_WC_RETRY_EXC_ERR",
       process_name(peer.process().pid()) + " is in INIT", "retry_cnt is 2"});
}

MISTAKE(Mistake, APeerInErr) {
  const Pair pair(any_port(), {}, settings_for(wrong));
  if (wrong) pair.b.qp.move_to(IBV_QPS_ERR);
  expect_status(pair.a, write_to(pair.a, pair.b.buffer.remote()), wrong, IBV_WC_RETRY_EXC_ERR);
  if (wrong) expect_told({name_of(pair.b.qp), "is in ERR: its program moved it there"});
}

MISTAKE(Mistake, APeerThatWasDestroyed) {
  Pair pair(any_port(), {}, settings_for(wrong));
  const std::string peer = name_of(pair.b.qp);
  if (wrong) pair.b.qp.destroy();
  expect_status(pair.a, write_to(pair.a, pair.b.buffer.remote()), wrong, IBV_WC_RETRY_EXC_ERR);
  if (wrong) expect_told({peer + " belonged to " + process_name(::getpid()), "destroyed it"});
}

MISTAKE(Mistake, APeerWhoseProcessHasGone) {
  Peer peer;
  Side side;
  peer.connect(side.qp, settings_for(wrong));
  const Remote where = peer.remote();
  const pid_t pid = peer.process().pid();
  if (wrong) peer.process().kill();
  expect_status(side, write_to(side, where), wrong, IBV_WC_RETRY_EXC_ERR);
  if (wrong) expect_told({"belonged to " + process_name(pid), "ended"});
}

MISTAKE(Mistake, AWrongQpNumber) {
  Side a, b;
  connect_with(a, b, wrong, [](QpAddress& address) { address.number += 1000; });
  expect_status(a, write_to(a, b.buffer.remote()), wrong, IBV_WC_RETRY_EXC_ERR);
  if (!wrong) return;
  expect_told({"there is no QP " + hex(b.qp.number() + 1000),
               "dest_qp_num should be " + hex(b.qp.number())});
}

MISTAKE(Mistake, AWrongQpNumberAtThePeer) {
  Side a, b;
  QpAddress address = a.qp.address();
  if (wrong) address.number += 1000;
  b.qp.connect(address);
  a.qp.connect(b.qp.address(), settings_for(wrong));
  expect_status(a, write_to(a, b.buffer.remote()), wrong, IBV_WC_RETRY_EXC_ERR);
  if (wrong) expect_told({"has dest_qp_num " + hex(address.number), "miss " + name_of(a.qp)});
}

MISTAKE(Mistake, APsnThatIsAhead) {
  Side a, b;
  b.qp.connect({a.device.address(), a.qp.number(), 0x100});
  a.qp.first_psn = wrong ? 0x200 : 0x100;
  a.qp.connect(b.qp.address(), settings_for(wrong));
  expect_status(a, write_to(a, b.buffer.remote()), wrong, IBV_WC_RETRY_EXC_ERR);
  if (wrong) expect_told({"sq_psn 0x200", "rq_psn 0x100"});
}

MISTAKE(Mistake, APsnThatIsOneBehindLosesAMessageInSilence) {
  Side a, b;
  b.qp.connect({a.device.address(), a.qp.number(), 0x100});
  a.qp.first_psn = wrong ? 0xff : 0x100;
  a.qp.connect(b.qp.address());
  ASSERT_EQ(a.qp.execute(write_to(a, b.buffer.remote())), IBV_WC_SUCCESS);
  if (wrong) expect_told({"sq_psn 0xff", "rq_psn 0x100", "as duplicates"});
}

MISTAKE(Mistake, NoReceiveForAWriteWithImmediate) {
  const Pair pair(any_port(), {}, {.rnr_retries = 2});
  Request request = write_to(pair.a, pair.b.buffer.remote());
  request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  for (int left = wrong ? 1 : 2; left != 0; --left) pair.b.qp.receive({});
  ASSERT_EQ(pair.a.qp.execute(request), IBV_WC_SUCCESS);
  expect_status(pair.a, request, wrong, IBV_WC_RNR_RETRY_EXC_ERR);
  if (!wrong) return;
  expect_told({"IBV_WC_RNR_RETRY_EXC_ERR", name_of(pair.b.qp), "1 posted, 1 consumed",
               "with immediate consumes a receive", "rnr_retry is 2", "had waited "});
}

// Keys and ranges.

MISTAKE(Mistake, AStaleRkeyIsToldAtBothEnds) {
  Peer peer;
  Side side;
  peer.connect(side.qp);
  const Remote where = peer.remote();
  peer.run([wrong](Side& there) {
    start_transcript();
    if (wrong) there.buffer.region.reset();
  });
  expect_status(side, write_to(side, where), wrong, IBV_WC_REM_ACCESS_ERR);
  if (!wrong) return peer.run([](Side&) { EXPECT_EQ(transcript(), ""); });
  expect_told({"softhca: RDMA write (wr_id 7) on " + name_of(side.qp) +
                   " completed with IBV_WC_REM_ACCESS_ERR\n  rkey " + hex(where.key) +
                   " named a region of " + process_name(peer.process().pid()) + ", deregistered ",
               "s earlier\n"});
  EXPECT_EQ(times_told(), 1);
  peer.run([sender = ::getpid()](Side& there) {
    expect_told(
        {name_of(there.qp), "IBV_EVENT_QP_ACCESS_ERR", "deregistered", process_name(sender)});
  });
}

MISTAKE(Mistake, AByteSwappedRkey) {
  const Pair pair;
  // Some keys read the same both ways, or as their neighbour.
  std::vector<Owned<ibv_mr>> regions;
  Remote where = pair.b.buffer.remote();
  while (__builtin_bswap32(where.key) < 0x80000) {
    where = remote_of(*regions.emplace_back(pair.b.device.register_memory(pair.b.buffer.bytes())));
  }
  const std::uint32_t key = where.key;
  if (wrong) where.key = __builtin_bswap32(key);
  expect_status(pair.a, write_to(pair.a, where), wrong, IBV_WC_REM_ACCESS_ERR);
  if (wrong) expect_told({"rkey " + hex(where.key), "byte-swapped it is " + hex(key), "htonl"});
}

/// Two regions of a byte each, of which either's rkey is the other's byte-swapped.
std::pair<Owned<ibv_mr>, Owned<ibv_mr>> mirrored_regions(const Side& side) {
  std::map<std::uint32_t, Owned<ibv_mr>> regions;
  for (std::size_t offset = 0; offset < 8192; ++offset) {
    auto region = side.device.register_memory(side.buffer.bytes(offset, 1));
    const auto mirror = regions.find(__builtin_bswap32(region->rkey));
    if (mirror != regions.end()) return {std::move(region), std::move(mirror->second)};
    const std::uint32_t key = region->rkey;
    regions.emplace(key, std::move(region));
  }
  give_up("no two keys mirror each other");
}

TEST(Mistake, AByteSwappedRkeyThatIsAnotherOfNowOrOfOld) {
  if (!in_own_fabric({"--adapter", "mlx4"})) return;
  in_child([] {
    Pair pair;
    auto [meant, other] = mirrored_regions(pair.b);
    const Remote where{remote_of(*meant).address, other->rkey};
    for (int round = 0; round < 2; ++round, other.reset()) {
      QueuePair sender(pair.a.device), target(pair.b.device);
      connect(sender, target);
      start_transcript();
      Request request = write_to(pair.a, where, 1);
      // Messages that differ only in numbers would collapse.
      if (round == 1) request.opcode = IBV_WR_RDMA_READ;
      ASSERT_EQ(sender.execute(request), IBV_WC_REM_ACCESS_ERR);
      expect_told({"byte-swapped it is " + hex(meant->rkey)});
    }
  });
}

MISTAKE(Mistake, AnRkeyOfAnotherDomain) {
  const Pair pair;
  const Device other;
  const auto region = (wrong ? other : pair.b.device).register_memory(pair.b.buffer.bytes());
  expect_status(pair.a, write_to(pair.a, remote_of(*region)), wrong, IBV_WC_REM_ACCESS_ERR);
  if (!wrong) return;
  expect_told({"rkey " + hex(region->rkey), "another protection domain",
               "rkey " + hex(pair.b.buffer.region->rkey) + " does cover"});
}

MISTAKE(Mistake, AWrongLkey) {
  const Pair pair;
  const Buffer other(pair.a.device, page);
  Request request = write_to(pair.a, pair.b.buffer.remote(), 100);
  if (wrong) request.local[0].lkey = other.region->lkey;
  expect_status(pair.a, request, wrong, IBV_WC_LOC_PROT_ERR);
  if (!wrong) return;
  expect_told({"IBV_WC_LOC_PROT_ERR", "100 bytes at [" + hex(request.local[0].addr),
               to_string(page) + " bytes at [" + hex(other.remote().address),
               "lkey " + hex(pair.a.buffer.region->lkey) + " does cover"});
}

MISTAKE(Mistake, AReceiveOutsideItsRegion) {
  const Pair pair;
  pair.b.qp.receive({pair.b.buffer.segment(Side::buffer_size - (wrong ? 60 : 64), 64)}, 5);
  pair.a.qp.post(send_of(pair.a, 64));
  ASSERT_EQ(pair.b.qp.received().status, wrong ? IBV_WC_LOC_PROT_ERR : IBV_WC_SUCCESS);
  if (wrong) expect_told({"receive (wr_id 5) on " + name_of(pair.b.qp), "4 bytes past its end"});
}

MISTAKE(Mistake, ARegionWithoutTheAccessFlag) {
  const Pair pair;
  const Buffer target(pair.b.device, page, wrong ? unsigned{IBV_ACCESS_LOCAL_WRITE} : full_access);
  expect_status(pair.a, write_to(pair.a, target.remote()), wrong, IBV_WC_REM_ACCESS_ERR);
  if (!wrong) return;
  expect_told(
      {"the region with rkey " + hex(target.region->rkey), "lacks IBV_ACCESS_REMOTE_WRITE"});
}

MISTAKE(Mistake, AQpWithoutTheAccessFlag) {
  const Pair pair(any_port(), {},
                  {.access = wrong ? unsigned{IBV_ACCESS_REMOTE_READ} : full_access});
  expect_status(pair.a, write_to(pair.a, pair.b.buffer.remote()), wrong, IBV_WC_REM_INV_REQ_ERR);
  if (wrong)
    expect_told({name_of(pair.b.qp), "lacks IBV_ACCESS_REMOTE_WRITE in its qp_access_flags"});
}

MISTAKE(Mistake, ARemoteRangeThatOverruns) {
  const Pair pair;
  const Remote where = pair.b.buffer.remote(Side::buffer_size - (wrong ? 76 : 100));
  expect_status(pair.a, write_to(pair.a, where, 100), wrong, IBV_WC_REM_ACCESS_ERR);
  if (wrong) expect_told({"100 bytes at [" + hex(where.address), "24 bytes past its end"});
}

MISTAKE(Mistake, ARemoteAddressCutTo32Bits) {
  const Pair pair;
  const Remote where = pair.b.buffer.remote(16);
  // Low bits that could also be an offset are told as one.
  const std::uint64_t cut = static_cast<std::uint32_t>(where.address);
  expect_status(pair.a, write_to(pair.a, wrong ? Remote{cut, where.key} : where), wrong,
                IBV_WC_REM_ACCESS_ERR);
  if (wrong)
    expect_told({cut < Side::buffer_size ? "an offset" : hex(where.address) + " cut to 32 bits"});
}

MISTAKE(Mistake, AnOffsetForARemoteAddress) {
  const Pair pair;
  const Remote where = pair.b.buffer.remote(0x40);
  expect_status(pair.a, write_to(pair.a, wrong ? Remote{0x40, where.key} : where), wrong,
                IBV_WC_REM_ACCESS_ERR);
  if (wrong) expect_told({"0x40 looks like an offset", hex(where.address)});
}

// Flushes.

MISTAKE(Mistake, AFlushThatIsPolledBeforeItsCause) {
  const Pair pair;
  for (std::uint64_t id = 20; id < 30; ++id) pair.a.qp.receive({pair.a.buffer.segment(0, 8)}, id);
  Request request = write_to(pair.a, pair.b.buffer.remote());
  if (wrong) request.local[0].lkey = 0;
  pair.a.qp.post(request);
  if (!wrong) pair.a.qp.move_to(IBV_QPS_ERR);
  for (int left = 10; left != 0; --left)
    ASSERT_EQ(pair.a.qp.received().status, IBV_WC_WR_FLUSH_ERR);
  pair.a.qp.sent();
  if (!wrong) return;
  expect_told({"(wr_id 20) on " + name_of(pair.a.qp) + " completed with IBV_WC_WR_FLUSH_ERR",
               "first error on that QP: RDMA write completed with IBV_WC_LOC_PROT_ERR",
               "lkey 0x0"});
  EXPECT_EQ(times_told(), 1);
}

MISTAKE(Mistake, ASendAfterDisconnectingButNotAMarker) {
  const cm::Channel server, client;
  const cm::Id listener = server.listen();
  const cm::Id id = client.dial(cm::loopback(listener));
  const cm::Id accepted = server.take_request();
  must(cm::accept(accepted));
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  const Mapping memory(page);
  const auto region =
      own(ibv_reg_mr(id->pd, memory.data(), page, unsigned{IBV_ACCESS_LOCAL_WRITE}));
  must(rdma_disconnect(id.get()));
  ibv_sge segment = segment_of(*region, 0, 8);
  ibv_send_wr request{.wr_id = 3, .sg_list = &segment, .num_sge = wrong, .opcode = IBV_WR_SEND};
  ibv_send_wr* refused = nullptr;
  must(ibv_post_send(id->qp, &request, &refused));
  ASSERT_EQ(next_completion(id->send_cq).status, IBV_WC_WR_FLUSH_ERR);
  if (wrong) expect_told({"send (wr_id 3)", "IBV_WC_WR_FLUSH_ERR", "called rdma_disconnect"});
}

// Sizes, depths and rules.

MISTAKE(Mistake, AReceiveThatIsTooSmall) {
  const Pair pair;
  pair.b.qp.receive({pair.b.buffer.segment(0, wrong ? 100 : 300)}, 5);
  expect_status(pair.a, send_of(pair.a, 300), wrong, IBV_WC_REM_INV_REQ_ERR);
  if (wrong) expect_told({"send (wr_id 7)", "has 100 bytes, and the message needs 300"});
  ASSERT_EQ(pair.b.qp.received().status, wrong ? IBV_WC_LOC_LEN_ERR : IBV_WC_SUCCESS);
  if (wrong)
    expect_told(
        {"receive (wr_id 5) on " + name_of(pair.b.qp) + " completed with IBV_WC_LOC_LEN_ERR"});
}

MISTAKE_IF(offers(IBV_QPT_UD), Mistake, AUdReceiveWithoutRoomForTheGrh) {
  const Pair pair(any_port(), {.type = IBV_QPT_UD});
  pair.b.qp.receive({pair.b.buffer.segment(0, wrong ? 100 : 140)});
  pair.a.qp.post(send_of(pair.a, 100));
  ASSERT_EQ(pair.b.qp.received().status, wrong ? IBV_WC_LOC_LEN_ERR : IBV_WC_SUCCESS);
  if (wrong) expect_told({"has 100 bytes, and the message needs 140", "40 bytes for the GRH"});
}

MISTAKE(Mistake, PathMtusThatDiffer) {
  Side a, b;
  a.qp.connect(b.qp.address(), {.mtu = IBV_MTU_1024});
  b.qp.connect(a.qp.address(), {.mtu = wrong ? IBV_MTU_256 : IBV_MTU_1024});
  ASSERT_EQ(a.qp.execute(write_to(a, b.buffer.remote(), 256)), IBV_WC_SUCCESS);
  expect_status(a, write_to(a, b.buffer.remote(), 3000), wrong, IBV_WC_REM_INV_REQ_ERR);
  if (wrong) expect_told({"the path MTUs differ", "has path_mtu 1024", "has path_mtu 256"});
}

MISTAKE(Mistake, AReadDepthOfZero) {
  const Pair pair(any_port(), {}, {.responder_depth = static_cast<std::uint8_t>(wrong ? 0 : 4)});
  Request request = write_to(pair.a, pair.b.buffer.remote());
  request.opcode = IBV_WR_RDMA_READ;
  expect_status(pair.a, request, wrong, IBV_WC_REM_INV_REQ_ERR);
  if (wrong) expect_told({"RDMA read", "max_dest_rd_atomic 0", "max_rd_atomic, which is 4"});
}

MISTAKE(Mistake, AnUnalignedAtomic) {
  const Pair pair;
  Request request = write_to(pair.a, pair.b.buffer.remote(wrong ? 4 : 8));
  request.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
  if (pair.a.qp.try_post(request) == 0) pair.a.qp.sent();
  if (wrong)
    expect_told({"wr_id 7", "remote_addr " + hex(request.remote.address), "multiple of 8"});
}

MISTAKE_IF(offers(IBV_QPT_UC), Mistake, AReadOnUc) {
  const Pair pair(any_port(), {.type = wrong ? IBV_QPT_UC : IBV_QPT_RC});
  Request request = write_to(pair.a, pair.b.buffer.remote());
  request.opcode = IBV_WR_RDMA_READ;
  expect_status(pair.a, request, wrong, IBV_WC_LOC_QP_OP_ERR);
  if (wrong) expect_told({"UC QPs do not have IBV_WR_RDMA_READ"});
}

MISTAKE(Mistake, ACqThatIsTooSmall) {
  const Device device;
  const Buffer buffer(device, page);
  const auto cq = device.create_cq(wrong ? 3 : 256);
  QueuePair qp(device, {.capacity = {256, 1, 1, 1, 0}, .send_cq = cq.get()});
  qp.connect(qp.address());
  for (int left = 200; left != 0; --left) {
    static_cast<void>(qp.try_post({IBV_WR_RDMA_WRITE, {buffer.segment(0, 8)}, buffer.remote(8)}));
  }
  if (!wrong) return;
  expect_told({"overran, with IBV_EVENT_CQ_ERR", "it holds " + to_string(cq->cqe) + " completions",
               "the send queue of " + name_of(qp)});
  EXPECT_EQ(times_told(), 1);
}

MISTAKE_IF(is_model(Device(), "mlx4") || is_model(Device(), "rxe"), Mistake,
           AnErrorOnAnExtendedCq) {
  const Device device;
  const Buffer buffer(device, page);
  ibv_cq_init_attr_ex shape{.cqe = 16};
  ibv_cq_ex* extended = ibv_create_cq_ex(device.context(), &shape);
  const auto cq = own(ibv_cq_ex_to_cq(extended));
  QueuePair qp(device, {.send_cq = cq.get()});
  qp.connect(qp.address());
  qp.post({IBV_WR_RDMA_WRITE, {buffer.segment(wrong ? page - 4 : 0, 8)}, buffer.remote(8)});
  ibv_poll_cq_attr how{};
  ASSERT_TRUE(eventually([&] { return ibv_start_poll(extended, &how) == 0; }));
  if (wrong) expect_told({"IBV_WC_LOC_PROT_ERR", "4 bytes past its end"});
  ibv_end_poll(extended);
}

// Drops.

MISTAKE_IF(offers(IBV_QPT_UD), Mistake, AWrongQkey) {
  Pair pair(any_port(), {.type = IBV_QPT_UD});
  pair.b.qp.receive({pair.b.buffer.segment(0, 64)});
  pair.a.qp.aim(pair.a.device.path_to(pair.b.device.address()), pair.b.qp.number(),
                wrong ? 0x1234 : default_qkey);
  ASSERT_EQ(pair.a.qp.execute(send_of(pair.a)), IBV_WC_SUCCESS);
  if (!wrong) return;
  expect_told({"UD send of 8 bytes from " + name_of(pair.a.qp) + " to " + name_of(pair.b.qp) +
                   " was dropped",
               "Q_Key 0x1234", "has qkey " + hex(default_qkey)});
}

MISTAKE_IF(has_infiniband(), Mistake, AWrongPkey) {
  Pair pair(ports_of(Link::infiniband).front(), {.type = IBV_QPT_UD});
  pair.b.qp.move_to(IBV_QPS_RESET);
  QpChange change = pair.b.qp.to_init();
  change.attributes.pkey_index = wrong;
  must(pair.b.qp.modify(change));
  must(pair.b.qp.modify(pair.b.qp.to_rtr({})));
  pair.b.qp.receive({pair.b.buffer.segment(0, 64)});
  ASSERT_EQ(pair.a.qp.execute(send_of(pair.a)), IBV_WC_SUCCESS);
  if (wrong) expect_told({"was dropped", "P_Key 0xffff", "has P_Key 0x0, at pkey_index 1"});
}

MISTAKE_IF(offers(IBV_QPT_UD), Mistake, ADatagramAboveTheMtu) {
  const Pair pair(any_port(), {.type = IBV_QPT_UD});
  pair.b.qp.receive({pair.b.buffer.segment(0, 8192)});
  expect_status(pair.a, send_of(pair.a, wrong ? 5000 : 256), wrong, IBV_WC_LOC_LEN_ERR);
  if (wrong) expect_told({"has 5000 bytes", "at most the MTU"});
}

MISTAKE_IF(offers(IBV_QPT_UD), Mistake, DatagramsWithoutReceivesAreToldOnceAtBothEnds) {
  const QpShape shape{.type = IBV_QPT_UD};
  Peer peer(any_port(), shape);
  Side side(any_port(), shape);
  peer.connect(side.qp);
  peer.run([](Side&) { start_transcript(); });
  for (int left = 50; left != 0; --left) {
    if (!wrong) peer.receive(0, 64);
    ASSERT_EQ(side.qp.execute(send_of(side)), IBV_WC_SUCCESS);
  }
  if (wrong) expect_told({"was dropped", "had no receive posted: 0 posted, 0 consumed"});
  EXPECT_EQ(times_told(), wrong);
  EXPECT_EQ(peer.run([](Side&) { return times_told(); }), wrong);
}

MISTAKE_IF(offers(IBV_QPT_UC), Mistake, AUcWriteWithAWrongKey) {
  const Pair pair(any_port(), {.type = IBV_QPT_UC});
  Remote where = pair.b.buffer.remote();
  if (wrong) where.key = 0;
  ASSERT_EQ(pair.a.qp.execute(write_to(pair.a, where)), IBV_WC_SUCCESS);
  if (wrong) expect_told({"UC RDMA write of 8 bytes", "was dropped", "rkey 0x0"});
}

}  // namespace
}  // namespace programs
