// The daemon as the kernel driver: programs, their files, and the fabric that they share.
#include "daemon/service.hpp"

#include <sys/eventfd.h>
#include <sys/stat.h>

#include "abi/control/device_nodes.hpp"
#include "abi/control/functions.hpp"
#include "abi/control/lifetime.hpp"
#include "abi/netlink/commands.hpp"
#include "abi/ucma/file.hpp"
#include "abi/umad/devices.hpp"
#include "abi/uverbs/device.hpp"
#include "base/chance.hpp"
#include "base/complaint.hpp"
#include "config/files.hpp"
#include "config/hosts.hpp"
#include "config/strict_option.hpp"
#include "daemon/aftermath.hpp"
#include "daemon/faults.hpp"
#include "daemon/function_count.hpp"
#include "daemon/hosts/cluster.hpp"
#include "daemon/links.hpp"
#include "daemon/netlink_inventory.hpp"
#include "daemon/port_switch.hpp"
#include "daemon/publishing.hpp"
#include "daemon/stand_in_sockets.hpp"
#include "daemon/threads.hpp"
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
constexpr Duration clean_up_retry = 1ms;
constexpr Duration hung_up_look = 20ms;
constexpr Duration counter_period = 100ms;

std::string_view text_in(std::span<const char> field) {
  return {field.data(), ::strnlen(field.data(), field.size())};
}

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
      : network_(std::move(network)),
        core_(std::move(core)),
        wake_(std::move(wake)),
        uverbs_{*core_} {}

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
    if (description.has_hosts()) {
      cluster_.emplace(*core_, hosts_, management_->rdma_cm().cm(),
                       std::bind_front(&FabricService::attached_on, this), directory);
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
    notice_endings();
    Message reply;
    const Result<> served = serve(caller, request, reply);
    if (served) return reply;
    if (served.error().is<reasons::Busy>()) return std::nullopt;
    if (const auto process = processes_.find(caller.connection); process != processes_.end()) {
      debugger_.refused(process->second->process(), served.error());
    }
    return Message{.header = {.error = served.error().error_number()}};
  }

  void disconnected(ConnectionId connection) override {
    auto entry = processes_.extract(connection);
    if (!entry) return;
    debugger_.ended(entry.mapped()->process());
    core_->fabric().processes().mark_dead(entry.mapped()->process());
    aftermath_.note_death();
    dead_.push_back(std::move(entry.mapped()));
    clean_up();
  }

  void hung_up(ConnectionId connection) override {
    if (processes_.contains(connection)) hung_up_.insert(connection);
    notice_endings();
  }

  Instant step(Instant now) override {
    notice_endings();
    clean_up();
    Instant deadline = hung_up_.empty() ? never : now + hung_up_look;
    if (!dead_.empty()) deadline = now + clean_up_retry;
    for (const adapter::ChannelId channel : std::exchange(signalled_, {})) core_->signal(channel);
    for (uverbs::Device* device : uverbs_.devices) {
      deadline = std::min(deadline, device->look(now));
      counters_stale_ = device->take_activity() || counters_stale_;
    }
    deadline = std::min(deadline, aftermath_.step(now));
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

  /// A device of the host that a program with this view is on.
  [[nodiscard]] const adapter::Adapter& first_of(const DeviceSet& view) const {
    return core_->adapters()[view.first() % core_->adapters().size()];
  }

  [[nodiscard]] Pids attached_on(std::size_t host) const {
    Pids pids;
    for (const auto& [connection, process] : processes_) {
      if (process->pid() > 0 && first_of(process->devices()).state().host == host) {
        pids.insert(process->pid());
      }
    }
    return pids;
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
      case Request::attach: return attach(caller, request, reply);
      case Request::find_fabric: return find_fabric(reply);
      case Request::find_file: return find_file(load_prefix<memory::FileId>(request.body), reply);
      case Request::is_stopped:
        reply.body = to_bytes(is_stopped(pid_of(load_prefix<ProcessId>(request.body)).value_or(0)));
        return {};
      case Request::empty_slots:
        if (core_->engine().site().place_waiting(load_prefix<ProcessId>(request.body))) return {};
        reply.header.error = EBUSY;
        return {};
      case Request::find_process: return find_process(load_prefix<ProcessId>(request.body), reply);
      case Request::signal_channel: return signal_channel(request.body, reply);
      default: break;
    }
    const auto process = processes_.find(caller.connection);
    if (process == processes_.end()) return refuse(reasons::NoSuchObject{ObjectKind::process, 0});
    return serve_files(*process->second, request, reply);
  }

  Result<> serve_files(Process& process, Message& request, Message& reply) {
    switch (request.header.request) {
      case Request::open_file: return open_file(process, request.body, reply);
      case Request::share_file: return share_file(process, request, reply);
      case Request::unshare_file:
        core_->files().close(process.process(), load_prefix<memory::FileId>(request.body));
        return {};
      case Request::close_file:
        return process.close(request.header.file) ? Result<>{} : refuse(reasons::Busy{});
      default: break;
    }
    control::DeviceFile* file = process.find(request.header.file);
    if (file == nullptr) return refuse(reasons::SystemError{EBADF});
    if (request.header.request == Request::add_alarm) return file->add_alarm(request);
    return request.header.request == Request::write_file ? file->write(request, reply)
                                                         : file->read(reply);
  }

  Result<> open_file(Process& process, ByteView name_bytes, Message& reply) {
    const std::string_view name = control::text_in(name_bytes);
    if (name == control::rdma_cm_node) {
      SOFTHCA_LET(file, ucma::File::open(management_->rdma_cm(), process, reply));
      reply.header.other_file = process.add(std::move(file));
      return {};
    }
    if (control::mad_node_of(name)) {
      SOFTHCA_LET(file, umad::open(management_->subnet(), name, reply));
      reply.header.other_file = process.add(std::move(file));
      return publish_changed_ports(trees_, *core_);
    }
    const auto index = control::uverbs_index_of(name);
    if (!index || *index >= core_->adapters().size() || !core_->adapters()[*index].present()) {
      return refuse(reasons::SystemError{ENOENT});
    }
    SOFTHCA_LET(device, uverbs::Device::open(uverbs_, process, core_->adapters()[*index], reply));
    reply.header.other_file = process.add(std::move(device));
    return {};
  }

  Result<> attach(const Caller& caller, Message& request, Message& reply) {
    const auto attachment = load_prefix<control::Attachment>(request.body);
    const bool resumes = attachment.resumes != ProcessId::none;
    if (request.descriptors.size() != (resumes ? 0 : 2) || processes_.contains(caller.connection)) {
      return refuse(reasons::InvalidValue{Quantity::command, raw(Request::attach)});
    }
    if (resumes) return resume(caller, attachment.resumes);
    SOFTHCA_LET(id,
                core_->admit({std::move(request.descriptors[0]), std::move(request.descriptors[1]),
                              attachment.pid, attachment.canary}));
    processes_.emplace(caller.connection,
                       std::make_unique<Process>(
                           id, caller.pid, std::string(text_in(attachment.name)), last_file_));
    const adapter::Adapter& own = first_of(attachment.devices);
    DeviceSet devices = attachment.devices;
    devices.keep_only(cm_tables_[own.state().host]->devices);
    Process& process = *processes_.at(caller.connection);
    process.confine_to(devices, host_of_device(own.name()));
    debugger_.attached(id, caller.pid, process.name(), process.host());
    reply.body = to_bytes(id);
    return {};
  }

  Result<> resume(const Caller& caller, ProcessId id) {
    const auto former = std::ranges::find_if(hung_up_, [&](ConnectionId connection) {
      const Process& process = *processes_.at(connection);
      return process.process() == id && process.pid() == caller.pid;
    });
    if (former == hung_up_.end())
      return refuse(reasons::NoSuchObject{ObjectKind::process, raw(id)});
    auto entry = processes_.extract(hung_up_.extract(former).value());
    entry.key() = caller.connection;
    processes_.insert(std::move(entry));
    return {};
  }

  /// A process without a connection has ended once its address space has gone, by exit or exec.
  void notice_endings() {
    std::erase_if(hung_up_, [&](ConnectionId connection) {
      const ProcessId id = processes_.at(connection)->process();
      if (!core_->engine().site().spaces.find(id)->process_gone()) return false;
      disconnected(connection);
      return true;
    });
  }

  [[nodiscard]] std::optional<int> pid_of(ProcessId id) const {
    for (const auto& [connection, process] : processes_) {
      if (process->process() == id) return process->pid();
    }
    return std::nullopt;
  }

  Result<> open_netlink(ByteView opening, Message& reply) {
    SOFTHCA_LET(socket,
                stand_ins_->open(std::bind_front(&FabricService::answer_netlink, this,
                                                 load_prefix<control::NetlinkOpening>(opening))));
    reply.descriptors.push_back(std::move(socket));
    return {};
  }

  std::vector<Bytes> answer_netlink(const control::NetlinkOpening& asker, ByteView datagram) {
    return netlink::answer(NetlinkInventory(*core_, management_->rdma_cm(),
                                            std::bind_front(&FabricService::pid_of, this)),
                           asker, datagram, this);
  }

  static Result<> add_copies(Message& reply, std::initializer_list<int> descriptors) {
    for (const int fd : descriptors) {
      if (!reply.descriptors.emplace_back(duplicate(fd))) return refuse_with_errno();
    }
    return {};
  }

  Result<> find_fabric(Message& reply) {
    SOFTHCA_TRY(add_copies(reply, {core_->fabric().file(), wake_.get()}));
    const auto* socket = network_->socket();
    return socket != nullptr ? add_copies(reply, {socket->descriptor()}) : Result<>{};
  }

  Result<> find_process(ProcessId id, Message& reply) {
    const memory::SpaceHandles* handles = core_->handles_of(id);
    if (handles == nullptr) return refuse(reasons::NoSuchObject{ObjectKind::process, raw(id)});
    reply.body = to_bytes(control::Attachment{handles->pid, handles->canary});
    return add_copies(reply, {handles->shared_file.get(), handles->memory_file.get()});
  }

  Result<> signal_channel(ByteView ids, Message& reply) {
    const auto channel = load_prefix<adapter::ChannelId>(ids);
    signalled_.push_back(channel);
    for (std::size_t at = sizeof channel; at < ids.size(); at += sizeof channel) {
      const auto kept = load_prefix<adapter::ChannelId>(ids.subspan(at));
      if (uverbs_.channel_writers.contains(kept)) continue;
      reply.body.insert(reply.body.end(), bytes_in(kept).begin(), bytes_in(kept).end());
    }
    const auto writer = uverbs_.channel_writers.find(channel);
    return writer == uverbs_.channel_writers.end() ? Result<>{}
                                                   : add_copies(reply, {writer->second});
  }

  Result<> share_file(const Process& process, const Message& request, Message& reply) {
    if (request.descriptors.size() != 1) return refuse(reasons::SystemError{EBADF});
    SOFTHCA_LET(id,
                core_->files().open(process.process(), request.descriptors[0],
                                    load_prefix<control::FileTerms>(request.body).writable != 0));
    reply.body = to_bytes(id);
    return {};
  }

  Result<> find_file(memory::FileId id, Message& reply) {
    SOFTHCA_LET(handle, core_->files().find(id));
    reply.body = to_bytes(control::FileTerms{handle.size, handle.writable});
    reply.descriptors.push_back(std::move(handle.file));
    return {};
  }

  Result<> report_status(Message& reply) {
    std::vector<const Process*> processes;
    for (const auto& [connection, process] : processes_) processes.push_back(process.get());
    const std::string report =
        status_report(*core_, *management_, debugger_, processes, cluster_ ? &*cluster_ : nullptr);
    SOFTHCA_LET(file, make_shared_file("softhca-status", report.size()));
    if (::pwrite(file.get(), report.data(), report.size(), 0) < 0) return refuse_with_errno();
    reply.descriptors.push_back(std::move(file));
    return {};
  }

  Result<> set_port(const control::PortSwitch& change, Message& reply) {
    const Outcome<> switched =
        switch_port(*core_, text_in(change.device), change.port, change.up != 0);
    if (switched) return publish_devices(trees_, *core_);
    reply = control::refusal(ENODEV, switched.error().text);
    return {};
  }

  Result<> set_pkey_view(const control::PkeyMapping& mapping, Message& reply) {
    const Outcome<> mapped = map_pkey(*core_, text_in(mapping.device), mapping);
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
    const auto physical = check_function_count(*core_, text_in(wanted.device), wanted.count);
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
    for (const std::uint32_t index : leaving) {
      for (const auto& [connection, process] : processes_) process->adapter_removed(index);
    }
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
    const Result<> added = trees_[first_of(shown).state().host].add_view(shown);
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

  void clean_up() {
    std::erase_if(dead_, [&](const std::unique_ptr<Process>& process) {
      if (!process->close_all()) return false;
      core_->dismiss(process->process());
      counters_stale_ = true;
      return true;
    });
  }

  /// For readers that keep a counter's file open. Opening one asks for a refresh by itself.
  Instant keep_counters_fresh(Instant now) {
    counters_stale_ =
        std::exchange(seen_activity_, core_->activity()) != core_->activity() || counters_stale_;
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
  uverbs::Subsystem uverbs_;
  Aftermath aftermath_{*core_, uverbs_.channel_writers};
  std::vector<GidEntry> host_gids_;
  /// Of the devices that `rdma link add` has made, by their indexes.
  std::map<std::uint32_t, std::string> link_interfaces_;
  std::optional<Management> management_;
  /// None in a fabric without hosts.
  std::optional<Cluster> cluster_;
  std::optional<StandInSockets> stand_ins_;
  std::uint32_t last_file_ = 0;
  std::map<ConnectionId, std::unique_ptr<Process>> processes_;
  /// Those that live on without their connection.
  std::set<ConnectionId> hung_up_;
  /// Those with an object that somebody else is still using.
  std::vector<std::unique_ptr<Process>> dead_;
  std::vector<adapter::ChannelId> signalled_;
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
