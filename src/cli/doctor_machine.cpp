// What `softhca doctor` looks at before it starts a fabric.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <climits>
#include <cstdlib>
#include <sstream>

#include "base/bytes.hpp"
#include "base/system.hpp"
#include "cli/doctor.hpp"
#include "config/files.hpp"
#include "daemon/hosts/ethernet.hpp"

namespace softhca::cli {
namespace {

using Level = Finding::Level;

std::string contents_of(const std::string& path) {
  return config::read_file(path, std::size_t{64} << 20).value_or("");
}

std::string error_text(int error = errno) { return std::strerror(error); }

/// Its file's name ends in the release of rdma-core, as in libibverbs.so.1.14.44.0.
Finding library(const std::string& name, int version, Level if_missing, const char* users) {
  void* handle = ::dlopen((name + ".so." + std::to_string(version)).c_str(), RTLD_LAZY);
  const link_map* loaded = nullptr;
  if (handle == nullptr || ::dlinfo(handle, RTLD_DI_LINKMAP, &loaded) != 0) {
    return {if_missing, name, std::string(users) + " will not start: " + printable(::dlerror()),
            "install rdma-core (Debian: apt install " + name + std::to_string(version) + ")"};
  }
  std::array<char, PATH_MAX> path{};
  return {Level::fine, name,
          printable(::realpath(loaded->l_name, path.data()) ? path.data() : loaded->l_name)};
}

Finding shared_memory() {
  if (UniqueFd(::syscall(SYS_memfd_create, "softhca-doctor", 0))) {
    return {Level::fine, "shared memory", "memfd_create works"};
  }
  return {Level::problem, "shared memory", "memfd_create fails: " + error_text(),
          "allow it in the container's seccomp profile"};
}

Finding own_memory() {
  volatile char probe = 0;
  const auto place = static_cast<off_t>(address_of(const_cast<char*>(&probe)));
  const UniqueFd file = open_file("/proc/self/mem", O_RDWR);
  if (file && ::pwrite(file.get(), "x", 1, place) == 1 && probe == 'x') {
    return {Level::fine, "memory path", "/proc/self/mem can be written"};
  }
  return {Level::problem, "memory path", "/proc/self/mem cannot be written: " + error_text(),
          "mount /proc read-write, and use a kernel or container runtime that has this file"};
}

/// From a child to its parent, which Yama refuses as it does between two programs.
Finding bulk_path() {
  char probe = 0;
  const iovec byte{&probe, 1};
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child == 0) ::_exit(::process_vm_writev(parent, &byte, 1, &byte, 1, 0) == 1 ? 0 : errno);
  int status = -1;
  if (child > 0) ::waitpid(child, &status, 0);
  if (status == 0) return {Level::fine, "bulk path", "process_vm_writev works"};
  const bool yama = std::atoi(contents_of("/proc/sys/kernel/yama/ptrace_scope").c_str()) > 0;
  return {Level::warning, "bulk path",
          "process_vm_writev is refused, so some large transfers are slower",
          yama ? "sysctl kernel.yama.ptrace_scope=0, if the speed matters"
               : "allow it in the container's seccomp profile, if the speed matters"};
}

Finding process_descriptors() {
  if (UniqueFd(::syscall(SYS_pidfd_open, ::getpid(), 0))) {
    return {Level::fine, "pidfd", "pidfd_open works"};
  }
  return {Level::warning, "pidfd",
          "pidfd_open fails (" + error_text() + "), so a program's end may be noticed late",
          "use Linux 5.3 or later, and allow it in the container's seccomp profile"};
}

struct Limit {
  int resource;
  const char* subject;
  rlim_t least;
  Level if_lower;
  const char* consequence;
  const char* remedy;
};

constexpr std::array limits{
    Limit{RLIMIT_NOFILE, "open files", 1024, Level::warning, "few programs can share a fabric",
          "ulimit -n 1024"},
    Limit{RLIMIT_FSIZE, "file size", RLIM_INFINITY, Level::problem,
          "memory is shared through very large sparse files", "ulimit -f unlimited"},
    Limit{RLIMIT_AS, "address space", RLIM_INFINITY, Level::warning,
          "peers' memory is mapped in large windows", "ulimit -v unlimited"},
};

Finding check(const Limit& limit) {
  rlimit now{};
  ::getrlimit(limit.resource, &now);
  const std::string text =
      now.rlim_cur == RLIM_INFINITY ? "no limit" : "the limit is " + std::to_string(now.rlim_cur);
  if (now.rlim_cur >= limit.least) return {Level::fine, limit.subject, text};
  return {limit.if_lower, limit.subject, text + ", and " + limit.consequence, limit.remedy};
}

Finding mappings() {
  constexpr long usual = 65530;
  const long most = std::atol(contents_of("/proc/sys/vm/max_map_count").c_str());
  if (most == 0) return {Level::fine, "mappings", "no limit is known"};
  return {most >= usual ? Level::fine : Level::warning, "mappings",
          "the limit is " + std::to_string(most),
          "sysctl vm.max_map_count=" + std::to_string(usual)};
}

/// Binding it to find out could take it from a fabric that is just starting.
Finding udp_port() {
  for (const char* table : {"/proc/self/net/udp", "/proc/self/net/udp6"}) {
    std::istringstream rows(contents_of(table));
    for (std::string number, local, rest; rows >> number >> local && std::getline(rows, rest);) {
      if (!local.ends_with(":12B7")) continue;
      return {Level::warning, "UDP port 4791", "in use; only --listen needs it",
              "end its owner (see ss -uap 'sport = 4791'; rdma_rxe holds it in the kernel), or "
              "give --listen another address"};
    }
  }
  return {Level::fine, "UDP port 4791", "free for --listen"};
}

Finding host_namespaces() {
  const Outcome<> tried = daemon::try_namespaces();
  if (tried) return {Level::fine, "namespaces", "each of --hosts has its own network and /dev/shm"};
  const bool apparmor =
      contents_of("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1\n";
  return {
      Level::warning, "namespaces",
      "--hosts will share this machine's TCP ports and /dev/shm: " + tried.error().text,
      apparmor
          ? "sysctl kernel.apparmor_restrict_unprivileged_userns=0"
          : "in Docker, add --security-opt seccomp=unconfined --security-opt "
            "apparmor=unconfined --security-opt systempaths=unconfined; elsewhere, allow "
            "user namespaces (sysctl user.max_user_namespaces) and the modules veth and bridge"};
}

}  // namespace

std::vector<Finding> examine_machine() {
  std::vector<Finding> findings{
      library("libibverbs", 1, Level::problem, "RDMA programs"),
      library("librdmacm", 1, Level::warning, "programs that use rdma_cm"),
      library("libibumad", 3, Level::warning, "perftest, opensm and the diagnostics"),
      shared_memory(),
      own_memory(),
      bulk_path(),
      process_descriptors()};
  for (const Limit& limit : limits) findings.push_back(check(limit));
  findings.push_back(mappings());
  findings.push_back(udp_port());
  findings.push_back(host_namespaces());
  return findings;
}

}  // namespace softhca::cli
