// Processes that are killed or stopped at random instants, among others that go on working.
#include "programs/stress/inbox.hpp"
#include "programs/stress/victim.hpp"
#include "programs/support/features.hpp"
#include "programs/support/rdma_cm.hpp"

namespace programs {
namespace {

constexpr unsigned slice = 12;
constexpr unsigned burst = 8;

Request addition(const Side& side, Remote word) {
  return {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
          .local = {side.buffer.segment(Side::buffer_size - 8, 8)},
          .remote = word,
          .compare_or_add = 1};
}

/// Shares the inbox with each victim, and sends and adds as often as it is told.
void stand_by(const Pipe& parent, const QpAddress& inbox, Remote word) {
  Sender sender(inbox);
  parent.send(sender.side.qp.address());
  for (auto count = parent.receive<unsigned>(); count != 0; count = parent.receive<unsigned>()) {
    while (count-- != 0) {
      must(sender.side.qp.execute(addition(sender.side, word)));
      sender.send();
    }
  }
}

void post_something(Sender& sender, Dice& dice, Remote scratch) {
  const Side& side = sender.side;
  const ibv_sge bytes = side.buffer.segment(16 * KiB, 1 + dice.below(32 * KiB));
  switch (dice.below(6)) {
    case 0: return must(side.qp.execute({IBV_WR_RDMA_WRITE, {bytes}, scratch}));
    case 1: return must(side.qp.execute({IBV_WR_RDMA_READ, {bytes}, scratch}));
    case 2: return must(side.qp.execute(addition(side, scratch)));
    default: return sender.send();
  }
}

void command_something(Sender& sender, Dice& dice, Remote /*scratch*/) {
  const Device& device = sender.side.device;
  switch (dice.below(5)) {
    case 0: return expect_others_unhindered();
    case 1: return fill(Buffer(device, 64 * KiB).bytes(), 1);
    case 2: return QueuePair(device).connect(sender.side.qp.address());
    case 3: {
      const auto channel = own(ibv_create_comp_channel(device.context()));
      return (void)device.create_cq(16, channel.get());
    }
    default: return sender.send();
  }
}

/// The survivor's own requests to the victim: each completes once and in order, and only the
/// victim's silence may fail one.
class Probes {
 public:
  Probes(const QueuePair& qp, Request request) : qp_(qp), request_(std::move(request)) {}

  void add() {
    if (request_.id == 32) return;
    request_.opcode = request_.id % 2 == 0 ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
    qp_.post(request_);
    ++request_.id;
  }

  void expect_all_completed() const {
    bool failed = false;
    for (std::uint64_t id = 0; id < request_.id; ++id) {
      const ibv_wc completion = qp_.sent();
      EXPECT_EQ(completion.wr_id, id);
      if (!failed && completion.status == IBV_WC_SUCCESS) continue;
      EXPECT_EQ(completion.status, failed ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR);
      failed = true;
    }
    EXPECT_TRUE(stays_empty(qp_->send_cq, 0ms));
  }

