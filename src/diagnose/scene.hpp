// The fabric as a debugger sees it: its objects as they are now, and those that have just gone.
// It takes no lock, so a running program's counts may be a moment old.
#pragma once

#include <deque>
#include <map>

#include "adapter/qp_core.hpp"
#include "diagnose/words.hpp"
#include "engine/core.hpp"

namespace softhca::daemon {

using engine::QpName;
using engine::RequestFacts;

/// A QP that exists. Good until the next command.
class Qp {
 public:
  Qp(adapter::Adapter& adapter, const adapter::QpCore& core) : adapter_(&adapter), core_(&core) {}

  [[nodiscard]] adapter::Adapter& adapter() const { return *adapter_; }
  [[nodiscard]] const adapter::QpCore& core() const { return *core_; }
  [[nodiscard]] adapter::QpRecord& record() const { return core_->record(); }
  [[nodiscard]] const transport::Parameters& parameters() const {
    return record().connection.parameters;
  }
  [[nodiscard]] QpName name() const { return {adapter_->state().index, core_->identity()}; }
  [[nodiscard]] Qpn number() const { return core_->number(); }
  [[nodiscard]] QpType type() const { return core_->type(); }
  [[nodiscard]] QpState state() const { return record().connection.state.load(); }
  /// Of an XRC target: the first that has opened it.
  [[nodiscard]] ProcessId owner() const;
  [[nodiscard]] bool has_received() const;

  /// Requests that have been posted and have not ended.
  [[nodiscard]] std::uint32_t sends_outstanding() const;
  [[nodiscard]] std::optional<RequestFacts> oldest_request() const;
  /// How many of the newest requests ask for no completion, up to `most`.
  [[nodiscard]] std::uint32_t unsignaled_run(std::uint32_t most) const;

 private:
  adapter::Adapter* adapter_;
  const adapter::QpCore* core_;
};

struct Receives {
  std::uint32_t consumed = 0;
  std::uint32_t waiting = 0;
};
/// Of its own queue, or of its SRQ.
Receives receives_of(const Qp& qp);
Receives receives_of(adapter::Adapter& adapter, const adapter::SrqRecord& srq);
std::uint32_t completions_unread(adapter::Adapter& adapter, adapter::Cqn cq);
/// As in "mlx4_0:1".
std::string port_name(const adapter::Adapter& adapter, PortNumber port);
std::string cq_name(adapter::Cqn cq);

class Scene {
 public:
  /// How many processes, QPs and keys are remembered after they have gone.
  static constexpr std::size_t memory = 8192;

  struct Program {
    int pid = 0;
    std::string name;
    /// Empty in a fabric without hosts.
    std::string host;
    std::optional<Instant> ended;
    /// The address of its control::WaitTable.
    std::uint64_t waits = 0;
    /// Of its last command that failed.
    Reason refusal;
    /// The last QP that it destroyed had never left RESET, and it has modified none since.
    bool tried_qp_out = false;
  };

  /// Only for the QPs of which there is something to say.
  struct QpNotes {
    std::optional<Instant> moved_to_error;
    /// That was rdma_disconnect's doing.
    bool disconnected = false;
    /// A path MTU that the port has cut down.
    std::optional<Mtu> asked_mtu;
    /// What has put it into ERR or SQE, as in "send completed with IBV_WC_RETRY_EXC_ERR".
    std::string failure;
    /// Why its peer has refused its last request.
    Lines refusal;
    /// The headline and the cause of its last failure or drop.
    std::string last_error;
    std::uint64_t errors = 0;
    /// The receives that were still posted at its last move to RESET, and at the one under way.
    std::uint32_t discarded_receives = 0, discarding = 0;
  };

  struct Departure {
    std::uint32_t adapter;
    /// A QP's number, or a key.
    std::uint32_t number;
    ObjectKind kind;
    ProcessId owner;
    Instant when;
    /// It went because its context did.
    bool closed;
    /// Of a QP.
    bool had_received;
  };

  struct RemovedGid {
    std::uint32_t adapter;
    PortNumber port;
    std::size_t index;
    Gid gid;
    Instant when;
  };

  explicit Scene(engine::Core& core) : core_(core) {}

  void attached(ProcessId process, int pid, const std::string& name, const std::string& host);
  void ended(ProcessId process);
  /// The move may yet fail.
  void resetting(const Qp& qp);
  void modified(const Qp& qp, const QpChange& asked);
  void destroyed(const adapter::Object& object);
  /// Notices the GIDs that Ethernet ports have lost.
  void follow_addresses();

  [[nodiscard]] engine::Core& core() const { return core_; }
  /// Null unless it is a program, and remembered.
  Program* program(ProcessId process);
  [[nodiscard]] const Program* program(ProcessId process) const;
  [[nodiscard]] const std::map<ProcessId, Program>& programs() const { return programs_; }
  [[nodiscard]] bool has_programs() const { return programs_.size() != ended_.size(); }
  /// From the memory of a process. False if that fails.
  bool read(ProcessId process, std::uint64_t address, std::span<std::byte> to) const;

  [[nodiscard]] std::optional<Qp> find(QpName name) const;
  /// On any adapter.
  [[nodiscard]] std::optional<Qp> find(Qpn number) const;
  /// The QP that a connected QP's packets are for, if that is in this fabric.
  [[nodiscard]] std::optional<Qp> peer_of(const Qp& qp) const;
  [[nodiscard]] std::vector<Qp> qps_of(ProcessId process) const;
  [[nodiscard]] std::vector<const adapter::Context*> contexts_of(ProcessId process) const;

  QpNotes& notes(QpName qp) { return notes_[qp]; }
  [[nodiscard]] const QpNotes& notes(QpName qp) const;
  [[nodiscard]] const Departure* former_qp(Qpn number) const;
  [[nodiscard]] const Departure* former_key(std::uint32_t adapter, std::uint32_t key) const;

  /// The latest last.
  [[nodiscard]] const std::deque<RemovedGid>& removed_gids() const { return removed_gids_; }

  /// As in "process 4121 (server)".
  [[nodiscard]] std::string who(ProcessId process) const;
  /// As in "QP 0x4a of process 4121 (server)".
  [[nodiscard]] std::string who(const Qp& qp) const;
  /// As in "12 ms earlier".
  [[nodiscard]] std::string ago(Instant when) const;

 private:
  engine::Core& core_;
  std::map<ProcessId, Program> programs_;
  std::deque<ProcessId> ended_;
  std::map<QpName, QpNotes> notes_;
  std::deque<Departure> former_qps_, former_keys_;
  std::deque<RemovedGid> removed_gids_;
  /// The ports' GIDs, as they were at this topology.
  std::map<std::pair<std::uint32_t, PortNumber>, std::vector<Gid>> gids_;
  std::uint32_t topology_ = 0;
};

}  // namespace softhca::daemon
