#include "cli/supervise.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <vector>

#include "base/system.hpp"
#include "cli/join.hpp"

namespace softhca::cli {
namespace {

void close_all_but_stderr_and(std::span<const int> kept) {
  std::vector<int> open(kept.begin(), kept.end());
  open.push_back(STDERR_FILENO);
  std::ranges::sort(open);
  int first = 0;
  for (const int fd : open) {
    close_descriptors(first, fd - 1);
    first = std::max(first, fd + 1);
  }
  close_descriptors(first);
}

/// A terminal signals the whole process group by itself, but a hang-up only the session's leader.
bool needs_passing_on(const siginfo_t& signal, pid_t program) {
  if (signal.si_code != SI_KERNEL) return signal.si_code > 0 || signal.si_pid != program;
  if (signal.si_signo == SIGHUP || signal.si_signo == SIGCONT) return ::getsid(0) == ::getpid();
  return signal.si_signo == SIGALRM;
}

/// Has a signal do to this process what it does by default.
void suffer(int number) {
  sigset_t only;
  ::sigemptyset(&only);
  ::sigaddset(&only, number);
  std::signal(number, SIG_DFL);
  ::raise(number);
  ::sigprocmask(SIG_UNBLOCK, &only, nullptr);
  ::sigprocmask(SIG_BLOCK, &only, nullptr);
}

Ending await(pid_t program, const sigset_t& all) {
  constexpr std::array interruptions{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
  bool interrupted = false;
  for (;;) {
    siginfo_t signal{};
    if (::sigwaitinfo(&all, &signal) < 0) continue;
    if (signal.si_signo != SIGCHLD) {
      interrupted = interrupted || std::ranges::count(interruptions, signal.si_signo) != 0;
      if (needs_passing_on(signal, program)) ::kill(program, signal.si_signo);
      continue;
    }
    for (int status = 0; ::waitpid(program, &status, WNOHANG | WUNTRACED) == program;) {
      if (!WIFSTOPPED(status)) return {status, interrupted};
      // The shell waits for this process to stop. Who sends SIGSTOP continues only the program.
      if (WSTOPSIG(status) != SIGSTOP) suffer(WSTOPSIG(status));
    }
  }
}

}  // namespace

Outcome<std::optional<Ending>> supervise(std::optional<std::span<const int>> kept) {
  sigset_t all;
  sigset_t users_mask;
  ::sigfillset(&all);
  ::sigprocmask(SIG_BLOCK, &all, &users_mask);
  const auto users_handler = std::signal(SIGCHLD, SIG_DFL);
  const pid_t supervisor = ::getpid();
  const pid_t program = ::fork();
  if (program < 0) return complain(std::string("cannot fork: ") + std::strerror(errno));
  std::optional<Ending> ending;
  if (program == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != supervisor) ::raise(SIGKILL);
  } else {
    if (kept) close_all_but_stderr_and(*kept);
    ending = await(program, all);
  }
  std::signal(SIGCHLD, users_handler);
  if (program == 0) ::sigprocmask(SIG_SETMASK, &users_mask, nullptr);
  return ending;
}

void end_as(int status) {
  if (WIFEXITED(status)) ::_exit(WEXITSTATUS(status));
  // The program has left its own core.
  ::prctl(PR_SET_DUMPABLE, 0);
  suffer(WTERMSIG(status));
  ::_exit(128 + WTERMSIG(status));
}

std::string signal_name(int number) {
  const char* name = ::sigabbrev_np(number);
  return name != nullptr ? std::string("SIG") + name : "signal " + std::to_string(number);
}

std::string ending_of(int status) {
  return WIFEXITED(status) ? "exited with " + std::to_string(WEXITSTATUS(status))
                           : "was ended by " + signal_name(WTERMSIG(status));
}

}  // namespace softhca::cli
