#include "daemon/daemon.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <csignal>

#include "abi/control/doorbell_alarms.hpp"
#include "abi/control/lifetime.hpp"
#include "abi/control/socket.hpp"
#include "daemon/event_loop.hpp"
#include "daemon/exit_watcher.hpp"
#include "daemon/stand_in_sockets.hpp"
#include "host/machine_addresses.hpp"

namespace softhca::daemon {
namespace {

using control::RuntimeLock;
using namespace std::chrono_literals;

bool has_listener() {
  int listening = 0;
  socklen_t size = sizeof listening;
  return ::getsockopt(listener_descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size) == 0 &&
         listening != 0;
}

/// The daemon serves every program, not only the one that happened to start it.
void shed_inherited_limits() {
  ::umask(022);
  for (const auto resource : {RLIMIT_NOFILE, RLIMIT_FSIZE, RLIMIT_AS, RLIMIT_DATA, RLIMIT_CPU}) {
    rlimit limit{};
    ::getrlimit(resource, &limit);
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(resource, &limit);
  }
  cpu_set_t processors;
  std::memset(&processors, 0xff, sizeof processors);
  ::sched_setaffinity(0, sizeof processors, &processors);
  ::prctl(PR_SET_TIMERSLACK, 1000UL);
}

/// A descriptor that becomes readable when the daemon is asked to end.
UniqueFd take_over_signals() {
  for (int number = 1; number < NSIG; ++number) {
    std::signal(number, number == SIGPIPE || number == SIGXFSZ ? SIG_IGN : SIG_DFL);
  }
  sigset_t endings;
  ::sigemptyset(&endings);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) ::sigaddset(&endings, number);
  ::sigprocmask(SIG_SETMASK, &endings, nullptr);
  return UniqueFd(::signalfd(-1, &endings, SFD_CLOEXEC));
}

std::optional<RuntimeLock> try_to_lock(const Settings& settings) {
  auto lock = RuntimeLock::acquire(settings.fabric, RuntimeLock::IfMissing::give_up, 10s);
  return lock ? std::move(*lock) : std::nullopt;
}

/// If the directory was deleted under the daemon, its path may be another daemon's by now.
bool is_still_at_home(const Settings& settings) {
  struct stat here {};
  struct stat named {};
  return ::stat(".", &here) == 0 && ::stat(settings.fabric.path().c_str(), &named) == 0 &&
         here.st_dev == named.st_dev && here.st_ino == named.st_ino;
}

/// Without the lock the directory stays, and the next `run` sweeps it away.
void remove_directory(const Settings& settings, const std::optional<RuntimeLock>& lock) {
  if (lock && is_still_at_home(settings)) lock->remove_fabric();
}

/// Tells those who already wait for the fabric why it will not come.
void refuse_waiting_clients(const Reason& reason) {
  const auto reply = control::refusal(ECANCELED, "cannot start the fabric: " + describe(reason));
  while (const UniqueFd client{::accept4(listener_descriptor, nullptr, nullptr, SOCK_NONBLOCK)}) {
    pollfd request{.fd = client.get(), .events = POLLIN};
    ::poll(&request, 1, 1000);
    static_cast<void>(control::receive(client.get()));
    static_cast<void>(control::send(client.get(), reply));
  }
}

/// Returns the lock, if it has taken that to make sure that nobody is about to join.
std::optional<RuntimeLock> run_to_the_end(const Settings& settings, EventLoop& loop) {
  while (loop.run() == EventLoop::Ending::idle) {
    auto lock = try_to_lock(settings);
    if (!loop.accept_connections()) return lock;
  }
  return std::nullopt;
}

Result<> run_fabric(const Settings& settings, const UniqueFd& signals, ExitWatcher& watcher) {
  const std::string directory = settings.fabric.path();
  const UniqueFd address_changes = host::subscribe_to_address_changes();
  std::vector<GidEntry> gids =
      host::gid_table(host::read_host_addresses().value_or(std::vector<host::HostAddress>()), {});
  SOFTHCA_LET(poller, Poller::create());
  SOFTHCA_LET(service, start_service(directory, settings.description, gids));

  EventLoop loop(*service, std::move(poller), IdleWatch(directory, settings.linger));
  for (const uid_t user : settings.description.allowed_users) loop.allow_user(user);
  SOFTHCA_TRY(loop.start(listener_descriptor));
  SOFTHCA_TRY(loop.add_source(signals.get(), [&] { loop.stop(); }));
  SOFTHCA_TRY(loop.add_source(watcher.descriptor(), [&] { watcher.replace_if_killed(); }));
  if (const int packets = service->network_descriptor(); packets >= 0) {
    SOFTHCA_TRY(loop.add_source(packets, [] {}));
  }
  if (StandInSockets* sockets = service->stand_ins()) {
    SOFTHCA_TRY(loop.add_source(sockets->descriptor(), [sockets] { sockets->serve(); }));
  }
  control::DoorbellAlarms& alarms = control::DoorbellAlarms::of_daemon();
  for (const int source : {alarms.rung(), alarms.answered()}) {
    SOFTHCA_TRY(loop.add_source(source, [&] { alarms.serve(); }));
  }
  if (address_changes) {
    SOFTHCA_TRY(loop.add_source(address_changes.get(), [&] {
      host::discard_notifications(address_changes);
      const auto addresses = host::read_host_addresses();
      if (!addresses) return;
      // Also when the table is the same: an interface's MTU may not be.
      gids = host::gid_table(*addresses, gids);
      service->set_host_gids(gids);
    }));
  }

  auto lock = run_to_the_end(settings, loop);
  service->shut_down();
  // Clients that are turned away try again at once, and must wait until this fabric has gone.
  if (!lock) lock = try_to_lock(settings);
  // The kernel closes these when the process ends.
  for (UniqueFd& waiting : loop.close_connections()) waiting.release();
  remove_directory(settings, lock);
  // As if the daemon were killed: programs that go on still need their queues, to flush them.
  static_cast<void>(service.release());
  return {};
}

}  // namespace

Outcome<> serve(const Settings& settings) {
  if (!has_listener()) return complain("the daemon is started by 'softhca run', not by hand");
  const std::string directory = settings.fabric.path();
  if (::chdir(directory.c_str()) != 0) return cannot("enter", directory);
  shed_inherited_limits();
  const UniqueFd signals = take_over_signals();
  ExitWatcher watcher;
  const Result<> served = run_fabric(settings, signals, watcher);
  if (served) return {};
  remove_directory(settings, try_to_lock(settings));
  refuse_waiting_clients(served.error());
  return complain(describe(served.error()));
}

}  // namespace softhca::daemon
