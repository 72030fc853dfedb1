// The programs of a fabric as faults know them: whom `process=` means, and their flows' labels.
#pragma once

#include <map>
#include <string>

#include "adapter/shared_fabric.hpp"

namespace softhca::fabric {
struct Rule;
}

namespace softhca::engine {

/// It leaves the shared state alone while the fabric has no fault.
class Roster {
 public:
  explicit Roster(const adapter::SharedFabric& fabric) : fabric_(fabric) {}

  /// `host` is empty in a fabric without hosts.
  void add(ProcessId process, int pid, const std::string& name, const std::string& host);
  void remove(ProcessId process);
  void modified(ProcessId owner, const adapter::AdapterState& adapter, Qpn qp,
                const QpChange& change);

  /// For a fault that is not yet in force.
  void introduce_to(fabric::Rule& rule) const;

 private:
  struct Program {
    int pid = 0;
    std::string name;
    /// What it has in common with other runs of the same program, and what sets it apart.
    std::uint64_t kind = 0, label = 0;
    /// How often it has taken a QP into use.
    std::uint64_t qps = 0;
  };

  void introduce(ProcessId process, const Program& program, fabric::Rule& rule) const;

  const adapter::SharedFabric& fabric_;
  std::map<ProcessId, Program> programs_;
  /// How many of each kind have ended. Those that overlap in time get the same label, whichever
  /// comes first, and a program that is run again gets another.
  std::map<std::uint64_t, std::uint64_t> ended_;
};

}  // namespace softhca::engine
