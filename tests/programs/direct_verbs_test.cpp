// Doorbells, polls and requests for notification that no hook hears.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <thread>

#include "programs/support/direct.hpp"
#include "programs/support/transcript.hpp"

namespace programs::direct_verbs_test {
namespace {

using Clock = std::chrono::steady_clock;
using DirectVerbs = Mlx5Test;

const std::vector<std::string> own_mlx5{"--adapter", "mlx5"};
/// Long enough for the daemon to fall asleep.
constexpr auto pause = 30ms;

/// The first end of a pair, driven by hand.
struct Driven : Pair {
  explicit Driven(const QpShape& shape = {}) : Pair(any_port(), shape) {}

  /// How long a write takes from its doorbell to its CQE.
  Clock::duration write(std::size_t seed) {
    fill(a.buffer.bytes(0, 100), seed);
    const auto start = Clock::now();
    const std::uint16_t index = qp.post(
        Wqe(MLX5_OPCODE_RDMA_WRITE).remote(b.buffer.remote()).pointer(a.buffer.segment(0, 100)));
    std::optional<mlx5_cqe64> cqe;
    while (!(cqe = sends.poll()) && Clock::now() < start + patience) std::this_thread::yield();
    const auto taken = Clock::now() - start;
    EXPECT_TRUE(cqe && opcode_of(*cqe) == MLX5_CQE_REQ && be16toh(cqe->wqe_counter) == index);
    EXPECT_TRUE(holds(b.buffer.bytes(0, 100), seed));
    return taken;
  }

  /// The best of some, since other programs take the cores too.
  Clock::duration write_after_pauses() {
    Clock::duration best = patience;
    for (std::size_t seed = 1; seed <= 10; ++seed) {
      std::this_thread::sleep_for(pause + seed * 1ms);
      best = std::min(best, write(seed));
    }
    return best;
  }

