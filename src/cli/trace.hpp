// `run --trace`: the buffer that programs write their events to.
#pragma once

#include "cli/run_log.hpp"

namespace softhca::cli {

class Trace {
 public:
  /// The programs that this process starts find it in their environment.
  static Outcome<Trace> create(const std::string& directory);

  /// Removes the buffer, and gives the timeline in Chrome's JSON format, with `origin` as time 0.
  [[nodiscard]] std::string finish(const RunRecords& records, Instant origin) const;

 private:
  std::string path_;
  Mapping buffer_;
};

}  // namespace softhca::cli
