#include "cli/join.hpp"

#include <fcntl.h>
#include <sys/wait.h>

#include <cstdlib>

#include "abi/control/lifetime.hpp"
#include "abi/control/version.hpp"
#include "cli/allowed_users.hpp"
#include "cli/client.hpp"
#include "config/files.hpp"
#include "config/hosts.hpp"
#include "daemon/daemon.hpp"

namespace softhca::cli {
namespace {

using control::RuntimeLock;

[[noreturn]] void become_daemon(const std::vector<std::string>& command, const std::string& log,
                                int listener) {
  // Out of the way first: if the caller had closed its standard streams, it is one of them.
  ::dup2(::fcntl(listener, F_DUPFD, daemon::listener_descriptor + 1), daemon::listener_descriptor);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) ::close(stream);
  close_descriptors(daemon::listener_descriptor + 1);
  // Each takes the lowest free number. The log outlives only a daemon that crashed.
  ::open("/dev/null", O_RDONLY);
  ::open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  ::dup(STDOUT_FILENO);
  for (const char* name : {"LD_PRELOAD", "LD_AUDIT", control::directory_variable}) ::unsetenv(name);
  // Not through libc: under `--sticky` the preload library would put those back.
  ::syscall(SYS_execve, command.front().c_str(), exec_arguments(command).data(), environ);
  ::_exit(exit_not_found);
}

Outcome<> spawn_daemon(const FabricChoice& choice, const std::string& executable, int listener) {
  std::vector<std::string> command{executable, "daemon", "--directory", choice.fabric.path()};
  if (choice.is_private) command.emplace_back("--private");
  SOFTHCA_TRY(config::save(choice.wanted.description, choice.fabric.path()));
  SOFTHCA_TRY(
      config::write_file(choice.fabric.path() + control::version_file, control::own_version));
  SOFTHCA_TRY(open_to_users(choice.fabric, choice.wanted.description.allowed_users));
  // Twice, so that the program never finds the daemon among its children.
  const pid_t child = ::fork();
  if (child == 0) {
    ::setsid();
    const pid_t grandchild = ::fork();
    if (grandchild == 0) become_daemon(command, choice.fabric.path() + "/daemon.log", listener);
    ::_exit(grandchild < 0 ? errno : 0);
  }
  if (child < 0) return cannot("start the daemon", executable);
  int status = 0;
  ::waitpid(child, &status, 0);
  if (WEXITSTATUS(status) != 0) return cannot("start the daemon", executable, WEXITSTATUS(status));
  return {};
}

/// A connection to a daemon, and how its fabric compares with the choice.
struct Contact {
  UniqueFd daemon;
  bool prefers_new = false;
  std::optional<std::string> contradiction;
  bool other_version = false;
};

Contact compare(const FabricChoice& choice, UniqueFd daemon) {
  const std::string version = control::version_of_fabric(choice.fabric.path());
  if (!version.empty() && version != control::own_version) {
    return {std::move(daemon), true, "by " + version + ", and this is " + control::own_version,
            true};
  }
  const auto running = config::load(choice.fabric.path());
  if (!running) return {std::move(daemon), true, "with options that this softhca cannot read"};
  const auto contradiction = config::contradiction(choice.wanted, *running);
  const bool would_differ = *running != choice.wanted.description || !config::is_reusable(*running);
  return {std::move(daemon), would_differ && !choice.only_joins, contradiction};
}

Outcome<Contact> connect_or_start(const FabricChoice& choice, const std::string& executable) {
  SOFTHCA_LET(mounted, control::connect_if_mounted(choice.fabric));
  if (mounted) return compare(choice, std::move(mounted));
  SOFTHCA_LET(lock, RuntimeLock::acquire(choice.fabric, RuntimeLock::IfMissing::create, patience));
  SOFTHCA_LET(running, lock->connect());
  if (running) return compare(choice, std::move(running));
  lock->sweep();
  if (choice.only_joins) return complain(mention(choice.fabric) + " is not running");
  SOFTHCA_LET(listener, lock->create_fabric());
  // The connection waits in the socket's queue while the daemon starts.
  auto connection = lock->connect();
  if (connection) {
    const Outcome<> spawned = spawn_daemon(choice, executable, listener.get());
    if (!spawned) connection = refuse(spawned.error());
  }
  if (connection) return Contact{std::move(*connection)};
  lock->remove_fabric();
  return refuse(connection.error());
}

control::Message join_request(const FabricChoice& choice, const Contact& contact) {
  auto request =
      request_of(control::Request::join,
                 control::JoinTerms{contact.prefers_new, contact.contradiction.has_value(),
                                    choice.until_down});
  if (UniqueFd self{::syscall(SYS_pidfd_open, ::getpid(), 0)}) {
    request.header.has_pidfd = 1;
    request.descriptors.push_back(std::move(self));
  }
  return request;
}

}  // namespace

Outcome<int> join(const FabricChoice& choice, const std::string& executable) {
  // The daemon answers once it has booted them all, which takes long on a busy machine.
  const auto limit =
      patience + std::chrono::seconds(config::hosts_of(choice.wanted.description).size() / 2);
  for (int attempt = 0; attempt < max_attempts; ++attempt) {
    SOFTHCA_LET(contact, connect_or_start(choice, executable));
    SOFTHCA_LET(reply, ask(choice.fabric, contact.daemon, join_request(choice, contact), limit));
    if (!reply) continue;
    if (reply->header.error == 0) return load_prefix<control::DaemonIdentity>(reply->body).pid;
    if (reply->header.error != EEXIST) return refuse(complaint_in(*reply));
    return complain(
        mention(choice.fabric) + " is in use " + contact.contradiction.value_or("") +
        (contact.other_version ? "; " : "; leave out the options that differ to join it, ") +
        "use --private or another --fabric, or end it with 'softhca down --fabric " +
        choice.fabric.name() + "'");
  }
  return refuse(complaint_about_hang_ups(choice.fabric));
}

void close_descriptors(int first, int last) {
  if (first > last || ::syscall(SYS_close_range, first, last, 0) == 0) return;
  const long limit = std::min(::sysconf(_SC_OPEN_MAX), 1L << 20);
  for (int fd = first; fd <= last && fd < limit; ++fd) ::close(fd);
}

std::vector<char*> exec_arguments(const std::vector<std::string>& words) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (const std::string& word : words) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  return arguments;
}

}  // namespace softhca::cli
