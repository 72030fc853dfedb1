// `run --report`: what has happened in a run, as JSON or as JUnit's XML.
#pragma once

#include "cli/run_log.hpp"

namespace softhca::cli {

struct RunResult {
  std::vector<std::string> command;
  /// As from waitpid.
  int status = 0;
  std::optional<std::uint64_t> seed;
  bool strict = false;
  double seconds = 0;
  RunRecords records;

  /// The checks that have changed what the programs saw without a report, each once.
  [[nodiscard]] std::vector<std::string> silent_checks() const;
};

std::string json_report(const RunResult& result);
std::string junit_report(const RunResult& result);

}  // namespace softhca::cli
