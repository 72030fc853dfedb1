// DC through mlx5dv: an initiator that changes targets, and a target that many initiators share.
#include "programs/support/direct.hpp"
#include "programs/support/transcript.hpp"

namespace programs::dc_test {
namespace {

using Dc = Mlx5Test;

constexpr std::uint64_t dc_key = 0x1122334455667788;

Owned<ibv_qp> create(const Device& device, ibv_qp_init_attr_ex wanted, mlx5dv_dc_init_attr dc) {
  wanted.qp_type = IBV_QPT_DRIVER;
  wanted.comp_mask |= IBV_QP_INIT_ATTR_PD;
  wanted.pd = device.pd();
  mlx5dv_qp_init_attr direct{.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr = dc};
  return own(mlx5dv_create_qp(device.context(), &wanted, &direct));
}

void move(ibv_qp* qp, const Device& device, ibv_qp_state state, int mask) {
  // As UCX gives it: with no destination.
  ibv_qp_attr change{.qp_state = state,
                     .path_mtu = IBV_MTU_1024,
                     .qp_access_flags = full_access,
                     .ah_attr = {.is_global = device.link() == Link::roce, .port_num = 1},
                     .max_rd_atomic = 4,
                     .min_rnr_timer = 1,
                     .port_num = 1,
                     .timeout = 12,
                     .retry_cnt = 7,
                     .rnr_retry = 7};
  must(ibv_modify_qp(qp, &change, IBV_QP_STATE | mask));
}

struct Target {
  explicit Target(std::size_t size = 64 * KiB) : buffer(device, size) {
    qp = create(device, {.send_cq = cq.get(), .recv_cq = cq.get(), .srq = srq.get()},
                {.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = dc_key});
    move(qp.get(), device, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    move(qp.get(), device, IBV_QPS_RTR, IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU);
  }

  void receive(std::size_t offset, std::size_t length) const {
    ibv_sge segment = buffer.segment(offset, length);
    ibv_recv_wr request{.wr_id = offset, .sg_list = &segment, .num_sge = 1}, *bad = nullptr;
    must(ibv_post_srq_recv(srq.get(), &request, &bad));
  }

  Device device;
  Buffer buffer;
  Owned<ibv_cq> cq = device.create_cq();
  Owned<ibv_srq> srq = device.create_srq();
  Owned<ibv_qp> qp;
};

struct Initiator {
  explicit Initiator(std::size_t size = 64 * KiB) : buffer(device, size) {
    qp = create(device,
                {.send_cq = cq.get(),
                 .recv_cq = cq.get(),
                 .cap = {.max_send_wr = 64, .max_send_sge = 1},
                 .comp_mask = IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                 .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE |
                                   IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD},
                {.dc_type = MLX5DV_DCTYPE_DCI});
    start();
  }

  void start() const {
    move(qp.get(), device, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT);
    move(qp.get(), device, IBV_QPS_RTR, IBV_QP_PATH_MTU | IBV_QP_AV);
    move(qp.get(), device, IBV_QPS_RTS,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
             IBV_QP_MAX_QP_RD_ATOMIC);
  }

  /// The same offset is used at both ends. An atomic adds 1.
  void post(ibv_wr_opcode opcode, const Target& to, std::size_t offset, std::size_t length,
            std::uint64_t key = dc_key) const {
    ibv_qp_ex* calls = ibv_qp_to_qp_ex(qp.get());
    const Remote there = to.buffer.remote(offset);
    const ibv_sge here = buffer.segment(offset, length);
    ibv_wr_start(calls);
    calls->wr_id = offset;
    calls->wr_flags = IBV_SEND_SIGNALED;
    switch (opcode) {
      case IBV_WR_SEND: ibv_wr_send(calls); break;
      case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(calls, there.key, there.address); break;
      case IBV_WR_RDMA_READ: ibv_wr_rdma_read(calls, there.key, there.address); break;
      default: ibv_wr_atomic_fetch_add(calls, there.key, there.address, 1);
    }
    mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(calls), path.get(), to.qp->qp_num, key);
    ibv_wr_set_sge(calls, here.lkey, here.addr, here.length);
    must(ibv_wr_complete(calls));
  }

