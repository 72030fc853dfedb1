// A run's side of its log, to which daemons append what they have to say about its programs.
#pragma once

#include "base/system.hpp"
#include "config/suppressions.hpp"
#include "diagnose/json.hpp"

namespace softhca::cli {

/// A line of the log.
using Record = Json;

/// What a run's programs, and those of the runs inside it, have left.
struct RunRecords {
  std::vector<Record> findings, warnings, explanations;
  /// The latest of each process.
  std::vector<Record> processes;
  /// State changes and faults, if the run is traced.
  std::vector<Record> events;
};

class RunLog {
 public:
  /// Joins the log of the enclosing run, or makes one in `directory`. The programs that this
  /// process starts find it in their environment.
  static Outcome<RunLog> open(const std::string& directory,
                              std::span<const config::Suppression> suppressions);

  [[nodiscard]] int descriptor() const { return file_.get(); }
  /// Also removes the file, if this run has made it.
  [[nodiscard]] RunRecords finish() const;

 private:
  /// Calls `visit(offset, record)` for each line from `offset` on, until that says false.
  template <class Visitor>
  void read_from(std::uint64_t offset, Visitor visit) const;

  UniqueFd file_;
  std::string path_;
  std::uint64_t id_ = 0;
};

/// Never in the place of a standard stream that the caller had closed.
UniqueFd above_standard_streams(UniqueFd file);
/// A new file in a fabric's directory, which all who are let in there can write. It completes
/// `path`, which ends in XXXXXX.
Outcome<UniqueFd> create_shared(std::string& path);

}  // namespace softhca::cli
