#include "preload/attaching.hpp"

#include <fcntl.h>
#include <sys/prctl.h>

#include <cstdlib>
#include <cstring>

#include "abi/control/version.hpp"
#include "base/result.hpp"
#include "preload/environment.hpp"
#include "preload/explanations.hpp"
#include "preload/next.hpp"

namespace softhca::preload {
namespace {

std::string words_for(int error) {
  switch (error) {
    case EIO:
    case ECONNREFUSED: return "its daemon has ended; start the program with 'softhca run' again";
    case EPROTONOSUPPORT:
      return "it is run by " + control::version_of_fabric(fabric_directory()) + ", and this is " +
             control::own_version + "; end it with 'softhca down'";
    case EPERM: return "its daemon belongs to another user, or a system call is forbidden here";
    case EMFILE: return "no descriptors are left; raise 'ulimit -n'";
    case EFBIG: return "shared memory is a large sparse file; set 'ulimit -f unlimited'";
    case ENOMEM: return "no memory or address space is left; see 'ulimit -v'";
    default: return ::strerrordesc_np(error);
  }
}

}  // namespace

Result<UniqueFd> open_own_memory() {
  // Unlike /proc/self, this is there after the main thread has exited.
  constexpr const char* path = "/proc/thread-self/mem";
  UniqueFd memory = open_file(path, O_RDWR);
  // The file is root's then, but only opening it is checked.
  if (!memory && errno == EACCES && ::prctl(PR_GET_DUMPABLE) != 1) {
    ::prctl(PR_SET_DUMPABLE, 1L);
    memory = open_file(path, O_RDWR);
    ::prctl(PR_SET_DUMPABLE, 0L);
  }
  if (!memory) return refuse_with_errno();
  return memory;
}

UniqueFd open_own_maps() {
  // A thread's own file ends with the thread, so it is only the second choice.
  UniqueFd maps = open_file("/proc/self/maps", O_RDONLY);
  char first = 0;
  if (::syscall(SYS_pread64, maps.get(), &first, 1L, 0L) == 1) return maps;
  maps = {};
  return open_file("/proc/thread-self/maps", O_RDONLY);
}

UniqueFd open_own_pidfd() {
  // Valgrind would print five lines about a call that it does not know.
  if (runs_under_valgrind()) return {};
  return UniqueFd(::syscall(SYS_pidfd_open, ::syscall(SYS_getpid), 0));
}

Result<> check_version() {
  const std::string version = control::version_of_fabric(fabric_directory());
  if (version.empty() || version == control::own_version) return {};
  return refuse(reasons::SystemError{EPROTONOSUPPORT});
}

void explain_failure_to_attach(const Reason& reason) {
  static constinit bool explained = false;
  if (std::exchange(explained, true)) return;
  explanations::say("this process cannot attach to its fabric: " +
                    words_for(reason.error_number()));
}

void explain_other_user() {
  static constinit bool explained = false;
  if (std::exchange(explained, true)) return;
  const std::string user = std::to_string(::geteuid());
  explanations::say("this process sees no adapter: it runs as uid " + user +
                    ", and its fabric belongs to another user\n  start the fabric with "
                    "--allow-user " +
                    user + " to let it in");
}

}  // namespace softhca::preload
