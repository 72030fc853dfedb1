#include "daemon/hosts/cluster.hpp"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "abi/control/fabric_directory.hpp"
#include "abi/control/lifetime.hpp"
#include "config/files.hpp"
#include "config/hosts.hpp"
#include "daemon/daemon.hpp"
#include "daemon/exit_watcher.hpp"
#include "daemon/hosts/ethernet.hpp"
#include "daemon/threads.hpp"
#include "fabric/tap_state.hpp"
#include "host/own_interface.hpp"

namespace softhca::daemon {
namespace {

using namespace std::chrono_literals;
using Action = control::HostRequest::Action;

/// A process that waits for its child of `vfork` never stops, if that child has.
constexpr Duration signal_patience = 2s;

constexpr std::array state_words{"running", "frozen", "crashed"};

/// Programs of the users that `--allow-user` names read it too.
Outcome<> write_public_file(const std::string& path, std::string_view text) {
  SOFTHCA_TRY(config::write_file(path, text));
  return ::chmod(path.c_str(), 0644) == 0 ? Outcome<>{} : cannot("write", path);
}

/// Not from the fabric's seed: two fabrics must never have the same.
std::string fresh_boot_id() {
  const auto draw = [] {
    return std::uint64_t{adapter::secret_number()} << 32 | adapter::secret_number();
  };
  const std::uint64_t high = draw(), low = draw();
  return fmt::format("{:08x}-{:04x}-4{:03x}-8{:03x}-{:012x}", high >> 32, high >> 16 & 0xffff,
                     high & 0xfff, low >> 52, low & 0xffffffffffff);
}

/// That of a daemon which was killed, unless it has left last words.
void remove_abandoned(const std::string& directory) {
  std::error_code error;
  const auto fabric = control::FabricDirectory::at(directory);
  if (!fabric || std::filesystem::file_size("daemon.log", error) != 0) return;
  ::shutdown(listener_descriptor, SHUT_RDWR);
  using control::RuntimeLock;
  const auto lock = RuntimeLock::acquire(*fabric, RuntimeLock::IfMissing::give_up, 2s);
  if (!lock || !*lock) return;
  if (const auto successor = (*lock)->connect(); successor && !*successor) (*lock)->remove_fabric();
}

}  // namespace

Cluster::Cluster(engine::Core& core, std::deque<host::Host>& hosts, cm::RdmaCm& rdma_cm,
                 Attached attached, std::string directory)
    : core_(core),
      hosts_(hosts),
      rdma_cm_(rdma_cm),
      attached_(std::move(attached)),
      directory_(std::move(directory)) {}

Result<> Cluster::start(const config::Description& description) {
  for (config::HostSpec& spec : config::hosts_of(description))
    members_.push_back({std::move(spec)});
  SOFTHCA_TRY(prepare_power_off());
  const std::filesystem::path ssh = directory_ + std::string(control::ssh_file);
  std::error_code error;
  std::filesystem::create_directory(ssh.parent_path(), error);
  std::filesystem::create_symlink(std::filesystem::read_symlink("/proc/self/exe", error), ssh,
                                  error);
  if (error) return refuse(reasons::SystemError{error.value()});

  const Outcome<> isolated = make_common_namespaces().and_then([&](CommonNamespaces common) {
    return make_bridge(common_.emplace(std::move(common))).and_then([&] { return boot_all(); });
  });
  if (!isolated) {
    obstacle_ = isolated.error().text;
    common_.reset();
    if (!boot_all()) return refuse_with_errno();
  }
  for (std::size_t host = 0; host < members_.size(); ++host) {
    hosts_[host].set_addresses(host::own_gids(members_[host].spec.number, common_.has_value()),
                               host::own_interface_mtu);
  }
  return {};
}

void Cluster::power_off() const {
  const auto is_first = [](std::size_t host) { return host == 0; };
  signal_all(stop_all([&] { return programs_on(marks_, std::not_fn(is_first)); }), SIGKILL);
  if (first_is_frozen_->exchange(false)) signal_all(programs_on(marks_, is_first), SIGCONT);
}

/// For a daemon that is killed.
Result<> Cluster::prepare_power_off() {
  struct Shared {
    std::array<HostMarks, max_hosts> marks;
    std::atomic<bool> first_is_frozen;
  };
  void* memory =
      ::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return refuse_with_errno();
  Shared& shared = *std::construct_at(static_cast<Shared*>(memory));
  marks_ = std::span(shared.marks).first(members_.size());
  first_is_frozen_ = &shared.first_is_frozen;
  run_after_exit([this] {
    power_off();
    remove_abandoned(directory_);
  });
  return {};
}

std::string Cluster::address_of(const Member& member) const {
  return config::address_text(common_ ? isolated_prefix : loopback_prefix, member.spec.number);
}

Outcome<> Cluster::write_host_table() const {
  constexpr std::size_t most_bytes = std::size_t{16} << 20;
  std::string table;
  for (const Member& member : members_) table += address_of(member) + " " + member.spec.name + "\n";
  table += "\n" + config::read_file("/etc/hosts", most_bytes).value_or("127.0.0.1 localhost\n");
  return write_public_file(directory_ + std::string(control::host_table_file), table);
}

Outcome<> Cluster::boot_all() {
  SOFTHCA_TRY(write_host_table());
  for (std::size_t host = 0; host < members_.size(); ++host) SOFTHCA_TRY(boot(host));
  return {};
}

Outcome<> Cluster::boot(std::size_t host) {
  Member& member = members_[host];
  const std::string& name = member.spec.name;
  const std::string folder = directory_ + std::string(control::host_folder_prefix) + name;
  const std::string boot_id = fresh_boot_id();
  SOFTHCA_TRY(write_public_file(folder + std::string(control::boot_id_file), boot_id + "\n"));
  SOFTHCA_TRY(write_public_file(folder + std::string(control::host_name_file), name + "\n"));
  member.spaces = {};
  struct stat uts {};
  if (common_) {
    SOFTHCA_LET(spaces, make_host_namespaces(*common_, directory_, name));
    member.spaces = std::move(spaces);
    SOFTHCA_TRY(plug_in(*common_, member.spaces, member.spec.number));
    SOFTHCA_TRY(tell_neighbours(host));
    ::fstat(member.spaces.of[HostNamespaces::uts].get(), &uts);
  }
  marks_[host].uts = uts.st_ino;
  boot_id.copy(marks_[host].boot_id.data(), boot_id.size());
  rdma_cm_.forget_connections(hosts_[host].cm_tables());
  set_state(host, State::running);
  return {};
}

void Cluster::set_state(std::size_t host, State state) {
  members_[host].state = state;
  if (host == 0) *first_is_frozen_ = state == State::frozen;
  hosts_[host].cm_tables().crashed = state == State::crashed;
  core_.set_host_state(static_cast<std::uint8_t>(host), state);
}

Pids Cluster::programs_of(std::size_t host, pid_t spared) const {
  Pids programs = programs_on(marks_, [&](std::size_t other) { return other == host; });
  programs.merge(attached_(host));
  programs.erase(spared);
  return programs;
}

Outcome<> Cluster::change(pid_t caller, Action action, std::size_t host) {
  Member& member = members_[host];
  const State wanted = action == Action::crash    ? State::crashed
                       : action == Action::freeze ? State::frozen
                                                  : State::running;
  if (member.state == wanted) return {};
  const std::string& name = member.spec.name;
  if (member.state == State::crashed) {
    if (action == Action::boot) return boot(host);
    return complain(name + " has crashed; 'softhca host " + name + " boot' brings it back");
  }
  if (action == Action::boot)
    return complain(name + " is frozen; 'resume' it, or 'crash' it first");

  // The adapters and the interface fall silent first, so that no word of the end gets out.
  if (action == Action::crash && common_) SOFTHCA_TRY(unplug(*common_, member.spec.number));
  set_state(host, wanted);
  if (action == Action::resume) {
    signal_all(programs_of(host, caller), SIGCONT);
    return {};
  }
  member.signalled = stop_all([&] { return programs_of(host, caller); });
  member.patience = core_.now() + signal_patience;
  if (action == Action::crash) {
    signal_all(member.signalled, SIGKILL);
    // The inode's number may soon be another namespace's.
    marks_[host].uts = 0;
    member.spaces = {};
  }
  return {};
}

bool Cluster::is_settled(std::size_t host) const {
  const Member& member = members_[host];
  if (member.state == State::running || core_.now() >= member.patience) return true;
  if (member.state == State::crashed && !attached_(host).empty()) return false;
  return std::ranges::all_of(member.signalled,
                             [](pid_t pid) { return is_stopped(pid) || ::kill(pid, 0) != 0; });
}

Outcome<> Cluster::enter(const control::HostRequest& request, control::Message& reply) {
  const Member& member = members_[request.host];
  const std::string& name = member.spec.name;
  if (member.state != State::running) {
    return complain(name + (member.state == State::frozen ? " is frozen" : " has crashed"));
  }
  if (request.from < members_.size() && are_parted(request.from, request.host)) {
    return complain("a partition lies between " + members_[request.from].spec.name + " and " +
                    name);
  }
  control::HostEntry entry{.boot_id = marks_[request.host].boot_id};
  address_of(member).copy(entry.address.data(), entry.address.size() - 1);
  reply.body = to_bytes(entry);
  if (!obstacle_.empty()) {
    control::append_text(reply.body,
                         "the hosts share this machine's interfaces, TCP ports and /dev/shm (" +
                             std::exchange(obstacle_, {}) + "); see 'softhca doctor'");
  }
  for (const UniqueFd& space : member.spaces.of) {
    if (space && !reply.descriptors.emplace_back(duplicate(space.get()))) {
      return cannot("hand over the namespaces of", name);
    }
  }
  return {};
}

Result<> Cluster::serve(pid_t caller, const control::HostRequest& request,
                        control::Message& reply) {
  if (request.host >= members_.size() || request.action > Action::enter) {
    return refuse(reasons::SystemError{EINVAL});
  }
  if (!is_settled(request.host)) return refuse(reasons::Busy{});
  const Outcome<> done = request.action == Action::enter
                             ? enter(request, reply)
                             : change(caller, request.action, request.host);
  if (!done) {
    reply = control::refusal(EHOSTUNREACH, done.error().text);
    return {};
  }
  if (!is_settled(request.host)) return refuse(reasons::Busy{});
  members_[request.host].patience = {};
  if (request.action == Action::crash && !common_) {
    control::append_text(reply.body,
                         "the hosts have no namespaces, so the kernel has closed the TCP "
                         "connections of " +
                             members_[request.host].spec.name + "; only its adapters are silent");
  }
  return {};
}

bool Cluster::are_parted(std::size_t one, std::size_t other) const {
  const auto parts = [&](std::size_t a, std::size_t b) {
    return std::ranges::any_of(partitions_, [&](const Partition& partition) {
      return partition.first == a && partition.second.value_or(b) == b;
    });
  };
  return one != other && (parts(one, other) || parts(other, one));
}

Outcome<> Cluster::tell_neighbours(std::size_t host) const {
  std::vector<Neighbour> neighbours;
  for (std::size_t other = 0; other < members_.size(); ++other) {
    if (other != host)
      neighbours.push_back({members_[other].spec.number, !are_parted(host, other)});
  }
  return set_neighbours(members_[host].spaces, members_[host].spec.number, neighbours);
}

Instant Cluster::step(Instant now) {
  const adapter::SharedFabric& shared = core_.fabric();
  Instant deadline = never;
  std::vector<Partition> partitions;
  const auto rules = is_tapped(shared, fabric::Tap::packets)
                         ? fabric::tap_state_of(shared).faults.in_use()
                         : std::span<fabric::Rule>();
  for (const fabric::Rule& rule : rules) {
    fabric::Place one = rule.spec.place, other = rule.spec.peer;
    if (one == fabric::Place{}) std::swap(one, other);
    const auto is_whole_host = [&](fabric::Place place) {
      return place.is_host() && place.port == 0 &&
             static_cast<std::size_t>(place.adapter) < shared.adapters().size();
    };
    if (rule.id.load() == FaultId::none || rule.spec.kind != fabric::FaultKind::partition ||
        !is_whole_host(one) || !(is_whole_host(other) || other == fabric::Place{}) ||
        now >= rule.ends) {
      continue;
    }
    deadline = std::min(deadline, now < rule.begins ? rule.begins : rule.ends);
    if (now < rule.begins) continue;
    Partition& added = partitions.emplace_back(shared.adapters()[one.adapter].host, std::nullopt);
    if (other.is_host()) added.second = shared.adapters()[other.adapter].host;
  }
  if (partitions == partitions_) return deadline;
  partitions_ = std::move(partitions);
  for (std::size_t host = 0; host < members_.size(); ++host) {
    if (members_[host].spaces.netlink) static_cast<void>(tell_neighbours(host));
  }
  return deadline;
}

nlohmann::ordered_json Cluster::report() const {
  auto hosts = nlohmann::ordered_json::array();
  for (const Member& member : members_) {
    hosts.push_back({{"name", member.spec.name},
                     {"address", address_of(member)},
                     {"state", state_words[raw(member.state)]},
                     {"namespaces", common_.has_value()}});
  }
  return hosts;
}

}  // namespace softhca::daemon