  DirectQp qp{a.qp.get()};
  DirectCq sends{a.qp->send_cq};
};

/// As Docker's default profile does.
void forbid_userfaultfd() {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog filter{rules.size(), rules.data()};
  must(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  must(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}

/// A child asks, since a process that has made one gets all its later regions faulted in.
bool has_userfaultfd() {
  const Child child([](const Pipe& parent) { parent.send(::syscall(SYS_userfaultfd, 1) >= 0); });
  return child.receive<bool>();
}

long times_woken(pid_t pid) {
  std::ifstream status("/proc/" + std::to_string(pid) + "/status");
  long count = 0;
  for (std::string word; status >> word && word != "voluntary_ctxt_switches:";) {
  }
  return status >> count, count;
}

TEST_F(DirectVerbs, EntriesOfEverySizeWrapAtTheRingsEndAndMixInlineDataWithPointers) {
  Driven pair({.capacity = {4, 4, 2, 1, 300}});
  DirectQp receiver(pair.b.qp.get());
  DirectCq receives(pair.b.qp->recv_cq);
  for (std::size_t header = 1; header < 300; header += 13) {
    fill(pair.a.buffer.bytes(0, header + 500), header);
    receiver.receive(pair.b.buffer.segment(0, page));
    const std::uint16_t index = pair.qp.post(Wqe(MLX5_OPCODE_SEND)
                                                 .inlined(pair.a.buffer.bytes(0, header))
                                                 .pointer(pair.a.buffer.segment(header, 500)));
    EXPECT_EQ(be16toh(pair.sends.next().wqe_counter), index);
    const mlx5_cqe64 arrival = receives.next();
    EXPECT_EQ(opcode_of(arrival), MLX5_CQE_RESP_SEND);
    EXPECT_EQ(be32toh(arrival.byte_cnt), header + 500);
    EXPECT_EQ(be16toh(arrival.wqe_counter), header / 13);
    ASSERT_TRUE(holds(pair.b.buffer.bytes(0, header + 500), header));
  }
}

MISTAKE_IF(any_port().device.starts_with("mlx5"), ADirectPost, WithKeyZeroIsNotTakenForInlineData) {
  Driven pair;
  pair.b.qp.receive({pair.b.buffer.segment(0, page)});
  ibv_sge keyless = pair.a.buffer.segment(0, 8);
  if (wrong) keyless.lkey = 0;
  pair.qp.post(Wqe(MLX5_OPCODE_SEND).inlined(pair.a.buffer.bytes(0, 4)).pointer(keyless));
  const mlx5_cqe64 cqe = pair.sends.next();
  EXPECT_EQ(opcode_of(cqe), wrong ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ);
  if (!wrong) return;
  EXPECT_EQ(syndrome_of(cqe), MLX5_CQE_SYNDROME_LOCAL_PROT_ERR);
  await_told({"IBV_WC_LOC_PROT_ERR", "lkey 0x0 names nothing", "does cover these bytes"});
}

TEST_F(DirectVerbs, AStatusFaultStrikesAPost) {
  if (!in_own_fabric({"--adapter", "mlx5", "--fault", "status=REM_OP_ERR,nth=2"})) return;
  Driven pair;
  pair.write(1);
  pair.qp.post(Wqe(MLX5_OPCODE_SEND));
  EXPECT_EQ(syndrome_of(pair.sends.next()), MLX5_CQE_SYNDROME_REMOTE_OP_ERR);
}

TEST_F(DirectVerbs, ANopCompletesAndInTheErrorStateItAndALateReceiveAreFlushed) {
  Driven pair;
  DirectCq receives(pair.a.qp->recv_cq);
  pair.qp.post(Wqe(MLX5_OPCODE_NOP));
  EXPECT_EQ(opcode_of(pair.sends.next()), MLX5_CQE_REQ);
  pair.a.qp.move_to(IBV_QPS_ERR);
  const std::uint16_t index = pair.qp.post(Wqe(MLX5_OPCODE_NOP));
  const mlx5_cqe64 flushed = pair.sends.next();
  EXPECT_EQ(opcode_of(flushed), MLX5_CQE_REQ_ERR);
  EXPECT_EQ(syndrome_of(flushed), MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
  EXPECT_EQ(be16toh(flushed.wqe_counter), index);
  pair.qp.receive(pair.a.buffer.segment(0, 8));
  EXPECT_EQ(opcode_of(receives.next()), MLX5_CQE_RESP_ERR);
}

TEST_F(DirectVerbs, AnUnknownOpcodeFailsOnlyItsQp) {
  Driven pair;
  pair.qp.post(Wqe(0x7e));
  EXPECT_EQ(syndrome_of(pair.sends.next()), MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR);
  EXPECT_EQ(pair.a.qp.state(), IBV_QPS_ERR);
  EXPECT_EQ(pair.b.qp.state(), IBV_QPS_RTS);
}

TEST_F(DirectVerbs, ACqThatIgnoresOverrunsNeedsNoIndexAndFiresOnlyForEntriesBeyondTheArming) {
  const Device device;
  const auto channel = own(ibv_create_comp_channel(device.context()));
  ibv_cq_init_attr_ex wanted{.cqe = 3,
                             .channel = channel.get(),
                             .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
                             .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN};
  const auto cq = own(ibv_cq_ex_to_cq(ibv_create_cq_ex(device.context(), &wanted)));
  QueuePair one(device, {.send_cq = cq.get()}), other(device);
  connect(one, other);
  DirectQp qp(one.get());
  DirectCq sends(cq.get());
  sends.reports_index = false;
  const auto take_event = [&] {
    ibv_cq* fired = nullptr;
    void* user = nullptr;
    ASSERT_TRUE(readable(channel->fd));
    must(ibv_get_cq_event(channel.get(), &fired, &user));
    ibv_ack_cq_events(fired, 1);
    ++sends.events;
  };

  // The first request of all is a zero.
  for (int lap = 0; lap < 6; ++lap) {
    sends.arm();
    EXPECT_FALSE(readable(channel->fd, moment));
    qp.post(Wqe(MLX5_OPCODE_NOP));
    take_event();
    for (int more = 0; more < 3; ++more) {
      sends.next();
      qp.post(Wqe(MLX5_OPCODE_NOP));
    }
    sends.next();
  }
  qp.post(Wqe(MLX5_OPCODE_NOP));
  std::this_thread::sleep_for(pause);
  sends.arm();
  take_event();
  EXPECT_FALSE(device.has_event());
}

TEST_F(DirectVerbs, APollThatNoHookSeesFindsWhatWasLeftInReceiveSlots) {
  Side local;
  Peer peer;
  peer.connect(local.qp);
  peer.fill(0, 100, 1);
  // These make the process offer slots.
  ibv_wc completion{};
  local.qp.receive({local.buffer.segment(0, 100)});
  for (int poll = 0; poll < 10000; ++poll)
    ASSERT_EQ(ibv_poll_cq(local.qp->recv_cq, 1, &completion), 0);
  DirectCq receives(local.qp->recv_cq);
  peer.run([](Side& side) { side.qp.post({.local = {side.buffer.segment(0, 100)}}); });
  EXPECT_EQ(be32toh(receives.next().byte_cnt), 100U);
  EXPECT_TRUE(local.buffer.holds_only(0, 100, 1));
}

TEST_F(DirectVerbs, TheChildOfAForkIsHeardOnAContextThatItHasInherited) {
  const Device parents;
  in_child([&] {
    const auto domain = own(ibv_alloc_pd(parents.context()));
    const auto cq = parents.create_cq();
    ibv_qp_init_attr wanted{
        .send_cq = cq.get(), .recv_cq = cq.get(), .cap = {4, 4, 1, 1}, .qp_type = IBV_QPT_UD};
    const auto qp = own(ibv_create_qp(domain.get(), &wanted));
    ibv_qp_attr change{.qp_state = IBV_QPS_INIT, .port_num = 1};
    must(ibv_modify_qp(qp.get(), &change,
                       IBV_QP_STATE | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_PKEY_INDEX));
    change.qp_state = IBV_QPS_ERR;
    must(ibv_modify_qp(qp.get(), &change, IBV_QP_STATE));
    std::this_thread::sleep_for(pause);
    DirectQp(qp.get()).post(Wqe(MLX5_OPCODE_NOP));
    EXPECT_EQ(syndrome_of(DirectCq(cq.get()).next()), MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
  });
}

TEST_F(DirectVerbs, WithAnAlarmWorkStartsAtOnceAndAnIdleDaemonSleeps) {
  if (!has_userfaultfd()) GTEST_SKIP() << "there is no userfaultfd here";
  if (!in_own_fabric(own_mlx5)) return;
  Driven pair;
  EXPECT_LT(pair.write_after_pauses(), 1ms);
  const pid_t daemon = daemon_pid();
  std::this_thread::sleep_for(pause);
  const long before = times_woken(daemon);
  std::this_thread::sleep_for(200ms);
  EXPECT_LT(times_woken(daemon) - before, 20);
}

TEST_F(DirectVerbs, WithoutAnAlarmWorkStartsWithinTwoMilliseconds) {
  in_child([] {
    forbid_userfaultfd();
    EXPECT_LT(Driven().write_after_pauses(), 2ms);
  });
}

TEST_F(DirectVerbs, NeitherAStoppedNorADeadDaemonBlocksADoorbell) {
  if (!in_own_fabric(own_mlx5)) return;
  in_child([] {
    // Dead objects cannot be destroyed.
    auto& pair = *new Driven;
    const pid_t daemon = daemon_pid();
    pair.write(1);
    std::this_thread::sleep_for(pause);
    must(::kill(daemon, SIGSTOP));
    ::alarm(20);
    pair.qp.post(Wqe(MLX5_OPCODE_NOP));
    must(::kill(daemon, SIGCONT));
    EXPECT_EQ(opcode_of(pair.sends.next()), MLX5_CQE_REQ);

    std::this_thread::sleep_for(pause);
    must(::kill(daemon, SIGKILL));
    pair.qp.post(Wqe(MLX5_OPCODE_NOP));
  });
}

}  // namespace
}  // namespace programs::direct_verbs_test
