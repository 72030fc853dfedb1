// A process that dies or stops after a chosen number of instructions of one post or poll. Random
// instants seldom hit the few between a completion, its event and the wake-up.
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "programs/stress/inbox.hpp"
#include "programs/stress/victim.hpp"

#ifdef __x86_64__

#include <x86intrin.h>

namespace programs {
namespace {

volatile long instructions_left = 0;
int last_signal = SIGKILL;

void count_instruction(int /*signal*/) {
  instructions_left = instructions_left - 1;
  if (instructions_left == 0) ::raise(last_signal);
}

/// Returns the length of the call in instructions, unless it has more than `most`.
long step_by_step(const auto& call, long most) {
  constexpr unsigned trap_flag = 0x100;
  std::signal(SIGTRAP, count_instruction);
  instructions_left = most;
  __writeeflags(__readeflags() | trap_flag);
  call();
  __writeeflags(__readeflags() & ~trap_flag);
  return most - instructions_left;
}

long post_step_by_step(const QueuePair& qp, const Request& request, long most) {
  ibv_send_wr work = qp.work_request(request);
  ibv_send_wr* refused = nullptr;
  return step_by_step([&] { ibv_post_send(qp.get(), &work, &refused); }, most);
}

/// Calls `run` with no limit, for the length, and then with limits that are spread over that.
void at_each_instruction(const std::function<long(long most)>& run) {
  const long length = run(LONG_MAX);
  ASSERT_GT(length, 0);
  const long stride = std::max(length / stress_rounds(12), 1L);
  for (long most = 1 + Dice().below(stride); most < length && !testing::Test::HasFailure();
       most += stride) {
    SCOPED_TRACE("after " + std::to_string(most) + " of " + std::to_string(length));
    run(most);
  }
}

/// Enough for the fast path and the receive slots to be in use.
constexpr unsigned earlier_messages = 20;

/// Gives the post's length, or 0 if the sender has died in it.
long run_sender(Inbox& inbox, long most) {
  auto qp = inbox.open();
  Child victim([&, address = qp->address()](const Pipe& parent) {
    Sender sender(address);
    parent.send(sender.side.qp.address());
    for (unsigned message = 0; message < earlier_messages; ++message) {
      parent.await();
      sender.send();
    }
    parent.await();
    parent.send(post_step_by_step(sender.side.qp, sender.prepare(), most));
  });
  qp->connect(victim.receive<QpAddress>());
  for (unsigned message = 0; message < earlier_messages; ++message) {
    victim.notify();
    inbox.await(*qp, message + 1);
  }
  while (inbox.serve(inbox.waiting == Waiting::polls ? 1ms : 0ms)) {
  }
  victim.notify();
  if (last_signal == SIGSTOP) {
    siginfo_t change{};
    must(::waitid(P_PID, victim.pid(), &change, WSTOPPED | WEXITED | WNOWAIT));
    inbox.waiting == Waiting::sleeps ? inbox.arm() : void(inbox.drain());
    ::kill(victim.pid(), SIGKILL);
  }
  while (inbox.waiting == Waiting::polls && !readable(victim.descriptor, 0ms)) inbox.drain();
  long length = 0;
  EXPECT_TRUE(readable(victim.descriptor));
  if (::read(victim.descriptor, &length, sizeof length) != sizeof length) length = 0;
  victim.kill();

  if (inbox.drain() != 0 && inbox.waiting == Waiting::sleeps) {
    EXPECT_TRUE(inbox.serve(patience)) << "a completion has come, and no event";
  }
  EXPECT_LE(inbox.seen(*qp), earlier_messages + 1);
  inbox.close(std::move(qp));
  return length;
}

void strike_at_each_instruction(int signal, Waiting waiting) {
  expect_all_given_back([=] {
    last_signal = signal;
    Inbox inbox(waiting);
    const auto standing = inbox.open();
    Sender bystander(standing->address());
    standing->connect(bystander.side.qp.address());
    at_each_instruction([&](long most) {
      const long length = run_sender(inbox, most);
      const unsigned before = inbox.seen(*standing);
      bystander.send();
      inbox.await(*standing, before + 1);
      return length;
    });
    inbox.expect_all_receives();
  });
}

TEST(ASenderThatDies, AtAnyInstructionOfAPostLosesNoWakeUpAndNoReceive) {
  strike_at_each_instruction(SIGKILL, Waiting::sleeps);
}

TEST(ASenderThatDies, AtAnyInstructionOfAPostLosesNoReceiveOfAProcessThatPolls) {
  strike_at_each_instruction(SIGKILL, Waiting::polls);
}

TEST(ASenderThatDies, AfterStoppingAtAnyInstructionHasNotKeptTheReceiverFromArming) {
  strike_at_each_instruction(SIGSTOP, Waiting::sleeps);
}

TEST(ASenderThatDies, AfterStoppingAtAnyInstructionHasNotKeptTheReceiverFromPolling) {
  strike_at_each_instruction(SIGSTOP, Waiting::polls);
}

/// Polls for the earlier messages, and then step by step for one that has already been sent.
void receive_step_by_step(const Pipe& parent, long most) {
  Inbox inbox(Waiting::polls);
  const Buffer scratch(inbox.device, page);
  const auto qp = inbox.open();
  parent.send(qp->address());
  parent.send(scratch.remote());
  qp->connect(parent.receive<QpAddress>());
  for (unsigned message = 0; message < earlier_messages; ++message) {
    inbox.serve(1ms);
    parent.notify();
    inbox.await(*qp, message + 1);
  }
  parent.notify();
  parent.await();
  ibv_wc completion{};
  int found = 0;
  const long length =
      step_by_step([&] { found = ibv_poll_cq((*qp)->recv_cq, 1, &completion); }, most);
  EXPECT_EQ(found == 1 ? completion.status : next_completion((*qp)->recv_cq).status,
            IBV_WC_SUCCESS);
  parent.send(length);
  parent.await();
  EXPECT_TRUE(holds(scratch.bytes(0, 100), 7));
  EXPECT_TRUE(stays_empty((*qp)->recv_cq, 0ms));
}

TEST(AReceiverThatStops, AtAnyInstructionOfAPollMakesNoRequestFail) {
  last_signal = SIGSTOP;
  at_each_instruction([](long most) {
    Child receiver([&](const Pipe& parent) { receive_step_by_step(parent, most); });
    Sender sender(receiver.receive<QpAddress>(), impatient);
    const auto scratch = receiver.receive<Remote>();
    receiver.send(sender.side.qp.address());
    for (unsigned message = 0; message <= earlier_messages; ++message) {
      receiver.await();
      sender.send();
    }
    receiver.notify();
    siginfo_t change{};
    EXPECT_TRUE(eventually([&] {
      must(::waitid(P_PID, receiver.pid(), &change, WSTOPPED | WNOHANG | WNOWAIT));
      return change.si_pid != 0 || readable(receiver.descriptor, 0ms);
    }));
    fill(sender.side.buffer.bytes(0, 100), 7);
    sender.side.qp.post({IBV_WR_RDMA_WRITE, {sender.side.buffer.segment(0, 100)}, scratch});
    expect_others_unhindered();
    // Longer than all of the QP's retries.
    std::this_thread::sleep_for(20ms);
    receiver.resume();
    EXPECT_EQ(sender.side.qp.sent().status, IBV_WC_SUCCESS);
    const long length = receiver.receive<long>();
    receiver.notify();
    receiver.join();
    return length;
  });
}

}  // namespace
}  // namespace programs

#endif
