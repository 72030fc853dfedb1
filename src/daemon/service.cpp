// The fabric that the daemon serves: its hosts and devices, and what changes them.
#include "daemon/service.hpp"

#include <sys/eventfd.h>
#include <sys/stat.h>

#include "abi/control/functions.hpp"
#include "abi/control/lifetime.hpp"
#include "abi/control/replies.hpp"
#include "abi/netlink/commands.hpp"
#include "abi/netlink/devlink.hpp"
#include "base/chance.hpp"
#include "base/complaint.hpp"
#include "base/text.hpp"
#include "config/files.hpp"
#include "config/hosts.hpp"
#include "config/strict_option.hpp"
#include "daemon/faults.hpp"
#include "daemon/function_count.hpp"
#include "daemon/hosts/cluster.hpp"
#include "daemon/links.hpp"
#include "daemon/netlink_inventory.hpp"
#include "daemon/port_switch.hpp"
#include "daemon/processes.hpp"
#include "daemon/publishing.hpp"
#include "daemon/stand_in_sockets.hpp"
#include "daemon/udp_listener.hpp"
#include "diagnose/debugger.hpp"
#include "embedded/runtime.hpp"
#include "engine/strict.hpp"
#include "engine/tap/tap_keeper.hpp"
#include "engine/wire.hpp"
#include "host/host.hpp"
#include "model/catalog.hpp"