 private:
  const QueuePair& qp_;
  Request request_;
};

void storm(void (*work)(Sender&, Dice&, Remote), std::chrono::nanoseconds latest,
           Waiting waiting = Waiting::sleeps) {
  Dice dice;
  Inbox inbox(waiting);
  const Buffer scratch(inbox.device, 64 * KiB);
  const Buffer tally(inbox.device, page);
  const auto standing = inbox.open();
  Child bystander([&, address = standing->address()](const Pipe& parent) {
    stand_by(parent, address, tally.remote());
  });
  standing->connect(bystander.receive<QpAddress>());

  unsigned asked = 0;
  for (unsigned round = 0; round < stress_rounds(slice) && !testing::Test::HasFailure(); ++round) {
    SCOPED_TRACE("round " + std::to_string(round));
    const Fate fate(dice, latest);
    auto qp = inbox.open();
    Child victim([&, address = qp->address(), own = dice.split()](const Pipe& parent) mutable {
      Sender sender(address);
      parent.send(sender.side.qp.address());
      parent.send(sender.side.buffer.remote(128 * KiB));
      parent.await();
      // The first messages are slow, and would draw most of the blows.
      for (unsigned first = own.below(4); first != 0; --first) sender.send();
      for (fate.arm();;) work(sender, own, scratch.remote());
    });
    qp->connect(victim.receive<QpAddress>(), impatient);
    Probes probes(
        *qp, {.local = {scratch.segment(40 * KiB, 20 * KiB)}, .remote = victim.receive<Remote>()});
    victim.notify();
    bystander.send(burst);
    const auto began = std::chrono::steady_clock::now();
    while (!has_met(fate, victim, expect_others_unhindered)) {
      if (std::chrono::steady_clock::now() - began > patience) give_up("the victim hangs");
      probes.add();
      inbox.serve(1ms);
    }
    probes.add();
    bystander.send(1U);
    inbox.await(*standing, asked += burst + 1);
    probes.expect_all_completed();
    inbox.close(std::move(qp));
  }
  bystander.send(0U);
  bystander.join();
  EXPECT_EQ(tally.word(), asked);
  inbox.expect_all_receives();
}

TEST(Storm, AmidPostsCostsTheOthersNothing) {
  expect_all_given_back([] { storm(post_something, 1ms); });
}

TEST(Storm, AmidPostsToAProcessThatPollsCostsTheOthersNothing) {
  expect_all_given_back([] { storm(post_something, 1ms, Waiting::polls); });
}

TEST(Storm, AmidCommandsCostsTheOthersNothing) {
  expect_all_given_back([] { storm(command_something, 8ms); });
}

/// Accepts whoever comes, and forgets a connection when it is told of its end.
class Acceptor {
 public:
  [[nodiscard]] cm::Address address() const { return cm::loopback(listener_); }
  [[nodiscard]] bool idle() const { return ids_.empty() && !channel_.readable(); }

  void serve() {
    if (!channel_.readable(1)) return;
    rdma_cm_event* event = nullptr;
    must(rdma_get_cm_event(channel_.get(), &event));
    const rdma_cm_event seen = *event;
    rdma_ack_cm_event(event);
    if (seen.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
      cm::Id id(seen.id);
      ibv_qp_init_attr shape{.cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC};
      // Either fails if the victim has died meanwhile.
      if (rdma_create_qp(id.get(), nullptr, &shape) == 0 && cm::accept(id) == 0) {
        ids_.emplace(seen.id, std::move(id));
      }
    } else if (seen.event != RDMA_CM_EVENT_ESTABLISHED) {
      EXPECT_TRUE(seen.event == RDMA_CM_EVENT_DISCONNECTED || seen.event == RDMA_CM_EVENT_REJECTED)
          << rdma_event_str(seen.event);
      EXPECT_EQ(ids_.erase(seen.id), 1U);
    }
  }

 private:
  cm::Channel channel_;
  cm::Id listener_ = channel_.listen();
  std::map<rdma_cm_id*, cm::Id> ids_;
};

void connect_and_part(const cm::Address& server) {
  const cm::Channel channel;
  const cm::Id id = channel.dial(server);
  channel.expect(RDMA_CM_EVENT_ESTABLISHED);
  must(rdma_disconnect(id.get()));
  channel.expect(RDMA_CM_EVENT_DISCONNECTED);
}

TEST(Storm, AmidConnectionsEndsEachAndTheListenerGoesOn) {
  expect_all_given_back([] {
    Dice dice;
    Acceptor acceptor;
    const auto serve_until = [&](const std::function<bool()>& done) {
      if (!eventually([&] { return acceptor.serve(), done(); })) give_up("a connection hangs");
    };
    for (unsigned round = 0; round < stress_rounds(slice) && !HasFailure(); ++round) {
      SCOPED_TRACE("round " + std::to_string(round));
      const Fate fate(dice, 8ms);
      Child victim([&, address = acceptor.address()](const Pipe&) {
        connect_and_part(address);
        for (fate.arm();;) connect_and_part(address);
      });
      serve_until([&] { return has_met(fate, victim, expect_others_unhindered); });
      serve_until([&] { return acceptor.idle(); });
    }
  });
}

}  // namespace
}  // namespace programs
