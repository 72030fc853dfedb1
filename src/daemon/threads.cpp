#include "daemon/threads.hpp"

#include <filesystem>
#include <fstream>
#include <string>

namespace softhca::daemon {

bool is_stopped(int pid) {
  namespace fs = std::filesystem;
  std::error_code error;
  for (fs::directory_iterator thread("/proc/" + std::to_string(pid) + "/task", error), end;
       !error && thread != end; thread.increment(error)) {
    std::string line;
    std::getline(std::ifstream(thread->path() / "stat"), line);
    // The state follows the name, which may have any character.
    const std::string state = line.substr(std::min(line.rfind(')'), line.size()), 3);
    if (state == ") R" || state == ") D") return false;
  }
  return !error;
}

}  // namespace softhca::daemon
