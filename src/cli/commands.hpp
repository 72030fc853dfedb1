// The commands, with their options parsed. Each returns the process's exit status.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/complaint.hpp"
#include "config/options.hpp"

namespace softhca::cli {

inline constexpr int exit_failure = 1;
inline constexpr int exit_usage = 2;
inline constexpr int exit_not_executable = 126;
inline constexpr int exit_not_found = 127;

/// No name: the fabric of the enclosing `run`, or else "default".
using FabricName = std::optional<std::string>;

struct RunOptions {
  FabricName fabric;
  bool is_private = false;
  config::Wanted wanted;
  std::optional<std::string> devices;
  std::optional<std::string> memory;
  bool quiet = false;
  std::vector<std::string> command;
};

struct DaemonOptions {
  std::string directory;
  bool is_private = false;
};

/// Returns only if the program could not be started.
int run(const RunOptions& options);
int status(const FabricName& name, bool as_json);
int log(const FabricName& name, bool follow, bool as_json);
/// With 0 frames it goes on until it is ended, or prints one if there is no terminal.
int top(const FabricName& name, double interval_seconds, std::uint64_t frames);
int down(const FabricName& name);
int switch_port(const FabricName& name, const std::string& port, bool up);
int set_functions(const FabricName& name, const std::string& device, const std::string& count);
int add_fault(const FabricName& name, const std::string& spec);
int list_faults(const FabricName& name, bool json);
/// No ids: all.
int clear_faults(const FabricName& name, const std::vector<std::string>& words);
int serve(const DaemonOptions& options);

/// Prints one line on standard error, and returns `exit_status`.
int fail(const Complaint& complaint, int exit_status = exit_failure);
void warn(const std::string& text);

}  // namespace softhca::cli
