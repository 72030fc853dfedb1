// Corners in which the right answer is whatever Linux gives.
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <bit>
#include <fstream>
#include <future>
#include <thread>

#include "programs/support/features.hpp"
#include "programs/support/rdma_cm.hpp"
#include "programs/support/target.hpp"
#include "programs/support/transcript.hpp"

namespace programs::like_linux_test {
namespace {

TEST(AnEmptyRegion, RegistersInsideAPageAndServesEmptyRequests) {
  const Pair pair;
  const Mapping memory(page);
  const auto own = pair.a.device.register_memory(memory.bytes(8, 0));
  const auto peers = pair.b.device.register_memory(memory.bytes(16, 0));
  EXPECT_EQ(error_of(ibv_reg_mr(pair.a.device.pd(), memory.data(), 0, full_access)), EINVAL);
  EXPECT_EQ(pair.a.qp.execute({IBV_WR_RDMA_WRITE, {segment_of(*own, 0, 0)}, remote_of(*peers)}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(pair.a.qp.execute({IBV_WR_RDMA_READ, {segment_of(*own, 0, 0)}, remote_of(*peers)}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(
      pair.a.qp.execute({IBV_WR_RDMA_WRITE, {pair.a.buffer.segment(0, 1)}, remote_of(*peers)}),
      IBV_WC_REM_ACCESS_ERR);
}

TEST(AStaleOrForeignHandle, GivesEnoent) {
  const Side side;
  const Side other;
  const auto srq = side.device.create_srq();
  const auto cq = side.device.create_cq();
  const auto with_handle = [](auto* object, std::uint32_t handle, auto call) {
    const std::uint32_t own = std::exchange(object->handle, handle);
    const int error = call(object);
    object->handle = own;
    return std::abs(error);
  };
  constexpr std::uint32_t stale = 0x7fff0000;
  EXPECT_EQ(with_handle(side.device.pd(), other.device.pd()->handle, ibv_dealloc_pd), ENOENT);
  EXPECT_EQ(with_handle(side.buffer.region.get(), stale, ibv_dereg_mr), ENOENT);
  EXPECT_EQ(with_handle(cq.get(), stale, ibv_destroy_cq), ENOENT);
  EXPECT_EQ(with_handle(srq.get(), stale, ibv_destroy_srq), ENOENT);
  EXPECT_EQ(with_handle(side.qp.get(), other.qp->handle, ibv_destroy_qp), ENOENT);
}

TEST(ANewSrq, HasTheLimitThatItWasGivenOnlyOnSoftRoce) {
  const Device device;
  ibv_srq_init_attr wanted{.attr = {.max_wr = 16, .max_sge = 1, .srq_limit = 4}};
  const auto srq = own(ibv_create_srq(device.pd(), &wanted));
  ibv_srq_attr now{};
  must(ibv_query_srq(srq.get(), &now));
  EXPECT_EQ(now.srq_limit, is_model(device, "rxe") ? 4U : 0U);
}

TEST(AQpInReset, HasNoReadDepths) {
  const Side side;
  EXPECT_EQ(side.qp.query().max_rd_atomic, 0);
  EXPECT_EQ(side.qp.query().max_dest_rd_atomic, 0);
}

TEST(ARocePort, FollowsItsInterfacesMtuAndOnlyAFastLinQClampsAPathToIt) {
  if (!has_roce()) GTEST_SKIP() << "there is no RoCE port";
  Pair pair(ports_of(Link::roce).front(), {}, {.mtu = IBV_MTU_4096});
  const Device& device = pair.a.device;
  const std::string folder = "/sys/class/infiniband/" + device.port.device + "/ports/";
  std::string interface;
  std::size_t carried = 0;
  std::ifstream(folder + std::to_string(device.port.number) + "/gid_attrs/ndevs/0") >> interface;
  std::ifstream("/sys/class/net/" + interface + "/mtu") >> carried;
  EXPECT_EQ(device.mtu_bytes(), std::min<std::size_t>(std::bit_floor(carried - 96), 4096));
  EXPECT_EQ(pair.a.qp.query().path_mtu,
            is_model(device, "qedr") ? device.query_port().active_mtu : IBV_MTU_4096);
  expect_delivery(pair.a, pair.b, 1);
}

TEST(ARegion, GainsWriteAccessOnlyIfItsPagesWereWritableWhenItWasRegistered) {
  const Device device;
  if (!is_model(device, "mlx4")) GTEST_SKIP() << "only libmlx4 has the verb";
  const Mapping memory(page);
  const auto writable = device.register_memory(memory.bytes(), 0);
  must(::mprotect(memory.data(), page, PROT_READ));
  const auto read_only = device.register_memory(memory.bytes(), 0);
  must(::mprotect(memory.data(), page, PROT_READ | PROT_WRITE));
  const auto widen = [](const Owned<ibv_mr>& region) {
    return cm::error_of(
        ibv_rereg_mr(region.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, full_access));
  };
  EXPECT_EQ(widen(writable), 0);
  EXPECT_EQ(widen(read_only), EPERM);
}

TEST(ClosingADevice, EndsTheWaitsOnItsCompletionChannelsWithEio) {
  for (const bool destroys_channel : {false, true}) {
    auto context = open_device(any_port().device);
    ibv_comp_channel* channel = ibv_create_comp_channel(context.get());
    const auto wait = [fd = channel->fd] {
      std::uint64_t event = 0;
      return ::read(fd, &event, sizeof event) < 0 ? errno : 0;
    };
    auto first = std::async(std::launch::async, wait);
    auto second = std::async(std::launch::async, wait);
    EXPECT_EQ(first.wait_for(20 * moment), std::future_status::timeout);
    if (destroys_channel) must(ibv_destroy_comp_channel(channel));
    EXPECT_EQ(second.wait_for(moment), std::future_status::timeout);
    context.reset();
    EXPECT_EQ(first.get(), EIO);
    EXPECT_EQ(second.get(), EIO);
  }
}

struct Notified {
  void cause_event() const {
    must(ibv_req_notify_cq(qp->send_cq, 0));
    must(qp.execute({IBV_WR_RDMA_WRITE}));
  }

  Notified() { qp.connect(qp.address()); }

  Device device;
  Owned<ibv_comp_channel> channel = own(ibv_create_comp_channel(device.context()));
  QueuePair qp{device, {.channel = channel.get()}};
};

TEST(ACompletionChannel, KeepsMoreUnreadEventsThanAPipeHoldsBytes) {
  constexpr unsigned count = 100'000;
  const Notified program;
  for (unsigned i = 0; i < count; ++i) program.cause_event();
  set_non_blocking(program.channel->fd);
  unsigned events = 0;
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  while (events < count && ibv_get_cq_event(program.channel.get(), &cq, &context) == 0) ++events;
  EXPECT_EQ(events, count);
  EXPECT_FALSE(readable(program.channel->fd, 0ms));
  ibv_ack_cq_events(cq, events);
}

TEST(ACompletionChannel, GivesReadvAnEventForEachBuffer) {
  const Notified program;
  std::array<ibv_cq*, 2> cqs{};
  const std::array buffers{iovec{cqs.data(), 8}, iovec{&cqs[1], 8}};
  for (int i = 0; i < 2; ++i) program.cause_event();
  ASSERT_EQ(::readv(program.channel->fd, buffers.data(), 2), 16);
  EXPECT_EQ(cqs, (std::array{program.qp->send_cq, program.qp->send_cq}));
  ibv_ack_cq_events(cqs[0], 2);
}

TEST(ACompletionChannel, GetsTheEventsOfAnArmingCallThatWasCachedBeforeTheFirstCq) {
  const Device device;
  const auto arm = device.context()->ops.req_notify_cq;
  const auto channel = own(ibv_create_comp_channel(device.context()));
  QueuePair qp(device, {.channel = channel.get()});
  qp.connect(qp.address());
  for (int round = 0; round < 2; ++round) {
    must(arm(qp->send_cq, 0));
    qp.post({IBV_WR_RDMA_WRITE});
    ASSERT_TRUE(readable(channel->fd));
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    must(ibv_get_cq_event(channel.get(), &cq, &context));
    ibv_ack_cq_events(cq, 1);
    EXPECT_EQ(qp.sent().status, IBV_WC_SUCCESS);
  }
}

TEST(AModeratedCq, HoldsItsEventBackForTheCountOrThePeriod) {
  const Notified program;
  if (!is_model(program.device, "mlx4")) GTEST_SKIP() << "only libmlx4 has the verb";
  ibv_device_attr_ex limits{};
  must(ibv_query_device_ex(program.device.context(), nullptr, &limits));
  EXPECT_EQ(limits.cq_mod_caps.max_cq_count, 65535);
  EXPECT_EQ(limits.cq_mod_caps.max_cq_period, 65535);
  constexpr auto period = 60'000us;
  ibv_modify_cq_attr change{IBV_CQ_ATTR_MODERATE, {3, period.count()}};
  must(ibv_modify_cq(program.qp->send_cq, &change));
  const auto take_event = [&] {
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    must(ibv_get_cq_event(program.channel.get(), &cq, &context));
    ibv_ack_cq_events(cq, 1);
  };

  for (int i = 0; i < 3; ++i) program.cause_event();
  ASSERT_TRUE(readable(program.channel->fd, 0ms));
  take_event();

  const auto start = std::chrono::steady_clock::now();
  program.cause_event();
  ASSERT_TRUE(readable(program.channel->fd));
  // The daemon counts from the start of the step in which it sees the CQE.
  EXPECT_GE(std::chrono::steady_clock::now() - start, period / 2);
  take_event();

  change.moderate = {};
  must(ibv_modify_cq(program.qp->send_cq, &change));
  program.cause_event();
  EXPECT_TRUE(readable(program.channel->fd, 0ms));
  change.attr_mask = 0;
  EXPECT_EQ(ibv_modify_cq(program.qp->send_cq, &change), EINVAL);
}

TEST_IN_CHILD(AProgram, MayDuplicateOntoRoundNumbers) {
  Pair pair;
  for (const int number : {255, 256, 500, 512, 1000, 1023}) {
    EXPECT_EQ(::dup2(STDERR_FILENO, number), number);
  }
  expect_delivery(pair.a, pair.b, 1);
}

/// Those that are open, though `close` does not find them.
std::vector<int> hidden_descriptors() {
  std::vector<int> hidden;
  for (int number = 512; number < 2048; ++number) {
    if (::fcntl(number, F_GETFD) >= 0 && ::close(number) != 0) hidden.push_back(number);
  }
  return hidden;
}

TEST_IN_CHILD(AProgram, MayDuplicateOntoAnyNumberWhileAnotherThreadPosts) {
  Target target;
  const Pair pair;
  const Mapping memory(page);
  target.exercise(memory.bytes());
  const std::jthread writer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      ASSERT_EQ(target.side.qp.execute(
                    {IBV_WR_RDMA_WRITE, {target.side.buffer.segment(0, 8)}, target.peer.remote()}),
                IBV_WC_SUCCESS);
    }
  });
  const int file = ::memfd_create("mine", 0);
  const std::vector<int> numbers = hidden_descriptors();
  ASSERT_GE(numbers.size(), 8U);
  EXPECT_EQ(::dup2(numbers[0], 400), -1);
  EXPECT_EQ(errno, EBADF);
  EXPECT_EQ(::dup2(400, numbers[0]), -1);
  EXPECT_EQ(errno, EBADF);
  for (const int number : numbers) {
    EXPECT_EQ(number % 2 == 0 ? ::dup2(file, number) : ::syscall(SYS_dup3, file, number, 0),
              number);
    EXPECT_EQ(::write(number, "x", 1), 1);
    EXPECT_NE(pair.a.device.register_memory(memory.bytes()), nullptr);
  }
  Target later;
  later.exercise(memory.bytes());
  EXPECT_EQ(::lseek(file, 0, SEEK_END), std::ssize(numbers));
  for (const int number : numbers) EXPECT_EQ(::close(number), 0);
  later.exercise(memory.bytes());
}

int error_of_new_id(const cm::Channel& channel) {
  rdma_cm_id* id = nullptr;
  const int error = cm::error_of(rdma_create_id(channel.get(), &id, nullptr, RDMA_PS_TCP));
  if (error == 0) rdma_destroy_id(id);
  return error;
}

TEST(AnEventChannel, RefusesTheChildOfAFork) {
  const cm::Channel channel;
  in_child([&] {
    start_transcript();
    EXPECT_EQ(error_of_new_id(channel), EACCES);
    expect_told({"EACCES", "made before fork"});
    EXPECT_EQ(error_of_new_id(cm::Channel()), 0);
  });
  EXPECT_EQ(error_of_new_id(channel), 0);
}

TEST(AnEventChannel, RefusesAProcessThatHasChangedItsUser) {
  if (::geteuid() != 0) GTEST_SKIP() << "it needs root";
  in_child([] {
    start_transcript();
    const cm::Channel channel;
    if (::seteuid(65534) != 0) return;
    EXPECT_EQ(error_of_new_id(channel), EACCES);
    expect_told({"EACCES", "changed its user"});
  });
}

TEST(AnId, CannotMigrateFromADescriptorThatIsClosedOrNoChannel) {
  const cm::Channel from;
  const cm::Channel to;
  const cm::Id id = from.create();
  for (const auto& [fd, error] : {std::pair{999, ENOENT}, {STDERR_FILENO, EINVAL}}) {
    const int own = std::exchange(from.get()->fd, fd);
    EXPECT_EQ(cm::error_of(rdma_migrate_id(id.get(), to.get())), error);
    from.get()->fd = own;
  }
}

}  // namespace
}  // namespace programs::like_linux_test