namespace softhca::daemon {
namespace {

using namespace std::chrono_literals;
using control::Message;
using control::Request;

/// However short a QP's timers are, the daemon leaves the processor to the programs for this long.
constexpr Duration least_rest = 50us;

constexpr Duration counter_period = 100ms;

/// Short enough to type again.
std::uint64_t fresh_seed() {
  return Chance(monotonic_now().time_since_epoch().count()).below(1'000'000'000);
}

/// librdmacm lists devices by index, and libfabric fails if the first has no IP address.
void put_ethernet_first(engine::Core& core, const DeviceSet& of_host) {
  const auto found = std::ranges::find_if(core.adapters(), [&](adapter::Adapter& adapter) {
    return adapter.present() && of_host.has(adapter.state().index) &&
           std::ranges::any_of(adapter.ports(), &adapter::Port::ethernet);
  });
  if (found != core.adapters().end())
    std::swap(found->kernel_index, core.adapters()[of_host.first()].kernel_index);
}

class FabricService final : public Service, private netlink::LinkEditor {
 public:
  FabricService(std::unique_ptr<UdpListener> network, std::unique_ptr<engine::Core> core,
                UniqueFd wake)
      : network_(std::move(network)), core_(std::move(core)), wake_(std::move(wake)) {}

  Result<> start(const std::string& directory, const config::Description& description,
                 const std::vector<GidEntry>& host_gids) {
    const std::vector<AdapterSpec> adapters = config::adapters_of(description);
    const std::size_t described = model::functions_of(adapters).size();
    for (adapter::Adapter& adapter : core_->adapters()) {
      if (adapter.state().index >= described) adapter.remove();
    }
    SOFTHCA_LET(mads, mad::MadLayer::open(embedded::attach(*core_)));
    // A peer on another machine must not take a new daemon's connections for the last one's, nor
    // a stranger guess their PSNs.
    const std::uint64_t seed = network_->socket() != nullptr
                                   ? adapter::secret_number()
                                   : core_->now().time_since_epoch().count();
    for (std::size_t index = 0; const model::Function& function : model::functions_of(adapters)) {
      if (function.host == hosts_.size())
        SOFTHCA_TRY(add_host(directory, function.adapter->host, seed));
      SOFTHCA_TRY(hosts_.back().add_adapter(core_->adapters()[index++], function.adapter->netdev));
    }
    for (host::Host& host : hosts_) host.cm_tables().all_hosts = cm_tables_;
    management_.emplace(*core_, std::move(mads), hosts_.front().cm_tables(), seed);
    debugger_.watch(management_->rdma_cm());
    processes_.emplace(*core_, *management_, debugger_);
    if (description.has_hosts()) {
      cluster_.emplace(*core_, hosts_, management_->rdma_cm().cm(),
                       std::bind_front(&Processes::pids_on, &*processes_), directory);
      SOFTHCA_TRY(cluster_->start(description));
    }
    give_gids(host_gids);
    SOFTHCA_LET(poller, Poller::create());
    stand_ins_.emplace(std::move(poller));
    SOFTHCA_TRY(start_taps(*core_, description));
    SOFTHCA_TRY(publish_devices(trees_, *core_));
    return publish_mad_devices(trees_, *core_);
  }

  std::optional<Message> handle(const Caller& caller, Message& request) override {
    processes_->notice_endings();
    Message reply;
    const Result<> served = serve(caller, request, reply);
    if (served) return reply;
    if (served.error().is<reasons::Busy>()) return std::nullopt;
    if (const Process* process = processes_->at(caller.connection)) {
      debugger_.refused(process->process(), served.error());
    }
    return Message{.header = {.error = served.error().error_number()}};
  }

  void disconnected(ConnectionId connection) override { processes_->disconnected(connection); }
  void hung_up(ConnectionId connection) override { processes_->hung_up(connection); }

  Instant step(Instant now) override {
    Instant deadline = processes_->step(now);
    if (cluster_) deadline = std::min(deadline, cluster_->step(now));
    deadline = std::min(deadline, settle(now));
    network_->watch(*core_);
    static_cast<void>(publish_changed_ports(trees_, *core_));
    deadline = std::min(deadline, debugger_.step(now));
    deadline = std::min(deadline, keep_counters_fresh(now));
    if (deadline == never) return never;
    const Instant rested = std::max(deadline, now + least_rest);
    if (!is_tapped(core_->fabric(), fabric::Tap::packets)) return rested;
    return std::min(rested, core_->taps().urgent_deadline());
  }

  [[nodiscard]] int wake_descriptor() const override { return wake_.get(); }
  [[nodiscard]] int network_descriptor() const override { return network_->arrivals(); }

  void set_host_gids(const std::vector<GidEntry>& gids) override {
    give_gids(gids);
    static_cast<void>(publish_devices(trees_, *core_));
  }

  [[nodiscard]] StandInSockets* stand_ins() override { return &*stand_ins_; }

  void shut_down() override {
    if (cluster_) cluster_->power_off();
    for (adapter::Adapter& adapter : core_->adapters()) adapter.fail();
    core_->step(monotonic_now());
  }

 private:
  /// A fabric without hosts has one without a name: the machine.
  Result<> add_host(const std::string& directory, const std::string& name, std::uint64_t seed) {
    const std::size_t index = hosts_.size();
    cm::HostTables& tables = hosts_.emplace_back(seed + index).cm_tables();
    cm_tables_.push_back(&tables);
    for (const adapter::Adapter& adapter : core_->adapters()) {
      if (adapter.state().host != index) tables.devices.remove(adapter.state().index);
    }
    put_ethernet_first(*core_, tables.devices);
    const std::string folder =
        name.empty() ? directory : directory + std::string(control::host_folder_prefix) + name;
    if (!name.empty() && ::mkdir(folder.c_str(), 0755) != 0) return refuse_with_errno();
    SOFTHCA_LET(tree, sysfs::Tree::create(folder));
    SOFTHCA_TRY(tree.add_rdma_cm(RDMA_USER_CM_ABI_VERSION));
    // A program's view is also what tells its host.
    return trees_.emplace_back(std::move(tree)).add_view(tables.devices);
  }

  /// Flushes, events and datagrams lead to a few more; what is left then waits its turn.
  Instant settle(Instant now) {
    for (int round = 0; round < 5; ++round) {
      const Instant engine_due = core_->step(now);
      const Instant agents_due = management_->step(now);
      if (!core_->woken()) return std::min(engine_due, agents_due);
    }
    return now;
  }

  Result<> serve(const Caller& caller, Message& request, Message& reply) {
    switch (request.header.request) {
      case Request::status: return report_status(reply);
      case Request::set_port:
        return set_port(load_prefix<control::PortSwitch>(request.body), reply);
      case Request::explain: return debugger_.explain(request, reply);
      case Request::inspect:
        return debugger_.inspect(load_prefix<control::Inspection>(request.body), reply);
      case Request::fault:
        reply = serve_fault_request(*core_, request.body);
        return publish_changed_ports(trees_, *core_);
      case Request::refresh_counters: return publish_counters(trees_, *core_);
      case Request::open_netlink: return open_netlink(request.body, reply);
      case Request::open_function_count:
        return open_function_count(load_prefix<std::uint64_t>(request.body), reply);
      case Request::set_functions:
        return set_named_functions(load_prefix<control::FunctionCount>(request.body), reply);
      case Request::map_pkey:
        return set_pkey_view(load_prefix<control::PkeyMapping>(request.body), reply);
      case Request::add_view: return add_view(load_prefix<DeviceSet>(request.body), reply);
      case Request::host:
        if (!cluster_) return refuse(reasons::SystemError{EINVAL});
        return cluster_->serve(caller.pid, load_prefix<control::HostRequest>(request.body), reply);
      case Request::find_fabric: return find_fabric(reply);
      default: return processes_->serve(caller, request, reply);
    }
  }

  Result<> open_netlink(ByteView opening, Message& reply) {
    const auto asker = load_prefix<control::NetlinkOpening>(opening);
    if (asker.devlink != 0 && netlink::devlink_devices(inventory(), asker.devices).empty()) {
      return refuse(reasons::SystemError{ENODEV});
    }
    SOFTHCA_LET(socket, stand_ins_->open([this, asker](ByteView datagram) {
      return netlink::answer(inventory(), asker, datagram, this);
    }));
    reply.descriptors.push_back(std::move(socket));
    return {};
  }

  NetlinkInventory inventory() {
    return {*core_, management_->rdma_cm(), std::bind_front(&Processes::pid_of, &*processes_)};
  }

  Result<> find_fabric(Message& reply) {
    SOFTHCA_TRY(control::add_copies(reply, {core_->fabric().file(), wake_.get()}));
    const auto* socket = network_->socket();
    return socket != nullptr ? control::add_copies(reply, {socket->descriptor()}) : Result<>{};
  }

  Result<> report_status(Message& reply) {
    const std::string report = status_report(*core_, *management_, debugger_, processes_->all(),
                                             cluster_ ? &*cluster_ : nullptr);
    return control::reply_with_file(reply, std::as_bytes(std::span(report)));
  }

  Result<> set_port(const control::PortSwitch& change, Message& reply) {
    const Outcome<> switched =
        switch_port(*core_, field_text(change.device), change.port, change.up != 0);
    if (switched) return publish_devices(trees_, *core_);
    reply = control::refusal(ENODEV, switched.error().text);
    return {};
  }

  Result<> set_pkey_view(const control::PkeyMapping& mapping, Message& reply) {
    const Outcome<> mapped = map_pkey(*core_, field_text(mapping.device), mapping);
    if (mapped) return publish_devices(trees_, *core_);
    reply = control::refusal(EINVAL, mapped.error().text);
    return {};
  }

  Result<> open_function_count(std::uint64_t inode, Message& reply) {
    std::optional<std::uint32_t> index;
    for (const sysfs::Tree& tree : trees_) {
      if (!index) index = tree.owner_of_function_count(inode);
    }
    if (!index) return refuse(reasons::SystemError{EACCES});
    SOFTHCA_LET(socket, stand_ins_->open(function_count_writer(std::bind_front(
                            &FabricService::set_functions, this, &core_->adapters()[*index]))));
    reply.descriptors.push_back(std::move(socket));
    return {};
  }

  Result<> set_named_functions(const control::FunctionCount& wanted, Message& reply) {
    const auto physical = check_function_count(*core_, field_text(wanted.device), wanted.count);
    if (physical) return set_functions(*physical, wanted.count);
    reply = control::refusal(EINVAL, physical.error().text);
    return {};
  }

  Result<> set_functions(adapter::Adapter* physical, std::uint32_t count) {
    SOFTHCA_TRY(physical->check_virtual_functions(count));
    std::vector<std::uint32_t> leaving;
    for (const adapter::Adapter* function : physical->virtual_functions) {
      if (count == 0 && function->present()) leaving.push_back(function->state().index);
    }
    return change_devices(leaving, [&] { return physical->set_virtual_functions(count); });
  }

  Result<> add_link(std::string_view name, std::string_view type,
                    std::string_view interface) override {
    if (cluster_) return refuse(reasons::SystemError{EOPNOTSUPP});
    // Linux has one link for each interface.
    for (const auto& [index, taken] : link_interfaces_) {
      if (taken == interface) return refuse(reasons::SystemError{EEXIST});
    }
    SOFTHCA_LET(link, find_spare_link(*core_, name, type, interface));
    return change_devices({}, [&]() -> Result<> {
      SOFTHCA_TRY(hosts_.front().add_adapter(*link, std::string(interface)));
      link_interfaces_[link->state().index] = interface;
      give_gids(host_gids_);
      link->restore_as(std::string(name));
      return {};
    });
  }

  Result<> delete_link(std::uint32_t device) override {
    if (cluster_) return refuse(reasons::SystemError{EOPNOTSUPP});
    adapter::Adapter& link = core_->adapters()[device];
    if (!is_link(link)) return refuse(reasons::SystemError{EINVAL});
    return change_devices({device}, [&] {
      link.remove();
      link_interfaces_.erase(device);
      hosts_.front().remove_adapter(link);
      give_gids(host_gids_);
      return Result<>{};
    });
  }

  /// `change` adds devices, or removes those that are `leaving`.
  Result<> change_devices(const std::vector<std::uint32_t>& leaving,
                          const std::function<Result<>()>& change) {
    for (const std::uint32_t index : leaving) management_->prepare_removal(index);
    settle(core_->now());
    SOFTHCA_TRY(change());
    // Programs find their flushes before they hear that there will be no more events.
    settle(core_->now());
    for (const std::uint32_t index : leaving) processes_->adapter_removed(index);
    SOFTHCA_TRY(publish_devices(trees_, *core_));
    SOFTHCA_TRY(publish_mad_devices(trees_, *core_));
    return management_->mads().follow_adapters();
  }

  Result<> add_view(const DeviceSet& asked, Message& reply) {
    // Bits that stand for no device must not make it another view.
    DeviceSet shown;
    for (const adapter::Adapter& adapter : core_->adapters()) {
      if (!asked.has(adapter.state().index)) shown.remove(adapter.state().index);
      if (adapter.present() || is_link(adapter) || !shown.has(adapter.state().index)) continue;
      reply = control::refusal(ENODEV, "--devices: the virtual function " + adapter.name() +
                                           " does not exist now; 'softhca vfs' makes it");
      return {};
    }
    const Result<> added = trees_[first_adapter_in(*core_, shown).state().host].add_view(shown);
    if (added) return {};
    reply = control::refusal(added.error().error_number(),
                             "--devices: cannot make the view: " + describe(added.error()) +
                                 "; a fabric takes at most " +
                                 std::to_string(sysfs::Tree::max_views) + " different lists");
    return {};
  }

  void give_gids(const std::vector<GidEntry>& host_gids) {
    host_gids_ = host_gids;
    if (!cluster_) hosts_.front().set_addresses(network_->own_gids(host_gids));
  }

  /// For readers that keep a counter's file open. Opening one asks for a refresh by itself.
  Instant keep_counters_fresh(Instant now) {
    if (processes_->take_activity()) counters_stale_ = true;
    if (std::exchange(seen_activity_, core_->activity()) != core_->activity())
      counters_stale_ = true;
    if (!counters_stale_) return never;
    if (now < next_counters_) return next_counters_;
    static_cast<void>(publish_counters(trees_, *core_));
    // With very many QPs, summing must stay a small share of the time.
    next_counters_ = now + std::max(counter_period, 50 * (monotonic_now() - now));
    counters_stale_ = false;
    return never;
  }

  std::unique_ptr<UdpListener> network_;
  std::unique_ptr<engine::Core> core_;
  Debugger debugger_{*core_};
  /// These three by host.
  std::vector<sysfs::Tree> trees_;
  std::deque<host::Host> hosts_;
  std::vector<cm::HostTables*> cm_tables_;
  UniqueFd wake_;

  std::vector<GidEntry> host_gids_;
  /// Of the devices that `rdma link add` has made, by their indexes.
  std::map<std::uint32_t, std::string> link_interfaces_;
  std::optional<Management> management_;
  /// None in a fabric without hosts.
  std::optional<Cluster> cluster_;
  std::optional<StandInSockets> stand_ins_;
  std::optional<Processes> processes_;

  std::uint64_t seen_activity_ = 0;
  bool counters_stale_ = false;
  Instant next_counters_{};
};

}  // namespace

Result<std::unique_ptr<Service>> start_service(const std::string& directory,
                                               const config::Description& description,
                                               const std::vector<GidEntry>& host_gids) {
  auto network = std::make_unique<UdpListener>();
  if (description.listen) SOFTHCA_TRY(network->listen(*description.listen, host_gids));
  // One burst a turn, so that one program's long retry holds nobody else up.
  SOFTHCA_LET(core, engine::Core::create({.adapters = description.has_hosts()
                                                          ? config::adapters_of(description)
                                                          : with_spare_links(description.adapters),
                                          .topology = description.topology,
                                          .tuning = {.bursts_per_turn = 1,
                                                     .idle_retry_interval = least_rest,
                                                     .pacing = engine::Tuning::Pacing::by_timer},
                                          .seed = description.seed.value_or(fresh_seed()),
                                          .uplink = network->socket()}));
  core->fabric().processes().tie_to_this_thread(core->self());
  if (description.strict) {
    engine::start_strict_mode(*core, *config::parse_checks(*description.strict));
    const std::string seed = std::to_string(core->fabric().state().seed);
    if (!config::write_file(directory + control::strict_file, seed)) return refuse_with_errno();
  }
  UniqueFd wake(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wake) return refuse_with_errno();
  auto service =
      std::make_unique<FabricService>(std::move(network), std::move(core), std::move(wake));
  SOFTHCA_TRY(service->start(directory, description, host_gids));
  return service;
}

}  // namespace softhca::daemon
