// The wrappers on a context's calls: with many contexts, at reused addresses, and after a fork.
#include <list>

#include "programs/support/pair.hpp"

namespace programs::interposer_test {
namespace {

/// Between two new QPs of one context. A doorbell that is heard has done its work on return.
void expect_heard_write(const Device& device, std::size_t seed) {
  const Buffer from(device, page), to(device, page);
  QueuePair one(device), other(device);
  connect(one, other);
  fill(from.bytes(), seed);
  one.post({IBV_WR_RDMA_WRITE, {from.segment(0, page)}, to.remote()});
  ibv_wc completion{};
  ASSERT_EQ(ibv_poll_cq(one->send_cq, 1, &completion), 1);
  EXPECT_EQ(completion.status, IBV_WC_SUCCESS);
  EXPECT_TRUE(std::ranges::equal(from.bytes(), to.bytes()));
}

TEST(ManyContexts, AreEachHeardAlsoWhereAClosedOneWas) {
  std::list<Device> devices(100);
  for (std::size_t round = 0; round < 2; ++round) {
    for (std::size_t seed = round; const Device& device : devices)
      expect_heard_write(device, ++seed);
    devices.resize(50);
    devices.resize(100);
  }
}

TEST(AnInheritedContext, CarriesNothingThatTheChildPostsOnTheParentsQps) {
  const Pair pair;
  fill(pair.a.buffer.bytes(), 1);
  const Request send{.local = {pair.a.buffer.segment(0, 100)}};
  const auto post_on_inherited_qps = [&] {
    std::ignore = pair.b.qp.try_receive({pair.b.buffer.segment(0, 100)}, 1);
    std::ignore = pair.a.qp.try_post(send);
  };
  in_child([&] {
    post_on_inherited_qps();
    // From here on the child has a session, and the contexts are its own too.
    const Owned<ibv_cq> first = pair.a.device.create_cq(), second = pair.b.device.create_cq();
    post_on_inherited_qps();
    EXPECT_TRUE(stays_empty(pair.a.qp->send_cq));
  });
  EXPECT_TRUE(stays_empty(pair.a.qp->send_cq));
  EXPECT_TRUE(stays_empty(pair.b.qp->recv_cq));

  pair.b.qp.receive({pair.b.buffer.segment(0, 100)}, 2);
  EXPECT_EQ(pair.a.qp.execute(send), IBV_WC_SUCCESS);
  EXPECT_EQ(pair.b.qp.received().wr_id, 2U);
  EXPECT_TRUE(stays_empty(pair.b.qp->recv_cq));
}

}  // namespace
}  // namespace programs::interposer_test
