#include "daemon/threads.hpp"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "base/directory.hpp"
#include "config/files.hpp"

namespace softhca::daemon {

std::optional<TaskStatus> read_task_status(const std::filesystem::path& folder) {
  // After the name, which may have any character, come the state and the parent.
  const std::string line = config::read_file(folder / "stat", 4096).value_or("");
  const std::size_t name_end = line.rfind(')');
  if (name_end == line.npos || line.size() < name_end + 4) return std::nullopt;
  return TaskStatus{line[name_end + 2], std::atoi(line.c_str() + name_end + 4)};
}

bool is_stopped(int pid) {
  const auto threads = entries_of("/proc/" + std::to_string(pid) + "/task");
  return !threads.empty() && std::ranges::none_of(threads, [](const auto& thread) {
    const char state = read_task_status(thread).value_or(TaskStatus{}).state;
    return state == 'R' || state == 'D';
  });
}

}  // namespace softhca::daemon
