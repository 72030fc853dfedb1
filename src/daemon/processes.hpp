// The daemon as the kernel driver of each program: the processes that have opened a device, their
// files, and the clean-up after them. abi/control/device_file.hpp lists the requests.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "abi/uverbs/device.hpp"
#include "daemon/death_recovery.hpp"
#include "daemon/management.hpp"
#include "daemon/process.hpp"
#include "daemon/service.hpp"
#include "diagnose/debugger.hpp"

namespace softhca::daemon {

/// A device of the host that a program with this view is on.
const adapter::Adapter& first_adapter_in(engine::Core& core, const DeviceSet& view);

class Processes {
 public:
  Processes(engine::Core& core, Management& agents, Debugger& debugger)
      : core_(core), agents_(agents), debugger_(debugger) {}

  Result<> serve(const Caller& caller, control::Message& request, control::Message& reply);
  // As in Service.
  void disconnected(ConnectionId connection);
  void hung_up(ConnectionId connection);
  Instant step(Instant now);

  /// A process without a connection has ended once its address space has gone, by exit or exec.
  void notice_endings();
  void adapter_removed(std::uint32_t index);
  /// Whether one has used a device, or has ended, since the last call.
  bool take_activity() { return std::exchange(active_, false); }

  /// Null unless it has attached.
  [[nodiscard]] Process* at(ConnectionId connection) const;
  [[nodiscard]] std::vector<const Process*> all() const;
  [[nodiscard]] std::optional<int> pid_of(ProcessId id) const;
  [[nodiscard]] std::set<pid_t> pids_on(std::size_t host) const;

 private:
  using Message = control::Message;

  Result<> attach(const Caller& caller, Message& request, Message& reply);
  Result<> resume(const Caller& caller, ProcessId id);
  Result<> serve_files(Process& process, Message& request, Message& reply);
  Result<std::unique_ptr<control::DeviceFile>> open_node(Process& process, std::string_view name,
                                                         Message& reply);
  Result<> signal_channel(ByteView ids, Message& reply);
  void clean_up();

  engine::Core& core_;
  Management& agents_;
  Debugger& debugger_;
  uverbs::Subsystem uverbs_{core_};
  DeathRecovery recovery_{core_, uverbs_.channel_writers};

  std::uint32_t last_file_ = 0;
  std::map<ConnectionId, std::unique_ptr<Process>> attached_;
  /// Those that live on without their connection.
  std::set<ConnectionId> hung_up_;
  /// Those with an object that somebody else is still using.
  std::vector<std::unique_ptr<Process>> dead_;
  std::vector<adapter::ChannelId> signalled_;
  bool active_ = false;
};

}  // namespace softhca::daemon
