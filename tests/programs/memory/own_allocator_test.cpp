// Rings and doorbell records that the program allocates itself, among its other data.
#include <infiniband/mlx4dv.h>

#include "programs/support/features.hpp"

namespace programs::own_allocator_test {
namespace {

struct Placement {
  const char* name;
  std::size_t alignment, offset;
  int flags;
};
void PrintTo(const Placement& placement, std::ostream* out) { *out << placement.name; }

/// Whatever it has not given out holds a pattern.
class Arena {
 public:
  Arena(ibv_context* context, const Placement& placement)
      : placement_(placement), pages_(4 * MiB, placement.flags | MAP_ANONYMOUS) {
    fill(pages_.bytes(), 7);
    mlx4dv_ctx_allocators allocators{.alloc = take, .free = [](void*, void*) {}, .data = this};
    must(mlx4dv_set_context_attr(context, MLX4DV_SET_CTX_ATTR_BUF_ALLOCATORS, &allocators));
  }

  void expect_neighbours_whole() const {
    for (const auto& [start, length] : gaps_) {
      EXPECT_TRUE(holds(pages_.bytes(start, length), 7, start));
    }
  }

 private:
  static void* take(std::size_t size, void* arena) {
    Arena& self = *static_cast<Arena*>(arena);
    const Placement& placement = self.placement_;
    const std::size_t start =
        (self.used_ / placement.alignment + 1) * placement.alignment + placement.offset;
    self.gaps_.emplace_back(self.used_, start - self.used_);
    self.used_ = start + size;
    std::ranges::fill(self.pages_.bytes(start, size), 0);
    return self.pages_.data() + start;
  }

  Placement placement_;
  Mapping pages_;
  std::size_t used_ = 0;
  std::vector<std::pair<std::size_t, std::size_t>> gaps_;
};

class OwnAllocator : public testing::TestWithParam<Placement> {
 protected:
  void SetUp() override {
    if (!is_model(device, "mlx4")) GTEST_SKIP() << "another model";
    arena.emplace(device.context(), GetParam());
  }
  void TearDown() override {
    if (arena) arena->expect_neighbours_whole();
  }

  /// The peer's thread finds the receive, and writes its CQE.
  void expect_received(QueuePair& qp, std::size_t seed) {
    const std::size_t length = 1 + seed * 37 % 900;
    qp.receive({buffer.segment(0, length)}, seed);
    peer.fill(0, length, seed);
    ASSERT_EQ(peer.run([length](Side& side) {
      return side.qp.execute({.local = {side.buffer.segment(0, length)}});
    }),
              IBV_WC_SUCCESS);
    const ibv_wc completion = qp.received();
    ASSERT_EQ(completion.status, IBV_WC_SUCCESS);
    ASSERT_EQ(completion.wr_id, seed);
    ASSERT_EQ(completion.byte_len, length);
    ASSERT_TRUE(holds(buffer.bytes(0, length), seed));
  }

  Peer peer;
  std::optional<Arena> arena;
  Device device;
  Buffer buffer{device, page};
};

INSTANTIATE_TEST_SUITE_P(, OwnAllocator,
                         testing::Values(Placement{"InTheHeap", 64, 0, MAP_PRIVATE},
                                         Placement{"FromAPageOn", 4096, 0, MAP_PRIVATE},
                                         Placement{"InSharedMemory", 4096, 0, MAP_SHARED}),
                         testing::PrintToStringParamName());

TEST_P(OwnAllocator, ReceivesForSeveralLapsAndAcrossAResize) {
  const auto cq = device.create_cq(15);
  QueuePair qp(device, {.receive_cq = cq.get()});
  peer.connect(qp);
  for (std::size_t seed = 0; seed < 200; ++seed) {
    if (seed == 100) must(ibv_resize_cq(cq.get(), 40));
    ASSERT_NO_FATAL_FAILURE(expect_received(qp, seed));
  }
}

TEST_P(OwnAllocator, ReceivesThroughAnSrqWithEvents) {
  const auto channel = own(ibv_create_comp_channel(device.context()));
  const auto cq = device.create_cq(15, channel.get());
  const auto srq = device.create_srq(15);
  QueuePair qp(device, {.receive_cq = cq.get(), .srq = srq.get()});
  peer.connect(qp);
  for (std::size_t seed = 0; seed < 40; ++seed) {
    must(ibv_req_notify_cq(cq.get(), 0));
    ASSERT_NO_FATAL_FAILURE(expect_received(qp, seed));
    ibv_cq* fired = nullptr;
    void* unused = nullptr;
    ASSERT_TRUE(readable(channel->fd));
    must(ibv_get_cq_event(channel.get(), &fired, &unused));
    ibv_ack_cq_events(fired, 1);
  }
}

TEST_P(OwnAllocator, HasItsSendsRepeatedByTheDaemon) {
  QueuePair qp(device);
  peer.connect(qp);
  for (std::size_t seed = 0; seed < 150; ++seed) {
    fill(buffer.bytes(0, 60), seed);
    qp.post({.local = {buffer.segment(0, 60)},
             .flags = IBV_SEND_SIGNALED | (seed % 2 == 0 ? unsigned{IBV_SEND_INLINE} : 0U),
             .id = seed});
    peer.receive(0, 60);
    ASSERT_EQ(peer.received().status, IBV_WC_SUCCESS);
    ASSERT_TRUE(peer.holds(0, 60, seed));
    ASSERT_EQ(qp.sent().wr_id, seed);
  }
}

}  // namespace
}  // namespace programs::own_allocator_test
