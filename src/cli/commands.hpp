// The commands, with their options parsed. Each returns the process's exit status.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "abi/control/fabric_directory.hpp"
#include "base/complaint.hpp"
#include "config/options.hpp"
#include "config/suppressions.hpp"

namespace softhca::cli {

using control::FabricDirectory;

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
  std::optional<std::string> host;
  std::optional<std::string> devices;
  std::optional<std::string> no_access;
  std::optional<std::string> memory;
  std::optional<std::string> report, trace, suppressions_file;
  std::vector<config::Suppression> suppressions;
  bool quiet = false;
  bool sticky = false;
  bool mount_sysfs = false;
  std::vector<std::string> command;
};

struct DaemonOptions {
  std::string directory;
  bool is_private = false;
};

/// Returns only if the program could not be started.
int run(RunOptions options);
/// `words` are the whole command line, without `--repeat`, `--seed` and `--private`.
int run_repeatedly(RunOptions options, std::uint64_t runs, std::vector<std::string> words);
int list_fabrics(bool as_json);
int status(const FabricDirectory& fabric, bool as_json);
int log(const FabricDirectory& fabric, bool follow, bool as_json);
/// With 0 frames it goes on until it is ended, or prints one if there is no terminal.
int top(const FabricDirectory& fabric, double interval_seconds, std::uint64_t frames);
int down(const FabricDirectory& fabric);
int switch_port(const FabricDirectory& fabric, const std::string& port, bool up);
int set_functions(const FabricDirectory& fabric, const std::string& device,
                  const std::string& count);
/// `row` is a number or "none".
int map_pkey(const FabricDirectory& fabric, const std::string& port, const std::string& index,
             const std::string& row);
int change_host(const FabricDirectory& fabric, const std::string& name, const std::string& change);
int add_fault(const FabricDirectory& fabric, const std::string& spec);
int list_faults(const FabricDirectory& fabric, bool json);
/// No ids: all.
int clear_faults(const FabricDirectory& fabric, const std::vector<std::string>& words);
int serve(const DaemonOptions& options);

/// Prints one line on standard error, and returns `exit_status`.
int fail(const Complaint& complaint, int exit_status = exit_failure);
inline int exit_status_of(const Outcome<>& outcome) { return outcome ? 0 : fail(outcome.error()); }
void warn(const std::string& text);

}  // namespace softhca::cli
