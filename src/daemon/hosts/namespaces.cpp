#include "daemon/hosts/namespaces.hpp"

#include <fcntl.h>
#include <linux/netlink.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <vector>

#include "abi/control/hosts.hpp"
#include "config/files.hpp"
#include "host/user_namespace.hpp"

namespace softhca::daemon {
namespace {

using Descriptors = std::vector<UniqueFd>;

/// Runs `work` in a child that shares the descriptors, since a process cannot leave a user
/// namespace again.
Outcome<Descriptors> open_in_child(const std::function<Outcome<Descriptors>()>& work) {
  struct Report {
    std::array<int, HostNamespaces::kinds + 1> descriptors;
    std::size_t count;
    std::array<char, 512> complaint;
  };
  void* page =
      ::mmap(nullptr, sizeof(Report), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) return cannot("map memory for", "namespaces");
  Report& shared = *static_cast<Report*>(page);
  const long child = ::syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0L, 0L, 0L, 0L);
  if (child == 0) {
    Outcome<Descriptors> made = work();
    if (!made) made.error().text.copy(shared.complaint.data(), shared.complaint.size() - 1);
    for (; made && shared.count < made->size(); ++shared.count) {
      shared.descriptors[shared.count] = (*made)[shared.count].get();
    }
    ::_exit(0);
  }
  if (child > 0) ::waitpid(static_cast<pid_t>(child), nullptr, 0);
  const Report report = shared;
  ::munmap(page, sizeof(Report));
  if (report.count == 0) {
    return complain(report.complaint[0] != '\0' ? report.complaint.data()
                                                : "cannot run a process that makes namespaces");
  }
  Descriptors opened;
  for (std::size_t i = 0; i < report.count; ++i) opened.emplace_back(report.descriptors[i]);
  return opened;
}

/// An rtnetlink socket, and then these namespaces.
Outcome<Descriptors> hold(const std::vector<std::string>& kinds) {
  // No interface but loopback gets IPv6, whose multicasts at the start would reach every host.
  static_cast<void>(config::write_file("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1"));
  Descriptors held;
  if (!held.emplace_back(::socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE))) {
    return cannot("open a socket for", "netlink");
  }
  for (const std::string& kind : kinds) {
    const std::string path = "/proc/self/ns/" + kind;
    if (!held.emplace_back(open_file(path.c_str(), O_RDONLY))) return cannot("open", path);
  }
  return held;
}

/// Mounts a new file system on `place`. What was at `kept`, below it, stays there.
Outcome<> cover(const std::string& place, const char* type, const std::string& kept) {
  const UniqueFd old = open_file(kept.c_str(), O_PATH | O_DIRECTORY);
  const bool is_sysfs = std::string_view(type) == "sysfs";
  const unsigned long flags = MS_NOSUID | MS_NODEV | (is_sysfs ? MS_NOEXEC | MS_RDONLY : 0);
  if (::mount(type, place.c_str(), type, flags, nullptr) != 0) return cannot("mount", place);
  if (!old || !kept.starts_with(place + "/")) return {};
  std::error_code ignored;
  std::filesystem::create_directories(kept, ignored);
  const std::string source = "/proc/self/fd/" + std::to_string(old.get());
  if (::mount(source.c_str(), kept.c_str(), nullptr, MS_BIND | MS_REC, nullptr) != 0) {
    return cannot("mount", kept);
  }
  return {};
}

Outcome<> set_up_host(const std::string& directory, const std::string& name) {
  if (::sethostname(name.data(), name.size()) != 0) return cannot("set the host name", name);
  // So that the machine sees none of the mounts.
  if (::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) != 0) {
    return cannot("isolate the mounts below", "/");
  }
  for (const auto& [path, own] : control::host_files) {
    const std::string source =
        directory + std::string(control::host_folder_prefix) + name + own.data();
    if (::mount(source.c_str(), path, nullptr, MS_BIND, nullptr) != 0 && errno != ENOENT) {
      return cannot("mount", path);
    }
  }
  // Only a new sysfs shows the host's own interfaces.
  SOFTHCA_TRY(cover("/sys", "sysfs", "/sys/fs/cgroup"));
  return cover("/dev/shm", "tmpfs", std::filesystem::path(directory).parent_path());
}

}  // namespace

Outcome<CommonNamespaces> make_common_namespaces() {
  SOFTHCA_LET(made, open_in_child([]() -> Outcome<Descriptors> {
                SOFTHCA_LET(has_user, host::unshare_as_any_user(CLONE_NEWNET));
                return has_user ? hold({"user"}) : hold({});
              }));
  return CommonNamespaces{made.size() > 1 ? std::move(made[1]) : UniqueFd(), std::move(made[0])};
}

Outcome<HostNamespaces> make_host_namespaces(const CommonNamespaces& common,
                                             const std::string& directory,
                                             const std::string& name) {
  const auto make = [&]() -> Outcome<Descriptors> {
    if ((common.user && ::setns(common.user.get(), CLONE_NEWUSER) != 0) ||
        ::unshare(CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWNS) != 0) {
      return cannot("make the namespaces of", name);
    }
    SOFTHCA_TRY(set_up_host(directory, name));
    return hold({"net", "uts", "ipc", "mnt"});
  };
  SOFTHCA_LET(made, open_in_child(make));
  HostNamespaces spaces{.netlink = std::move(made[0])};
  std::move(made.begin() + 1, made.end(), spaces.of.begin());
  return spaces;
}

}  // namespace softhca::daemon
