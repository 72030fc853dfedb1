#include "preload/interposer/poll_pacer.hpp"

#include <sched.h>
#include <sys/resource.h>

#include <cerrno>
#include <utility>

#include "base/shared_lock.hpp"
#include "base/system.hpp"
#include "preload/daemon_death.hpp"

namespace softhca::preload::interposer {

using namespace std::chrono_literals;

namespace {

/// A yield costs nothing on a free core, and little among threads that all yield. But it gives a
/// thread that computes a whole time slice, and one of another session or control group nothing.
/// So a thread that keeps losing its core for long takes naps for a while instead.
void give_way() {
  constexpr Duration long_absence = 700us;
  constexpr Duration recently = 50ms;
  constexpr unsigned naps_in_a_row = 256;
  constexpr timespec nap{.tv_nsec = 10'000};
  struct History {
    Instant last_call, last_loss;
    long preemptions;
    unsigned naps_left;
  };
  [[gnu::tls_model("initial-exec")]] static thread_local constinit History history{};

  face_daemons_death();
  const Instant now = monotonic_now();
  rusage usage{};
  if (now - std::exchange(history.last_call, now) > long_absence &&
      ::getrusage(RUSAGE_THREAD, &usage) == 0 &&
      std::exchange(history.preemptions, usage.ru_nivcsw) != usage.ru_nivcsw &&
      now - std::exchange(history.last_loss, now) < recently) {
    history.naps_left = naps_in_a_row;
  }
  if (history.naps_left == 0) {
    ::sched_yield();
    return;
  }
  --history.naps_left;
  const int saved = errno;
  ::syscall(SYS_nanosleep, &nap, nullptr);
  errno = saved;
}

}  // namespace

[[gnu::noinline]] void PollPacer::let_a_batch_form() {
  constexpr Duration pause = 2us;
  const Instant until = monotonic_now() + pause;
  while (monotonic_now() < until) spin_pause();
  run_ = paused;
}

[[gnu::noinline]] bool PollPacer::note_gap() {
  constexpr unsigned empty_polls_per_yield = 512;
  run_ = 0;
  if (empty_polls_ % empty_polls_per_yield != 0) return false;
  give_way();
  return true;
}

}  // namespace softhca::preload::interposer
