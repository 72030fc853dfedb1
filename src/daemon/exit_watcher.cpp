#include "daemon/exit_watcher.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <string_view>

#include "abi/control/doorbell_alarms.hpp"

namespace softhca::daemon {
namespace {

/// One for each thread that may be asleep on one pipe.
constexpr std::array<char, 1024> tokens{};

/// No other pipe is open for both reading and writing: see control::Readiness.
bool is_event_pipe(DIR* descriptors, const char* name) {
  std::array<char, 5> target{};
  ::readlinkat(::dirfd(descriptors), name, target.data(), target.size());
  return std::string_view(target.data(), target.size()) == "pipe:" &&
         (::fcntl(std::atoi(name), F_GETFL) & O_ACCMODE) == O_RDWR;
}

void outlive(pid_t daemon, const control::DoorbellAlarms* alarms) {
  ::prctl(PR_SET_NAME, "softhca-watch");
  sigset_t all;
  ::sigfillset(&all);
  ::sigprocmask(SIG_SETMASK, &all, nullptr);
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGHUP);
  // Only this signal ends a wait, and only while there is one.
  struct sigaction interrupt {};
  interrupt.sa_handler = [](int /*signal*/) {};
  ::sigaction(SIGHUP, &interrupt, nullptr);
  ::sigdelset(&all, SIGHUP);
  // The daemon comes first, both at the alarm and for the core.
  constexpr timespec daemons_turn{.tv_nsec = 2'000'000};
  const sched_param batch{};
  ::sched_setscheduler(0, SCHED_BATCH, &batch);
  pollfd rung{.fd = alarms != nullptr ? alarms->rung_for_watcher() : -1, .events = POLLIN};
  while (::getppid() == daemon) {
    if (::ppoll(&rung, 1, nullptr, &all) <= 0) continue;
    ::nanosleep(&daemons_turn, nullptr);
    alarms->answer_for_daemon();
  }
}

void wake_sleepers() {
  // The daemon may have used up its descriptors.
  ::close(STDIN_FILENO);
  if (DIR* descriptors = ::opendir("/proc/self/fd")) {
    while (const dirent* entry = ::readdir(descriptors)) {
      if (!is_event_pipe(descriptors, entry->d_name)) continue;
      ::syscall(SYS_write, std::atoi(entry->d_name), tokens.data(), tokens.size());
    }
  }
}

pid_t start_watcher(const std::function<void()>& work, const control::DoorbellAlarms* alarms) {
  const pid_t daemon = ::getpid();
  const long child = ::syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0L, 0L, 0L, 0L);
  if (child != 0) return static_cast<pid_t>(child);
  outlive(daemon, alarms);
  work();
  ::_exit(0);
}

}  // namespace

void run_after_exit(const std::function<void()>& work) { start_watcher(work, nullptr); }

ExitWatcher::ExitWatcher() {
  sigset_t ending;
  ::sigemptyset(&ending);
  ::sigaddset(&ending, SIGCHLD);
  ::sigprocmask(SIG_BLOCK, &ending, nullptr);
  endings_ = UniqueFd(::signalfd(-1, &ending, SFD_CLOEXEC | SFD_NONBLOCK));
  start();
}

void ExitWatcher::start() {
  process_ = start_watcher(wake_sleepers, &control::DoorbellAlarms::of_daemon());
}

/// One that has crashed would only crash again.
void ExitWatcher::replace_if_killed() {
  signalfd_siginfo ending{};
  ::syscall(SYS_read, endings_.get(), &ending, sizeof ending);
  int status = 0;
  if (process_ < 0 || ::waitpid(process_, &status, WNOHANG) != process_) return;
  process_ = -1;
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) start();
}

}  // namespace softhca::daemon
