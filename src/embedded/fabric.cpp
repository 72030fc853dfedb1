// The fabric, its adapters and their events.
#include "base/addresses.hpp"
#include "embedded/states.hpp"

namespace softhca {
namespace {

/// In the order of Linux's table: the link-local address, then an IPv4 address, each in both
/// versions of RoCE. The IPv4 addresses come from 198.18.0.0/16, which is set aside for tests.
std::vector<GidEntry> default_gids(std::uint8_t adapter, const adapter::Port& port) {
  const Mac& mac = port.record().mac;
  std::vector<GidEntry> gids;
  for (const Gid& gid : {link_local_of(mac), mapped({198, 18, adapter, port.number()})}) {
    for (const GidType type : {GidType::roce_v1, GidType::roce_v2}) {
      gids.push_back({.gid = gid, .type = type, .mac = mac});
    }
  }
  return gids;
}

Result<XrcDomain> make_xrc_domain(embedded::Device& device, UniqueFd file, int open_flags) {
  SOFTHCA_TRY(device.admit(fabric::Verb::open_xrcd));
  const auto domain = device.runtime.make<embedded::XrcDomainState>(device);
  SOFTHCA_TRY(domain->create<adapter::XrcDomain>(std::move(file), open_flags));
  return XrcDomain(domain);
}

}  // namespace

Result<Fabric> Fabric::create(const FabricOptions& options) {
  return embedded::create(options, nullptr);
}

Result<Fabric> embedded::create(const FabricOptions& options, fabric::Uplink* uplink) {
  const auto runtime = std::make_shared<embedded::Runtime>();
  SOFTHCA_LET(core, runtime->build(options, uplink));
  for (adapter::Adapter& adapter : core->adapters()) {
    for (adapter::Port& port : adapter.ports()) {
      if (port.ethernet()) port.set_gids(default_gids(adapter.state().index, port));
    }
  }
  // Only now, so that the tables that it starts with cause no events.
  runtime->join(*core);
  return Fabric(runtime);
}

std::vector<Adapter> Fabric::adapters() const {
  std::vector<Adapter> adapters;
  for (embedded::Device& device : state().devices()) {
    if (!device.adapter.present()) continue;
    adapters.emplace_back(std::shared_ptr<embedded::Device>(state().shared_from_this(), &device));
  }
  return adapters;
}

Instant Fabric::now() const { return state().core().now(); }

Result<> Fabric::set_cable(const CableEnd& end, bool plugged) const {
  fabric::Subnet& subnet = state().core().subnet();
  fabric::SubnetPort* port = subnet.find(end.node, end.port);
  if (port == nullptr) return refuse(reasons::InvalidValue{Quantity::port, end.port});
  subnet.plug(*port, plugged);
  return {};
}

void Fabric::advance(Duration duration) const {
  const auto runtime = state().shared_from_this();
  const Instant end = runtime->after(duration);
  runtime->run({}, end);
  runtime->pass_time_until(end);
}

bool Fabric::run_until_idle(Duration limit) const { return state().run({}, state().after(limit)); }

bool Fabric::run_until(const std::function<bool()>& condition, Duration limit) const {
  return state().run(condition, state().after(limit));
}

const std::string& Adapter::name() const { return state().adapter.name(); }

AdapterLimits Adapter::limits() const {
  const adapter::Limits& limits = state().adapter.limits();
  return {.qp_requests = limits.qp_requests,
          .segments = limits.segments,
          .cq_entries = limits.cq_entries,
          .srq_requests = limits.srq_requests,
          .srq_segments = limits.srq_segments,
          .initiator_depth = limits.initiator_depth,
          .responder_depth = limits.responder_depth,
          .message_bytes = limits.max_message,
          .multicast_groups = limits.multicast_groups,
          .multicast_members = limits.multicast_members};
}

Usage Adapter::usage() const {
  const adapter::Adapter& adapter = state().adapter;
  return {.domains = adapter.domain_numbers.taken(),
          .xrc_domains = adapter.xrc_domain_numbers.taken(),
          .keys = adapter.key_numbers.taken(),
          .cqs = adapter.cq_numbers.taken(),
          .srqs = adapter.srq_numbers.taken(),
          .qps = adapter.qps.size(),
          .qp_numbers = adapter.qp_numbers.taken() + adapter.steering_qp_numbers.taken(),
          .multicast_groups = adapter.multicast.size(),
          .flows = state().context->count(ObjectKind::flow),
          .allocated_bytes = state().allocated_bytes,
          .context_bytes = adapter.key_memory.bytes_in_use() + adapter.cq_memory.bytes_in_use() +
                           adapter.srq_memory.bytes_in_use() + adapter.qp_memory.bytes_in_use()};
}

PortNumber Adapter::port_count() const { return state().adapter.state().port_count; }

Result<Port> Adapter::port(PortNumber number) const {
  SOFTHCA_TRY(state().adapter.port(number));
  return Port(*this, number);
}

Result<ProtectionDomain> Adapter::create_domain() const {
  SOFTHCA_TRY(state().admit(fabric::Verb::alloc_pd));
  const auto domain = state().runtime.make<embedded::DomainState>(state());
  SOFTHCA_TRY(domain->create<adapter::ProtectionDomain>());
  return ProtectionDomain(domain);
}

Result<XrcDomain> Adapter::create_xrc_domain() const { return make_xrc_domain(state(), {}, 0); }

Result<XrcDomain> Adapter::open_xrc_domain(int file, int open_flags) const {
  UniqueFd own = duplicate(file);
  if (!own) return refuse_with_errno();
  return make_xrc_domain(state(), std::move(own), open_flags);
}

Result<QpNumberRange> Adapter::reserve_qp_numbers(std::uint32_t count,
                                                  std::uint32_t alignment) const {
  SOFTHCA_TRY(state().adapter.check_alive());
  SOFTHCA_LET(first, state().adapter.qp_numbers.reserve(count, alignment));
  const auto range = state().runtime.make<embedded::RangeState>(state());
  range->first = first;
  range->count = count;
  return QpNumberRange(range);
}

Qpn QpNumberRange::first() const {
  return Qpn{state().device.adapter.state().qp_number_base() | state().first};
}

std::uint32_t QpNumberRange::size() const { return state().count; }

std::optional<Event> Adapter::take_event() const {
  const Adapter keep = *this;
  keep.state().runtime.catch_up();
  const std::optional<adapter::Event> taken = keep.state().context->take_event();
  if (!taken) return std::nullopt;
  Event event{.type = taken->type, .port = taken->port};
  const adapter::Object* object = taken->object;
  if (object == nullptr) return event;
  if (object->kind() == ObjectKind::queue_pair) {
    event.qp = static_cast<const adapter::QueuePair*>(object)->core().number();
  } else if (object->kind() == ObjectKind::shared_receive_queue) {
    event.srq = static_cast<const adapter::SharedReceiveQueue*>(object)->number();
  } else {
    event.cq = raw(static_cast<const adapter::CompletionQueue*>(object)->number());
  }
  return event;
}

bool Adapter::present() const { return state().adapter.present(); }

std::uint32_t Adapter::virtual_functions() const {
  return state().adapter.virtual_functions_present();
}

Result<> Adapter::set_virtual_functions(std::uint32_t count) const {
  return state().adapter.set_virtual_functions(count);
}

void Adapter::fail() const { state().adapter.fail(); }

void Adapter::fail_allocation(std::uint32_t nth) const {
  state().adapter.gate.fail_allocation(nth);
}

}  // namespace softhca
