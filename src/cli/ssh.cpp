// `ssh HOST COMMAND` inside a fabric with hosts. It needs no server: a child enters the host and
// becomes the shell, while this process stays behind, as a client would.
#include <fcntl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>

#include "cli/client.hpp"
#include "cli/hosts.hpp"
#include "cli/join.hpp"
#include "config/hosts.hpp"

namespace softhca::cli {
namespace {

constexpr int exit_ssh_failed = 255;

struct Login {
  std::string host;
  std::string command;
  bool reads_input = true;
  bool in_background = false;
};

/// As OpenSSH reads it: options may also follow the host. Most are about keys and the connection.
Outcome<Login> parse_login(const std::vector<std::string>& words) {
  constexpr std::string_view with_value = "BbcEeFIiJlmoPpS", plain = "46AaCfgKkMnqTtvXxYy";
  Login login;
  auto word = words.begin();
  for (bool options_ended = false; word != words.end(); ++word) {
    if (options_ended || !word->starts_with('-')) {
      if (!login.host.empty()) break;
      login.host = word->substr(word->rfind('@') + 1);
    } else if (*word == "--") {
      options_ended = true;
    } else {
      const std::string letters = word->substr(1);
      const std::size_t end = std::min(letters.find_first_not_of(plain), letters.size());
      login.in_background = login.in_background || letters.find('f') < end;
      login.reads_input = login.reads_input && letters.find_first_of("fn") >= end;
      if (end == letters.size()) continue;
      const std::string option = in_quotes("-" + letters.substr(end, 1));
      if (with_value.find(letters[end]) == with_value.npos) {
        return complain("softhca's ssh only runs commands, and has no option " + option);
      }
      if (end + 1 == letters.size() && ++word == words.end()) {
        return complain("the option " + option + " needs a value");
      }
    }
  }
  if (login.host.empty()) return complain("usage: ssh [OPTION...] HOST [COMMAND...]");
  for (; word != words.end(); ++word) login.command += (login.command.empty() ? "" : " ") + *word;
  return login;
}

Outcome<> go_to(const std::string& name) {
  SOFTHCA_LET(fabric, choose_fabric(std::nullopt));
  SOFTHCA_LET(description, running_description(fabric));
  const std::optional<std::uint32_t> from = enclosing_host(fabric, description);
  const bool is_here = from && (name == "localhost" || name == "127.0.0.1" || name == "::1");
  SOFTHCA_LET(host, is_here ? Outcome<std::uint32_t>(*from) : config::find_host(description, name));
  SOFTHCA_TRY(
      enter_host(fabric, description, host, from.value_or(control::HostRequest::from_outside)));
  return {};
}

int fail_ssh(const Complaint& complaint) {
  std::fprintf(stderr, "ssh: %s\n", complaint.text.c_str());
  return exit_ssh_failed;
}

/// `entered` closes once this process is on the host. It writes to that if it fails.
[[noreturn]] void become_shell(const Login& login, int entered) {
  const bool interactive = login.command.empty() && ::isatty(STDIN_FILENO) != 0;
  // So that nothing which happens to the client's process group reaches another host.
  if (!interactive) ::setsid();
  if (!login.reads_input) ::dup2(open_file("/dev/null", O_RDONLY).get(), STDIN_FILENO);
  Outcome<> arrived = go_to(login.host);
  if (arrived) {
    const char* chosen = std::getenv("SHELL");
    const std::string shell = chosen != nullptr && ::access(chosen, X_OK) == 0 ? chosen : "/bin/sh";
    ::setenv("SHELL", shell.c_str(), 1);
    std::vector<std::string> command{shell};
    if (!login.command.empty()) command.insert(command.end(), {"-c", login.command});
    exec_on_host(shell, command);
    arrived = cannot("run", shell);
  }
  ::syscall(SYS_write, entered, "!", 1L);
  ::_exit(fail_ssh({"connect to host " + printable(login.host) + ": " + arrived.error().text}));
}

/// A signal that would end a client ends the command too.
int await_shell(pid_t shell, const sigset_t& awaited) {
  int status = 0;
  while (::waitpid(shell, &status, WNOHANG) == 0) {
    const int signal = ::sigwaitinfo(&awaited, nullptr);
    if (signal > 0 && signal != SIGCHLD && ::kill(-shell, signal) != 0) ::kill(shell, signal);
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : exit_ssh_failed;
}

}  // namespace

int ssh(const std::vector<std::string>& words) {
  const Outcome<Login> login = parse_login(words);
  if (!login) return fail_ssh(login.error());
  // Only the three standard streams cross a connection.
  close_descriptors(STDERR_FILENO + 1);
  sigset_t awaited, none;
  ::sigemptyset(&none);
  awaited = none;
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM})
    ::sigaddset(&awaited, signal);
  std::signal(SIGCHLD, SIG_DFL);
  ::sigprocmask(SIG_BLOCK, &awaited, nullptr);

  std::array<int, 2> entered{};
  const pid_t shell = ::pipe2(entered.data(), O_CLOEXEC) == 0 ? ::fork() : -1;
  if (shell < 0) return fail_ssh(cannot("start a process for", login->host).value());
  if (shell == 0) {
    for (int signal = 1; signal < NSIG; ++signal) std::signal(signal, SIG_DFL);
    ::sigprocmask(SIG_SETMASK, &none, nullptr);
    become_shell(*login, entered[1]);
  }
  ::close(entered[1]);
  char failed = 0;
  if (::read(entered[0], &failed, 1) == 0 && login->in_background) return 0;
  return await_shell(shell, awaited);
}

}  // namespace softhca::cli
