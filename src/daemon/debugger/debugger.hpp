// The daemon as a debugger: it hears of all that goes wrong, and tells the program that suffers it.
#pragma once

#include "abi/control/explaining.hpp"
#include "daemon/debugger/journal.hpp"
#include "engine/core.hpp"

namespace softhca::daemon {

class Debugger final : private engine::Witness {
 public:
  explicit Debugger(engine::Core& core);
  Debugger(const Debugger&) = delete;
  Debugger& operator=(const Debugger&) = delete;
  ~Debugger();

  void attached(ProcessId process, int pid, const std::string& name);
  /// Before its objects go.
  void ended(ProcessId process);

  Result<> explain(control::Message& request, control::Message& reply);
  Result<> inspect(const control::Inspection& inspection, control::Message& reply);

 private:
  void report(const engine::Incident& incident) override;
  void tell(ProcessId reader, Tone tone, std::string_view text) override;
  void waits(engine::QpName qp) override;

  engine::Core& core_;
  Journal journal_;
};

}  // namespace softhca::daemon
