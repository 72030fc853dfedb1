#include "cli/supervise.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "base/system.hpp"
#include "cli/inspection.hpp"
#include "heapwatch/watch.hpp"

namespace softhca::cli {
namespace {

/// The program's end of a pipe must be the last one.
void close_all_but_stderr_and(int kept) {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO}) ::close(stream);
  ::syscall(SYS_close_range, STDERR_FILENO + 1, kept - 1, 0);
  ::syscall(SYS_close_range, kept + 1, ~0U, 0);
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

int await(pid_t program, const sigset_t& all) {
  for (;;) {
    siginfo_t signal{};
    if (::sigwaitinfo(&all, &signal) < 0) continue;
    if (signal.si_signo != SIGCHLD) {
      if (needs_passing_on(signal, program)) ::kill(program, signal.si_signo);
      continue;
    }
    for (int status = 0; ::waitpid(program, &status, WNOHANG | WUNTRACED) == program;) {
      if (!WIFSTOPPED(status)) return status;
      // The shell waits for this process to stop. Who sends SIGSTOP continues only the program.
      if (WSTOPSIG(status) != SIGSTOP) suffer(WSTOPSIG(status));
    }
  }
}

/// Not because somebody has asked it to end.
bool has_failed(int status) {
  if (WIFEXITED(status)) return WEXITSTATUS(status) != 0;
  return WTERMSIG(status) == SIGABRT || WTERMSIG(status) == SIGSEGV || WTERMSIG(status) == SIGBUS;
}

void sum_up(std::ptrdiff_t findings, const std::string& seed) {
  const std::string count = findings == 0 ? "no" : std::to_string(findings);
  std::fprintf(stderr, "softhca: strict mode ran with --seed %s, and has %s finding%s\n",
               printable(seed).c_str(), count.c_str(), findings == 1 ? "" : "s");
}

[[noreturn]] void end_as(int status, bool has_findings) {
  if (WIFSIGNALED(status)) {
    // The program has left its own core.
    ::prctl(PR_SET_DUMPABLE, 0);
    suffer(WTERMSIG(status));
    ::_exit(128 + WTERMSIG(status));
  }
  ::_exit(WEXITSTATUS(status) == 0 && has_findings ? exit_findings : WEXITSTATUS(status));
}

}  // namespace

Outcome<> supervise(const std::string& directory, const std::string& seed) {
  std::string path = directory + "/findings-XXXXXX";
  const UniqueFd created(::mkostemp(path.data(), O_CLOEXEC));
  // Not in the place of a standard stream that the caller had closed.
  const UniqueFd tally(::fcntl(created.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 2));
  if (!tally) return cannot("create", path);
  const std::string enclosing_tally = control::variable(heapwatch::findings_variable);
  ::setenv(heapwatch::findings_variable, path.c_str(), 1);

  sigset_t all;
  sigset_t users_mask;
  ::sigfillset(&all);
  ::sigprocmask(SIG_BLOCK, &all, &users_mask);
  const auto users_handler = std::signal(SIGCHLD, SIG_DFL);
  const pid_t supervisor = ::getpid();
  const pid_t program = ::fork();
  if (program <= 0) {
    if (program < 0) return cannot("fork for", "--strict");
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != supervisor) ::raise(SIGKILL);
    std::signal(SIGCHLD, users_handler);
    ::sigprocmask(SIG_SETMASK, &users_mask, nullptr);
    return {};
  }

  if (created.get() == STDERR_FILENO) ::close(STDERR_FILENO);
  close_all_but_stderr_and(tally.get());
  const int status = await(program, all);
  const std::string marks = whole_text_of(tally);
  ::unlink(path.c_str());
  const UniqueFd enclosing = open_file(enclosing_tally.c_str(), O_WRONLY | O_APPEND);
  ::syscall(SYS_write, enclosing.get(), marks.data(), marks.size());
  // Unkind timing can fail a program without any finding, and the seed repeats that.
  const std::ptrdiff_t findings = std::ranges::count(marks, heapwatch::finding_mark);
  if (findings != 0 || (has_failed(status) && !marks.empty())) sum_up(findings, seed);
  end_as(status, findings != 0);
}

}  // namespace softhca::cli
