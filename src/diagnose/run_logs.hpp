// What the daemon appends to the logs of the runs that report or trace; see control/recording.hpp.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "diagnose/journal.hpp"
#include "diagnose/scene.hpp"

namespace softhca::daemon {

/// The fields that `softhca log --json` and a report have in common.
nlohmann::ordered_json json_of_entry(const Journal::Entry& entry);

/// Each call does nothing for a process whose run keeps no log.
class RunLogs {
 public:
  explicit RunLogs(const Scene& scene) : scene_(scene) {}

  void open(ProcessId process, UniqueFd file, std::uint64_t run, bool traced);
  /// While its objects are still there.
  void close(ProcessId process);
  /// Writes the figures of all processes, as they are now.
  void sum_up_all();

  [[nodiscard]] std::vector<config::Suppression> suppressions_of(ProcessId process) const;
  void count_suppressed(ProcessId process);
  void add(ProcessId process, const Journal::Entry& entry);
  void add(const link::StruckPacket& packet, Instant when);

  /// For the trace, if `state` is not the one that it had at the last call.
  void note_state(const Qp& qp, QpState state);
  void destroyed(const Qp& qp);

 private:
  struct Log {
    UniqueFd file;
    std::uint64_t run = 0;
    bool traced = false;
    std::uint64_t suppressed = 0;
    /// Of the QPs that have gone.
    adapter::TrafficTotals traffic;
    std::uint64_t retries = 0;
    std::map<QpName, QpState> states;
  };

  /// Unless the file has `most_bytes` already.
  void append(ProcessId process, const Log& log, const char* type, nlohmann::ordered_json record,
              std::uint64_t most_bytes) const;
  void collect_struck_packets() const;
  void sum_up(ProcessId process, const Log& log) const;

  const Scene& scene_;
  std::map<ProcessId, Log> logs_;
};

}  // namespace softhca::daemon
