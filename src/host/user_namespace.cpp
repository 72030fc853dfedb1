#include "host/user_namespace.hpp"

#include <sched.h>
#include <unistd.h>

#include <cstring>

#include "config/files.hpp"

namespace softhca::host {

Outcome<bool> unshare_as_any_user(int kinds) {
  if (::unshare(kinds) == 0) return false;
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
