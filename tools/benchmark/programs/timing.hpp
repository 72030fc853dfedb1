// What the benchmark's programs share: a stopwatch, and a second process on a CPU of its own.
#pragma once

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace bench {

inline void require(bool ok, const char* what) {
  if (ok) return;
  std::perror(what);
  std::_Exit(1);
}

template <class Work>
double seconds_for(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Seconds per call of `step` in the fastest of several rounds: other load only ever slows a round.
template <class Step>
double fastest(std::size_t calls, Step step) {
  constexpr int rounds = 15;
  double best = 1e9;
  for (int round = 0; round < rounds; ++round) {
    best = std::min(best, seconds_for([&] {
                      for (std::size_t call = 0; call < calls; ++call) step();
                    }));
  }
  return best / static_cast<double>(calls);
}

/// Pins the caller to the first or the last of the CPUs that the program was started with.
inline void pin(bool to_last) {
  static const cpu_set_t allowed = [] {
    cpu_set_t set;
    require(::sched_getaffinity(0, sizeof set, &set) == 0, "sched_getaffinity");
    return set;
  }();
  int chosen = -1;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed) && (to_last || chosen < 0)) chosen = cpu;
  }
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(chosen, &one);
  require(::sched_setaffinity(0, sizeof one, &one) == 0, "sched_setaffinity");
}

/// A child process that repeats `body` until this object goes. The two are pinned apart.
class Peer {
 public:
  template <class Body>
  explicit Peer(Body body) {
    pin(false);
    pid_ = ::fork();
    require(pid_ >= 0, "fork");
    if (pid_ != 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    pin(true);
    for (;;) body();
  }
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer() {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

  [[nodiscard]] pid_t pid() const { return pid_; }

 private:
  pid_t pid_ = 0;
};

/// Touched pages. `sharing` is MAP_PRIVATE or MAP_SHARED.
inline char* map_pages(std::size_t bytes, int sharing) {
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, "mmap");
  return static_cast<char*>(std::memset(memory, 1, bytes));
}

}  // namespace bench
