// A process that polls makes some of the copies to and from its memory itself. It may stop or die
// at any point of that.
#include <thread>

#include "programs/stress/victim.hpp"
#include "programs/support/features.hpp"

namespace programs::polling_target_test {
namespace {

constexpr std::size_t long_message = 70'001;
constexpr std::size_t short_messages = 50, short_message = 41, stride = 48;
constexpr std::size_t all_bytes = long_message + short_messages * stride;
/// Where the sender reads them back to.
constexpr std::size_t copy_at = 128 * KiB;
constexpr unsigned receives = 60;

void poll_until(const Fate& fate, const Pipe& parent) {
  Side side;
  parent.send(side.qp.address());
  parent.send(side.buffer.remote());
  side.qp.connect(parent.receive<QpAddress>());
  for (unsigned left = receives; left != 0; --left) {
    side.qp.receive({side.buffer.segment(0, long_message)});
  }
  parent.notify();
  parent.await();
  fate.arm();
  for (ibv_wc completion{};;) ibv_poll_cq(side.qp->recv_cq, 1, &completion);
}

class Visitor {
 public:
  explicit Visitor(const Pipe& target) {
    side_.qp.connect(target.receive<QpAddress>(), impatient);
    remote_ = target.receive<Remote>();
    target.send(side_.qp.address());
    target.await();
  }

  /// Changes all of the target's bytes. These two are false once the target has died.
  bool put(bool last = false) {
    if (seed_ == receives - 1 && !last) return true;
    fill(side_.buffer.bytes(0, all_bytes), ++seed_);
    return run(IBV_WR_SEND, IBV_WR_RDMA_WRITE, 0);
  }
  bool check() {
    fill(side_.buffer.bytes(copy_at, all_bytes), 0);
    if (!run(IBV_WR_RDMA_READ, IBV_WR_RDMA_READ, copy_at)) return false;
    EXPECT_TRUE(holds(side_.buffer.bytes(copy_at, long_message), seed_));
    for (std::size_t at = long_message; at < all_bytes; at += stride) {
      EXPECT_TRUE(holds(side_.buffer.bytes(copy_at + at, short_message), seed_, at));
    }
    return true;
  }

 private:
  bool run(ibv_wr_opcode for_long, ibv_wr_opcode for_short, std::size_t base) {
    std::vector<Request> all{{for_long, {side_.buffer.segment(base, long_message)}, remote_, 0}};
    for (std::size_t at = long_message; at < all_bytes; at += stride) {
      all.push_back({for_short, {side_.buffer.segment(base + at, short_message)}, remote_ + at, 0});
    }
    all.back().flags = IBV_SEND_SIGNALED;
    side_.qp.post_chain(all);
    const ibv_wc_status status = side_.qp.sent().status;
    EXPECT_TRUE(status == IBV_WC_SUCCESS || status == IBV_WC_RETRY_EXC_ERR) << status;
    return status == IBV_WC_SUCCESS;
  }

  Side side_;
  Remote remote_;
  unsigned seed_ = 0;
};

TEST(Storm, AmidPostsToAProcessThatPollsMayStrikeThatProcess) {
  expect_all_given_back([] {
    Dice dice;
    for (unsigned round = 0; round < stress_rounds(12) && !HasFailure(); ++round) {
      SCOPED_TRACE("round " + std::to_string(round));
      const Fate fate(dice, 8ms);
      Child victim([&](const Pipe& parent) { poll_until(fate, parent); });
      Visitor visitor(victim);
      ASSERT_TRUE(visitor.put());
      victim.notify();
      const auto while_stopped = [&] {
        EXPECT_TRUE(visitor.check() && visitor.put(true) && visitor.check());
        // What it was about to copy must not land now.
        victim.resume();
        std::this_thread::sleep_for(200us);
        EXPECT_TRUE(visitor.check());
      };
      for (bool lives = true; !has_met(fate, victim, while_stopped);) {
        lives = lives && visitor.put() && visitor.check();
        EXPECT_TRUE(lives || !fate.stops);
      }
    }
  });
}

}  // namespace
}  // namespace programs::polling_target_test
