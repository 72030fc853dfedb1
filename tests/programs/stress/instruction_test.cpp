// A sender that dies or stops after a chosen number of instructions of one post. Random instants
// seldom hit the few between a completion, its event and the wake-up.
#include <sys/wait.h>

#include <csignal>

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

/// Returns the length of the post in instructions, unless it has more than `most`.
long post_step_by_step(const QueuePair& qp, const Request& request, long most) {
  constexpr unsigned trap_flag = 0x100;
  ibv_send_wr work = qp.work_request(request);
  ibv_send_wr* refused = nullptr;
  std::signal(SIGTRAP, count_instruction);
  instructions_left = most;
  __writeeflags(__readeflags() | trap_flag);
  ibv_post_send(qp.get(), &work, &refused);
  __writeeflags(__readeflags() & ~trap_flag);
  return most - instructions_left;
}

/// Gives the post's length, or 0 if the sender has died in it.
long run_sender(Inbox& inbox, unsigned earlier_messages, long most) {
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
  while (inbox.serve(0ms)) {
  }
  victim.notify();
  if (last_signal == SIGSTOP) {
    siginfo_t change{};
    must(::waitid(P_PID, victim.pid(), &change, WSTOPPED | WEXITED | WNOWAIT));
    inbox.arm();
    ::kill(victim.pid(), SIGKILL);
  }
  long length = 0;
  EXPECT_TRUE(readable(victim.descriptor));
  if (::read(victim.descriptor, &length, sizeof length) != sizeof length) length = 0;
  victim.kill();

  if (inbox.drain() != 0) {
    EXPECT_TRUE(inbox.serve(patience)) << "a completion has come, and no event";
  }
  EXPECT_LE(inbox.seen(*qp), earlier_messages + 1);
  inbox.close(std::move(qp));
  return length;
}

void strike_at_each_instruction(int signal) {
  expect_all_given_back([signal] {
    last_signal = signal;
    // By the third message the QPs are on the fast path.
    constexpr unsigned earlier_messages = 2;
    Inbox inbox;
    const auto standing = inbox.open();
    Sender bystander(standing->address());
    standing->connect(bystander.side.qp.address());

    const long length = run_sender(inbox, earlier_messages, LONG_MAX);
    ASSERT_GT(length, 0);
    const long stride = std::max(length / stress_rounds(12), 1L);
    for (long most = 1 + Dice().below(stride); most < length && !testing::Test::HasFailure();
         most += stride) {
      SCOPED_TRACE("after " + std::to_string(most) + " of " + std::to_string(length));
      run_sender(inbox, earlier_messages, most);
      const unsigned before = inbox.seen(*standing);
      bystander.send();
      inbox.await(*standing, before + 1);
    }
    inbox.expect_all_receives();
  });
}

TEST(ASenderThatDies, AtAnyInstructionOfAPostLosesNoWakeUpAndNoReceive) {
  strike_at_each_instruction(SIGKILL);
}

TEST(ASenderThatDies, AfterStoppingAtAnyInstructionHasNotKeptTheReceiverFromArming) {
  strike_at_each_instruction(SIGSTOP);
}

}  // namespace
}  // namespace programs

#endif
