// Calls that fail: by the driver, by the provider, and by rdma_cm.
#include "programs/support/features.hpp"
#include "programs/support/rdma_cm.hpp"
#include "programs/support/transcript.hpp"

namespace programs {
namespace {

using std::to_string;

/// Soft-RoCE frees a send queue entry as soon as it is done with it.
bool frees_entries_by_polling() { return !is_model(Device(), "rxe"); }

int create_qp(const Device& device, ibv_cq* cq, ibv_qp_cap capacity) {
  ibv_qp_init_attr shape{.send_cq = cq, .recv_cq = cq, .cap = capacity, .qp_type = IBV_QPT_RC};
  return Owned<ibv_qp>(ibv_create_qp(device.pd(), &shape)) ? 0 : 1;
}

MISTAKE(Mistake, AMaskThatLacksABit) {
  Side side;
  must(side.qp.modify(side.qp.to_init()));
  QpChange change = side.qp.to_rtr(side.qp.address());
  if (wrong) change.mask &= ~IBV_QP_MIN_RNR_TIMER;
  ASSERT_EQ(side.qp.modify(change), wrong ? EINVAL : 0);
  if (!wrong) return;
  EXPECT_EQ(transcript(),
            "softhca: ibv_modify_qp(" + name_of(side.qp) + ", INIT -> RTR) failed with EINVAL\n" +
                "  an RC QP needs IBV_QP_MIN_RNR_TIMER for this step, and the mask lacks it\n");
}

MISTAKE(Mistake, AMaskThatAddsABit) {
  Side side;
  QpChange change = side.qp.to_init();
  if (wrong) change.mask |= IBV_QP_QKEY | IBV_QP_SQ_PSN;
  ASSERT_EQ(side.qp.modify(change), wrong ? EINVAL : 0);
  if (wrong) expect_told({"RESET -> INIT", "does not take IBV_QP_QKEY | IBV_QP_SQ_PSN"});
}

MISTAKE(Mistake, ASkippedState) {
  Side side;
  if (!wrong) must(side.qp.modify(side.qp.to_init()));
  ASSERT_EQ(side.qp.modify(side.qp.to_rtr(side.qp.address())), wrong ? EINVAL : 0);
  if (!wrong) return;
  expect_told({"RESET -> RTR",
               "INIT takes IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT"});
}

MISTAKE_IF(has_roce(), Mistake, AnEmptyGidIndex) {
  Side side(ports_of(Link::roce).front());
  must(side.qp.modify(side.qp.to_init()));
  QpChange change = side.qp.to_rtr(side.qp.address());
  if (wrong) change.attributes.ah_attr.grh.sgid_index = 127;
  ASSERT_EQ(side.qp.modify(change), wrong ? EINVAL : 0);
  if (!wrong) return;
  expect_told({"sgid_index is 127", "the GID table of " + side.device.port.device, "index 0: "});
  const std::string text = transcript();
  const std::size_t advice = text.rfind("sgid_index ", text.find(" would work"));
  change.attributes.ah_attr.grh.sgid_index =
      static_cast<std::uint8_t>(std::stoi(text.substr(advice + 11)));
  EXPECT_EQ(side.qp.modify(change), 0) << text;
}

MISTAKE_IF(has_roce(), Mistake, NoGrhOnRoce) {
  Side side(ports_of(Link::roce).front());
  must(side.qp.modify(side.qp.to_init()));
  QpChange change = side.qp.to_rtr(side.qp.address());
  change.attributes.ah_attr.is_global = !wrong;
  ASSERT_EQ(side.qp.modify(change), wrong ? EINVAL : 0);
  if (wrong) expect_told({"is_global is 0", "needs a GRH", "would work"});
}

MISTAKE_IF(has_roce() && !is_model(Device(ports_of(Link::roce).front()), "qedr"), Mistake,
           AnAddressHandleWithoutAGrh) {
  const Device device(ports_of(Link::roce).front());
  ibv_ah_attr path = device.path_to(device.address());
  path.is_global = !wrong;
  ASSERT_EQ(!Owned<ibv_ah>(ibv_create_ah(device.pd(), &path)), wrong);
  if (wrong) expect_told({"ibv_create_ah", "is_global is 0", "would work"});
}

MISTAKE(Mistake, ASendQueueAboveTheLimit) {
  const Device device;
  const auto depth = static_cast<std::uint32_t>(wrong ? device.limits.max_qp_wr + 1 : 64);
  ASSERT_EQ(create_qp(device, device.create_cq().get(), {depth, 1, 1, 1, 0}), wrong);
  if (!wrong) return;
  expect_told({"ibv_create_qp", "max_send_wr is " + to_string(depth),
               "the limit is " + to_string(device.limits.max_qp_wr)});
}

MISTAKE(Mistake, AFirstCqAboveTheLimit) {
  const Device device;
  // libmlx5 leaves the limit to the driver, and hands it a power of two, less one.
  const int excess = is_model(device, "mlx5") ? device.limits.max_cqe + 1 : 2;
  const int entries = wrong ? device.limits.max_cqe + excess : 64;
  ASSERT_EQ(!Owned<ibv_cq>(ibv_create_cq(device.context(), entries, nullptr, nullptr, 0)), wrong);
  if (!wrong) return;
  expect_told({"ibv_create_cq", " is " + to_string(entries),
               "the limit is " + to_string(device.limits.max_cqe)});
}

MISTAKE(Mistake, AnInlineSizeAboveTheLimitButNotASearchForIt) {
  const Device device;
  const auto cq = device.create_cq();
  std::uint32_t size = wrong ? 4096 : 2;
  while (create_qp(device, cq.get(), {1, 1, 1, 1, size}) == 0) size *= 2;
  if (wrong) expect_told({"max_inline_data is 4096", "the limit is "});
}

MISTAKE(Mistake, AReadDepthAboveTheLimit) {
  Side side;
  const int limit = side.device.limits.max_qp_rd_atom;
  must(side.qp.modify(side.qp.to_init()));
  const QpSettings settings{.responder_depth = static_cast<std::uint8_t>(limit + wrong)};
  ASSERT_EQ(side.qp.modify(side.qp.to_rtr(side.qp.address(), settings)), wrong ? EINVAL : 0);
  if (!wrong) return;
  expect_told(
      {"max_dest_rd_atomic is " + to_string(limit + 1), "the limit is " + to_string(limit)});
}

MISTAKE(Mistake, RemoteWriteWithoutLocalWrite) {
  const Device device;
  const Mapping memory(page);
  const unsigned access = IBV_ACCESS_REMOTE_WRITE | (wrong ? 0 : IBV_ACCESS_LOCAL_WRITE);
  ASSERT_EQ(error_of(ibv_reg_mr(device.pd(), memory.data(), page, access)), wrong ? EINVAL : 0);
  if (wrong) expect_told({"ibv_reg_mr", "IBV_ACCESS_REMOTE_WRITE needs IBV_ACCESS_LOCAL_WRITE"});
}

/// Posts three queues' worth of writes, and gives how many were taken.
std::uint32_t fill_send_queue(const Pair& pair, std::uint32_t signal_every, bool polls) {
  std::uint32_t posted = 0;
  for (; posted < 3 * pair.a.qp.capacity.max_send_wr; ++posted) {
    const bool signaled = signal_every != 0 && posted % signal_every == 0;
    if (pair.a.qp.try_post({IBV_WR_RDMA_WRITE,
                            {pair.a.buffer.segment(0, 8)},
                            pair.b.buffer.remote(),
                            signaled ? unsigned{IBV_SEND_SIGNALED} : 0,
                            posted}) != 0) {
      break;
    }
    if (signaled && polls) pair.a.qp.sent();
  }
  return posted;
}

MISTAKE_IF(frees_entries_by_polling(), Mistake, ASendQueueThatIsNeverSignaled) {
  const Pair pair;
  const std::string posted = to_string(fill_send_queue(pair, wrong ? 0 : 8, true));
  if (!wrong) return;
  expect_told({"ibv_post_send(" + name_of(pair.a.qp) + ", wr_id " + posted + ") failed",
               "it holds " + posted + " requests", "the last " + posted + " were unsignaled",
               "has 0 completions", "IBV_SEND_SIGNALED"});
}

MISTAKE_IF(frees_entries_by_polling(), Mistake, ASendQueueThatIsNeverPolled) {
  const Pair pair;
  const std::uint32_t posted = fill_send_queue(pair, 8, !wrong);
  if (!wrong) return;
  expect_told({"the send queue is full",
               "the last " + to_string((posted - 1) % 8) + " were unsignaled",
               "has " + to_string((posted + 7) / 8) + " completions to be polled", "ibv_poll_cq"});
}

MISTAKE(Mistake, AFullReceiveQueue) {
  const Pair pair;
  for (std::uint32_t left = wrong ? 1000 : pair.a.qp.capacity.max_recv_wr; left != 0; --left) {
    static_cast<void>(pair.a.qp.try_receive({pair.a.buffer.segment(0, 8)}));
  }
  if (wrong) expect_told({"ibv_post_recv(" + name_of(pair.a.qp), "the receive queue is full"});
  EXPECT_EQ(times_told(), wrong);
}

MISTAKE(Mistake, AFullSharedReceiveQueue) {
  const Device device;
  const Buffer buffer(device, page);
  const auto srq = device.create_srq(15);
  const QueuePair qp(device, {.srq = srq.get()});
  for (int left = wrong ? 100 : 15; left != 0; --left) {
    static_cast<void>(qp.try_receive({buffer.segment(0, 8)}));
  }
  if (wrong) expect_told({"ibv_post_srq_recv(SRQ ", "the SRQ is full: it holds 15 receives"});
}

MISTAKE(Mistake, TooManyGatherEntries) {
  const Pair pair;
  const std::uint32_t limit = pair.a.qp.capacity.max_send_sge;
  // libqedr takes more than were granted, and leaves a few too many to the adapter.
  const std::uint32_t count = wrong ? 40 : limit;
  const std::vector list(count, pair.a.buffer.segment(0, 1));
  ASSERT_EQ(pair.a.qp.try_post({IBV_WR_RDMA_WRITE, list, pair.b.buffer.remote(), 0, 9}) != 0,
            wrong);
  if (!wrong) return;
  expect_told({"wr_id 9", "num_sge is " + to_string(count), "max_send_sge is " + to_string(limit)});
}

MISTAKE(Mistake, TooMuchInlineData) {
  const Pair pair;
  const Request request{IBV_WR_RDMA_WRITE,
                        {pair.a.buffer.segment(0, wrong ? 2000 : 64)},
                        pair.b.buffer.remote(),
                        IBV_SEND_INLINE};
  ASSERT_EQ(pair.a.qp.try_post(request) != 0, wrong);
  if (!wrong) return;
  expect_told({"IBV_SEND_INLINE and 2000 bytes",
               "max_inline_data is " + to_string(pair.a.qp.query().cap.max_inline_data)});
}

MISTAKE(Mistake, AnOpcodeThatDoesNotExist) {
  const Pair pair;
  const Request request{wrong ? IBV_WR_DRIVER1 : IBV_WR_RDMA_WRITE,
                        {pair.a.buffer.segment(0, 8)},
                        pair.b.buffer.remote()};
  // Some providers take it, and leave it to the adapter.
  if (pair.a.qp.try_post(request) == 0) pair.a.qp.sent();
  if (wrong) expect_told({name_of(pair.a.qp), "opcode"});
}

MISTAKE(Mistake, ASendBeforeRts) {
  Side side;
  must(side.qp.modify(side.qp.to_init()));
  must(side.qp.modify(side.qp.to_rtr(side.qp.address())));
  if (!wrong) must(side.qp.modify(side.qp.to_rts()));
  static_cast<void>(
      side.qp.try_post({IBV_WR_RDMA_WRITE, {side.buffer.segment(0, 8)}, side.buffer.remote(8)}));
  if (wrong) expect_told({name_of(side.qp), " RTR", "RTS"});
}

MISTAKE_IF(is_model(Device(), "mlx5"), Mistake, ASendInErrWithoutHavingPassedRts) {
  Side side;
  wrong ? must(side.qp.modify(side.qp.to_init())) : side.qp.connect(side.qp.address());
  side.qp.move_to(IBV_QPS_ERR);
  EXPECT_EQ(side.qp.try_post({IBV_WR_RDMA_WRITE}), wrong ? ENOMEM : 0);
  if (wrong) expect_told({name_of(side.qp), "without passing RTS"});
}

MISTAKE(Mistake, DestroyingWhatIsInUse) {
  const Device device;
  const auto channel = own(ibv_create_comp_channel(device.context()));
  const auto cq = device.create_cq(16, channel.get());
  const Buffer buffer(device, page);
  const QueuePair qp(device, {.send_cq = cq.get()});
  if (!wrong) return;
  EXPECT_EQ(ibv_destroy_cq(cq.get()), EBUSY);
  expect_told({"ibv_destroy_cq(CQ 0x", "failed with EBUSY", "CQ is still used by " + name_of(qp)});
  EXPECT_EQ(ibv_dealloc_pd(device.pd()), EBUSY);
  expect_told(
      {"protection domain is still used by " + name_of(qp), "lkey " + hex(buffer.region->lkey)});
  EXPECT_EQ(ibv_destroy_comp_channel(channel.get()), EBUSY);
  expect_told({"ibv_destroy_comp_channel failed with EBUSY", "channel is still used by CQ 0x"});
}

MISTAKE(Mistake, TheSameOnManyQpsIsToldOnce) {
  const Device device;
  for (int round = 0; round < 20; ++round) {
    const QueuePair qp(device);
    QpChange change = qp.to_init();
    if (wrong) change.mask &= ~IBV_QP_PORT;
    ASSERT_EQ(qp.modify(change), wrong ? EINVAL : 0);
  }
  EXPECT_EQ(times_told(), wrong);
}

MISTAKE(Mistake, ConnectingWhereNobodyListens) {
  const cm::Channel server, client;
  const cm::Id listener = server.listen();
  const cm::Id unused = server.create();
  ASSERT_EQ(cm::bind_to(unused, cm::Address("0.0.0.0")), 0);
  const cm::Id id = client.dial(cm::loopback(wrong ? unused : listener));
  if (!wrong) return static_cast<void>(server.take_request());
  client.expect(RDMA_CM_EVENT_REJECTED, 8);
  expect_told({"rdma_connect(127.0.0.1:" + to_string(cm::port_of(unused)),
               "RDMA_CM_EVENT_REJECTED, status 8", "nobody in this fabric listens",
               ":" + to_string(cm::port_of(listener)) + " (", process_name(::getpid())});
}

MISTAKE(Mistake, BeingRejected) {
  const cm::Channel server, client;
  const cm::Id listener = server.listen();
  const cm::Id id = client.dial(cm::loopback(listener));
  const cm::Id request = server.take_request();
  must(wrong ? rdma_reject(request.get(), nullptr, 0) : cm::accept(request));
  client.expect(wrong ? RDMA_CM_EVENT_REJECTED : RDMA_CM_EVENT_ESTABLISHED, wrong ? 28 : 0);
  if (wrong) expect_told({"reason 28: the peer called rdma_reject", process_name(::getpid())});
}

MISTAKE(Mistake, AnAddressThatNoAdapterHas) {
  const cm::Channel channel;
  const cm::Address address(wrong ? "192.0.2.77" : "127.0.0.1");
  ASSERT_EQ(cm::bind_to(channel.create(), address), wrong ? EADDRNOTAVAIL : 0);
  const cm::Id id = channel.create();
  must(rdma_resolve_addr(id.get(), nullptr, address.get(), 2000));
  channel.expect(wrong ? RDMA_CM_EVENT_ADDR_ERROR : RDMA_CM_EVENT_ADDR_RESOLVED,
                 wrong ? -ENETUNREACH : 0);
  if (!wrong) return;
  expect_told({"rdma_bind_addr failed with EADDRNOTAVAIL",
               "192.0.2.77 is not an address of this machine", "RDMA_CM_EVENT_ADDR_ERROR",
               "ENETUNREACH", "192.0.2.77 is not an address of this fabric",
               "this machine's addresses: "});
}

}  // namespace
}  // namespace programs