  Device device;
  Buffer buffer;
  Owned<ibv_ah> path = device.create_ah(device.path_to(device.address()));
  Owned<ibv_cq> cq = device.create_cq();
  Owned<ibv_qp> qp;
};

/// Three initiators send long messages and atomics to two targets in turn, all at once.
void expect_each_request_once(std::size_t length) {
  constexpr std::size_t rounds = 4, counter = 0;
  const std::size_t size = (1 + 3 * rounds) * length;
  const std::array<Target, 2> targets{Target(size), Target(size)};
  const std::array<Initiator, 3> initiators{Initiator(size), Initiator(size), Initiator(size)};
  for (std::size_t message = 1; message <= 3 * rounds; ++message) {
    targets[message % 2].receive(message * length, length);
  }
  for (std::size_t message = 1; message <= 3 * rounds; ++message) {
    const Initiator& from = initiators[message % 3];
    fill(from.buffer.bytes(message * length, length), from.qp->qp_num);
    from.post(IBV_WR_SEND, targets[message % 2], message * length, length);
    from.post(IBV_WR_ATOMIC_FETCH_AND_ADD, targets[0], counter, 8);
  }
  for (std::size_t message = 1; message <= 3 * rounds; ++message) {
    expect_completion(initiators[message % 3].cq.get(), message * length);
    expect_completion(initiators[message % 3].cq.get(), counter);
    const Target& to = targets[message % 2];
    const ibv_wc arrival = expect_completion(to.cq.get(), message * length);
    EXPECT_EQ(arrival.byte_len, length);
    EXPECT_EQ(arrival.qp_num, to.qp->qp_num);
    EXPECT_TRUE(holds(to.buffer.bytes(message * length, length), arrival.src_qp));
  }
  for (const Target& target : targets) EXPECT_TRUE(stays_empty(target.cq.get()));
  EXPECT_EQ(targets[0].buffer.word(counter), 3 * rounds);
}

TEST_F(Dc, AnInitiatorWritesAndReadsAtEachOfItsTargetsInOrder) {
  const Initiator from;
  const std::array<Target, 3> targets;
  for (std::size_t turn = 0; turn < 6; ++turn) {
    const Target& to = targets[turn % 3];
    fill(from.buffer.bytes(0, 5000), turn);
    fill(to.buffer.bytes(8 * KiB, 3000), turn + 10);
    from.post(IBV_WR_RDMA_WRITE, to, 0, 5000);
    from.post(IBV_WR_RDMA_READ, to, 8 * KiB, 3000);
    expect_completion(from.cq.get(), 0);
    expect_completion(from.cq.get(), 8 * KiB);
    EXPECT_TRUE(holds(to.buffer.bytes(0, 5000), turn));
    EXPECT_TRUE(holds(from.buffer.bytes(8 * KiB, 3000), turn + 10));
  }
  EXPECT_FALSE(targets[0].device.has_event());
}

TEST_F(Dc, ARequestWaitsBehindOneThatAnotherTargetHasNoReceiveFor) {
  const Initiator from;
  const Target slow, quick;
  fill(from.buffer.bytes(), 1);
  from.post(IBV_WR_SEND, slow, 0, 100);
  from.post(IBV_WR_RDMA_WRITE, quick, 200, 100);
  EXPECT_TRUE(stays_empty(from.cq.get()));
  slow.receive(0, 100);
  expect_completion(from.cq.get(), 0);
  expect_completion(from.cq.get(), 200);
  expect_completion(slow.cq.get(), 0);
  EXPECT_TRUE(slow.buffer.holds_only(0, 100, 1));
  EXPECT_TRUE(holds(quick.buffer.bytes(200, 100), 1, 200));
}

TEST_F(Dc, ManyInitiatorsShareATarget) { expect_each_request_once(20 * KiB); }

TEST_F(Dc, EachRequestHappensOnceUnderLossDelayAndDuplication) {
  if (!in_own_fabric({"--adapter", "mlx5", "--seed", "1", "--fault", "drop=2%", "--fault",
                      "duplicate=5%", "--fault", "delay=200us"})) {
    return;
  }
  expect_each_request_once(20 * KiB);
}

TEST_F(Dc, AnInitiatorsErrorIsExplainedAndLeavesTheTargetToTheOthers) {
  in_child([] {
    start_transcript();
    const Initiator from;
    const Target to(page);
    fill(from.buffer.bytes(), 1);
    from.post(IBV_WR_RDMA_WRITE, to, 0, 8, dc_key + 1);
    expect_completion(from.cq.get(), 0, IBV_WC_REM_ACCESS_ERR);
    expect_told({"DC key " + hex(dc_key + 1)});
    const auto restart = [&] {
      move(from.qp.get(), from.device, IBV_QPS_RESET, 0);
      from.start();
    };

    restart();
    from.post(IBV_WR_RDMA_WRITE, to, 0, page + 1);
    expect_completion(from.cq.get(), 0, IBV_WC_REM_ACCESS_ERR);
    EXPECT_TRUE(is_zero(to.buffer.bytes()));

    restart();
    to.receive(0, 8);
    from.post(IBV_WR_SEND, to, 0, 9);
    expect_completion(from.cq.get(), 0, IBV_WC_REM_INV_REQ_ERR);
    expect_completion(to.cq.get(), 0, IBV_WC_LOC_LEN_ERR);

    restart();
    to.receive(0, 100);
    from.post(IBV_WR_SEND, to, 0, 100);
    expect_completion(from.cq.get(), 0);
    expect_completion(to.cq.get(), 0);
    EXPECT_TRUE(to.buffer.holds_only(0, 100, 1));
    EXPECT_FALSE(to.device.has_event());
  });
}

TEST_F(Dc, ATargetNeedsAnSrqAndNeverReachesRts) {
  const Target target;
  ibv_qp_attr change{.qp_state = IBV_QPS_RTS};
  EXPECT_EQ(ibv_modify_qp(target.qp.get(), &change, IBV_QP_STATE), EINVAL);
  ibv_qp_init_attr_ex wanted{.send_cq = target.cq.get(),
                             .recv_cq = target.cq.get(),
                             .qp_type = IBV_QPT_DRIVER,
                             .comp_mask = IBV_QP_INIT_ATTR_PD,
                             .pd = target.device.pd()};
  mlx5dv_qp_init_attr direct{.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
                             .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCT}};
  EXPECT_EQ(error_of(mlx5dv_create_qp(target.device.context(), &wanted, &direct)), EINVAL);
}

}  // namespace
}  // namespace programs::dc_test
