// Files and lines for the frames of a backtrace, from a program's debugging information.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

struct Dwfl;
struct Dwfl_Module;

namespace softhca::daemon {

/// Each string is empty, and `line` 0, where that is not known.
struct Frame {
  std::string function;
  /// The path of the program or the library.
  std::string module;
  /// In the module's own addresses, as addr2line takes them.
  std::uint64_t address = 0;
  std::string file;
  std::uint32_t line = 0;
};

/// It loads libdw when it is first asked, and does without it if the machine has none.
class SourceLines {
 public:
  /// The functions that were inlined at that place, the innermost first, and then the frame itself.
  std::vector<Frame> resolve(int pid, Frame frame);

 private:
  struct Module {
    std::shared_ptr<Dwfl> session;
    Dwfl_Module* module = nullptr;
  };

  Dwfl_Module* load(int pid, const std::string& path);

  /// By device, inode and time of change.
  std::map<std::tuple<std::uint64_t, std::uint64_t, std::int64_t, std::int64_t>, Module> modules_;
};

}  // namespace softhca::daemon
