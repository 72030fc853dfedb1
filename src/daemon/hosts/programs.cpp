#include "daemon/hosts/programs.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <map>
#include <optional>

#include "abi/control/hosts.hpp"
#include "base/directory.hpp"
#include "config/files.hpp"
#include "daemon/threads.hpp"

namespace softhca::daemon {
namespace {

constexpr std::size_t max_environment = std::size_t{16} << 20;

struct SeenProcess {
  pid_t parent = 0;
  std::optional<std::size_t> host;
};

std::optional<std::size_t> marked_host(std::span<const HostMarks> hosts,
                                       const std::string& folder) {
  struct stat uts {};
  if (::stat((folder + "/ns/uts").c_str(), &uts) != 0) return std::nullopt;
  auto found = std::ranges::find(hosts, uts.st_ino, &HostMarks::uts);
  if (found == hosts.end()) {
    const std::string environment =
        '\0' + config::read_file(folder + "/environ", max_environment).value_or("");
    const std::string start = '\0' + std::string(control::boot_variable) + "=";
    const std::size_t at = environment.find(start);
    if (at == environment.npos) return std::nullopt;
    const std::string_view boot_id = environment.c_str() + at + start.size();
    found = std::ranges::find_if(
        hosts, [&](const HostMarks& host) { return boot_id == host.boot_id.data(); });
  }
  return found != hosts.end() ? std::optional(found - hosts.begin()) : std::nullopt;
}

std::map<pid_t, SeenProcess> list_processes(std::span<const HostMarks> hosts) {
  std::map<pid_t, SeenProcess> seen;
  for (const std::filesystem::path& folder : entries_of("/proc")) {
    const pid_t pid = std::atoi(folder.filename().c_str());
    if (const auto status = pid > 0 ? read_task_status(folder) : std::nullopt) {
      seen[pid] = {status->parent, marked_host(hosts, folder)};
    }
  }
  return seen;
}

}  // namespace

Pids programs_on(std::span<const HostMarks> hosts, const HostChoice& chosen) {
  const std::map<pid_t, SeenProcess> seen = list_processes(hosts);
  Pids programs;
  for (const auto& [pid, process] : seen) {
    const SeenProcess* nearest = &process;
    // A pid that was reused during the look could close a circle.
    for (std::size_t steps = 0; !nearest->host && steps < seen.size(); ++steps) {
      const auto parent = seen.find(nearest->parent);
      if (parent == seen.end()) break;
      nearest = &parent->second;
    }
    if (nearest->host && chosen(*nearest->host)) programs.insert(pid);
  }
  return programs;
}

Pids stop_all(const std::function<Pids()>& find) {
  constexpr int most_looks = 64;
  Pids stopped;
  for (int look = 0; look < most_looks; ++look) {
    Pids fresh = find();
    std::erase_if(fresh, [&](pid_t pid) { return stopped.contains(pid); });
    if (fresh.empty()) break;
    signal_all(fresh, SIGSTOP);
    stopped.merge(fresh);
  }
  return stopped;
}

void signal_all(const Pids& programs, int signal) {
  for (const pid_t pid : programs) ::kill(pid, signal);
}

}  // namespace softhca::daemon
