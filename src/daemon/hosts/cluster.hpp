// The hosts that a fabric has made: booting, entering, freezing and crashing them, and the
// partitions of their IP network.
#pragma once

#include <deque>
#include <nlohmann/json_fwd.hpp>

#include "abi/control/hosts.hpp"
#include "abi/control/protocol.hpp"
#include "cm/rdma_cm/rdma_cm.hpp"
#include "config/description.hpp"
#include "daemon/hosts/namespaces.hpp"
#include "daemon/hosts/programs.hpp"
#include "engine/core.hpp"
#include "host/host.hpp"

namespace softhca::daemon {

class Cluster {
 public:
  /// The pids of a host's programs that have a device open.
  using Attached = std::function<Pids(std::size_t host)>;

  /// `hosts` has an element for each of the description's. `directory` is the fabric's.
  Cluster(engine::Core& core, std::deque<host::Host>& hosts, cm::RdmaCm& rdma_cm, Attached attached,
          std::string directory);

  /// Boots every host, with namespaces if all can have them.
  Result<> start(const config::Description& description);

  /// Busy while the programs have yet to stop or to end. The process `caller` is spared.
  Result<> serve(pid_t caller, const control::HostRequest& request, control::Message& reply);
  /// Follows the partitions among the faults. Returns when the next begins or ends.
  Instant step(Instant now);

  /// Kills the programs of all hosts but the first. Those go on, as in a fabric without hosts: one
  /// of them may be the script that has called `down`.
  void power_off() const;

  [[nodiscard]] nlohmann::ordered_json report() const;

 private:
  using State = adapter::HostState;

  struct Member {
    config::HostSpec spec;
    State state = State::crashed;
    HostNamespaces spaces;
    /// Those that were last told to stop or to end, and for how long to wait for them.
    Pids signalled;
    Instant patience;
  };
  /// Two hosts; or one, and no second for all others.
  using Partition = std::pair<std::size_t, std::optional<std::size_t>>;

  Result<> prepare_power_off();
  Outcome<> write_host_table() const;
  Outcome<> boot_all();
  Outcome<> boot(std::size_t host);
  Outcome<> change(pid_t caller, control::HostRequest::Action action, std::size_t host);
  Outcome<> enter(const control::HostRequest& request, control::Message& reply);
  void set_state(std::size_t host, State state);
  [[nodiscard]] Pids programs_of(std::size_t host, pid_t spared) const;
  [[nodiscard]] bool is_settled(std::size_t host) const;
  [[nodiscard]] bool are_parted(std::size_t one, std::size_t other) const;
  [[nodiscard]] Outcome<> tell_neighbours(std::size_t host) const;
  [[nodiscard]] std::string address_of(const Member& member) const;

  engine::Core& core_;
  std::deque<host::Host>& hosts_;
  cm::RdmaCm& rdma_cm_;
  Attached attached_;
  std::string directory_;
  std::vector<Member> members_;
  /// In memory that the process which outlives the daemon shares.
  std::span<HostMarks> marks_;
  std::atomic<bool>* first_is_frozen_ = nullptr;
  /// None if the machine does not allow them.
  std::optional<CommonNamespaces> common_;
  /// Why not, until somebody has been told.
  std::string obstacle_;
  std::vector<Partition> partitions_;
};

}  // namespace softhca::daemon
