#include "host/user_namespace.hpp"

#include <linux/capability.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "config/files.hpp"

namespace softhca::host {

namespace {

/// A host's programs lack it, and yet may make a network namespace; so may those of some
/// containers.
bool may_set_up_networks() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  ::syscall(SYS_capget, &header, sets.data());
  return (sets[0].effective >> CAP_NET_ADMIN & 1) != 0;
}

}  // namespace

Outcome<bool> unshare_as_any_user(int kinds) {
  if (((kinds & CLONE_NEWNET) == 0 || may_set_up_networks()) && ::unshare(kinds) == 0) return false;
  const std::string user = std::to_string(::geteuid()), group = std::to_string(::getegid());
  if (::unshare(CLONE_NEWUSER | kinds) != 0) {
    return complain(std::string("cannot make a user namespace: ") + std::strerror(errno));
  }
  SOFTHCA_TRY(config::write_file("/proc/self/setgroups", "deny"));
  SOFTHCA_TRY(config::write_file("/proc/self/uid_map", user + " " + user + " 1"));
  SOFTHCA_TRY(config::write_file("/proc/self/gid_map", group + " " + group + " 1"));
  return true;
}

}  // namespace softhca::host
