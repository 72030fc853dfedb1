#include "daemon/netlink_inventory.hpp"

#include <rdma/rdma_netlink.h>

#include "abi/control/device_nodes.hpp"
#include "abi/sysfs/attributes.hpp"
#include "abi/ucma/marshal.hpp"
#include "adapter/queue_pair.hpp"
#include "adapter/regions.hpp"
#include "daemon/publishing.hpp"
#include "host/own_interface.hpp"

namespace softhca::daemon {
namespace {

using cm::IdState;
using netlink::Attributes;
using netlink::Resource;
using netlink::ResourceKind;

constexpr std::uint8_t channel_adapter = 1, unspecified_node = 7;

Attributes node(const std::string& name, dev_t number, std::uint64_t abi_version) {
  const std::uint64_t low = minor(number);
  return Attributes()
      .add_u64(RDMA_NLDEV_ATTR_CHARDEV, (low & 0xff) | major(number) << 8 | (low & ~0xffU) << 12)
      .add_u64(RDMA_NLDEV_ATTR_CHARDEV_ABI, abi_version)
      .add_text(RDMA_NLDEV_ATTR_CHARDEV_NAME, name);
}

/// Linux's enum rdma_cm_state.
std::uint8_t code_of(IdState state) {
  switch (state) {
    case IdState::idle: return 0;
    case IdState::address_resolved: return 2;
    case IdState::route_resolved: return 4;
    case IdState::connecting: return 5;
    case IdState::disconnected: return 6;
    case IdState::bound: return 7;
    case IdState::listening: return 8;
    case IdState::removed: return 9;
  }
  return 0;
}

void add_address(Attributes& to, std::uint16_t type, const cm::Endpoint& endpoint) {
  Bytes address = ucma::socket_address(endpoint);
  if (address.empty()) return;
  address.resize(sizeof(sockaddr_storage));
  to.add(type, address);
}

Resource describe(const adapter::ProtectionDomain& domain, Attributes line) {
  line.add_u64(RDMA_NLDEV_ATTR_RES_USECNT, domain.users());
  if (!domain.context().privileged()) {
    line.add_u32(RDMA_NLDEV_ATTR_RES_CTXN, domain.context().number());
  }
  return {raw(domain.number()), 0, std::move(line)};
}

Resource describe(const adapter::CompletionQueue& cq, Attributes line) {
  line.add_u32(RDMA_NLDEV_ATTR_RES_CQE, cq.record().capacity)
      .add_u64(RDMA_NLDEV_ATTR_RES_USECNT, cq.users());
  if (!cq.context().privileged()) line.add_u32(RDMA_NLDEV_ATTR_RES_CTXN, cq.context().number());
  return {raw(cq.number()), 0, std::move(line)};
}

Resource describe(const adapter::QueuePair& handle, Attributes line) {
  const adapter::QpCore& qp = handle.core();
  const QpAttributes now = qp.query();
  if (is_connected(qp.type())) {
    line.add_u32(RDMA_NLDEV_ATTR_RES_RQPN, raw(now.destination))
        .add_u32(RDMA_NLDEV_ATTR_RES_RQ_PSN, now.receive_psn.value())
        .add_u8(RDMA_NLDEV_ATTR_RES_PATH_MIG_STATE, raw(now.migration));
  }
  line.add_u32(RDMA_NLDEV_ATTR_RES_SQ_PSN, now.send_psn.value())
      .add_u8(RDMA_NLDEV_ATTR_RES_TYPE, raw(qp.type()))
      .add_u8(RDMA_NLDEV_ATTR_RES_STATE, raw(now.state));
  if (qp.type() != QpType::xrc_target && !handle.context().privileged()) {
    line.add_u32(RDMA_NLDEV_ATTR_RES_PDN, raw(qp.record().connection.parameters.domain));
  }
  return {raw(qp.number()), qp.record().port(), std::move(line)};
}

Resource describe(const adapter::Region& region, Attributes line) {
  line.add_u32(RDMA_NLDEV_ATTR_RES_RKEY, region.key())
      .add_u32(RDMA_NLDEV_ATTR_RES_LKEY, region.key())
      .add_u64(RDMA_NLDEV_ATTR_RES_IOVA, region.entry().iova)
      .add_u64(RDMA_NLDEV_ATTR_RES_MRLEN, region.entry().length)
      .add_u32(RDMA_NLDEV_ATTR_RES_PDN, raw(region.entry().domain));
  return {memory::index_of_key(region.key()), 0, std::move(line)};
}

/// The QPs that use it, in as many ranges as a message has room for.
Attributes users_of(const adapter::SharedReceiveQueue& srq) {
  constexpr std::size_t most_listed = 32;
  std::set<Qpn> numbers;
  srq.context().for_each<adapter::QueuePair>([&](const adapter::QueuePair& qp) {
    if (qp.core().record().srq == srq.number()) numbers.insert(qp.core().number());
  });
  Attributes table;
  std::size_t listed = 0;
  for (auto at = numbers.begin(); at != numbers.end() && listed < most_listed; ++listed) {
    const std::uint32_t first = raw(*at);
    std::uint32_t last = first;
    while (++at != numbers.end() && raw(*at) == last + 1) ++last;
    Attributes range;
    if (first == last) {
      range.add_u32(RDMA_NLDEV_ATTR_RES_LQPN, first);
    } else {
      range.add_u32(RDMA_NLDEV_ATTR_MIN_RANGE, first).add_u32(RDMA_NLDEV_ATTR_MAX_RANGE, last);
    }
    table.nest(RDMA_NLDEV_ATTR_RES_QP_ENTRY, range);
  }
  return table;
}

Resource describe(const adapter::SharedReceiveQueue& srq, Attributes line) {
  line.add_u8(RDMA_NLDEV_ATTR_RES_TYPE, srq.xrc() ? 1 : 0)
      .add_u32(RDMA_NLDEV_ATTR_RES_PDN, raw(srq.record().domain))
      .nest(RDMA_NLDEV_ATTR_RES_QP, users_of(srq));
  if (srq.xrc()) line.add_u32(RDMA_NLDEV_ATTR_RES_CQN, raw(srq.record().cq));
  return {raw(srq.number()), 0, std::move(line)};
}

template <class Kind>
void collect(const adapter::Context& context, const Attributes& owner, std::vector<Resource>& all) {
  context.for_each<Kind>([&](const Kind& object) {
    // An XRC target has a handle in each context that opened it.
    if constexpr (std::is_same_v<Kind, adapter::QueuePair>) {
      if (object.core().handles.empty() || object.core().handles.front() != &object) return;
    }
    all.push_back(describe(object, owner));
  });
}

}  // namespace

std::uint32_t NetlinkInventory::device_count() const {
  return static_cast<std::uint32_t>(core_.adapters().size());
}

bool NetlinkInventory::present(std::uint32_t device) const {
  return core_.adapters()[device].present();
}

std::string_view NetlinkInventory::name(std::uint32_t device) const {
  return name_on_host(core_.adapters()[device].name());
}

PortNumber NetlinkInventory::port_count(std::uint32_t device) const {
  return core_.adapters()[device].state().port_count;
}

std::optional<std::string> NetlinkInventory::devlink_address(std::uint32_t device) const {
  if (!core_.adapters()[device].model().identity().has_devlink) return std::nullopt;
  return sysfs::pci_address({.index = device});
}

Attributes NetlinkInventory::describe_device(std::uint32_t device) const {
  adapter::Adapter& adapter = core_.adapters()[device];
  const adapter::Identity& identity = adapter.model().identity();

  return Attributes()
      .add_u64(RDMA_NLDEV_ATTR_CAP_FLAGS, identity.capabilities)
      .add_text(RDMA_NLDEV_ATTR_FW_VERSION, firmware_text(identity))
      .add_u64(RDMA_NLDEV_ATTR_NODE_GUID, raw(adapter.state().guid))
      .add_u64(RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, raw(adapter.system_image_guid()))
      .add_u8(RDMA_NLDEV_ATTR_DEV_NODE_TYPE,
              identity.closed_network ? unspecified_node : channel_adapter)
      .add_text(RDMA_NLDEV_ATTR_DEV_PROTOCOL, adapter.ports().front().ethernet() ? "roce" : "ib");
}

Attributes NetlinkInventory::describe_port(std::uint32_t device, PortNumber number) const {
  const adapter::Port& port = core_.adapters()[device].ports()[number - 1];
  const GidEntry& first = port.gids().front();
  Attributes line;
  line.add_u8(RDMA_NLDEV_ATTR_PORT_STATE, port.state())
      .add_u8(RDMA_NLDEV_ATTR_PORT_PHYS_STATE, port.physical_state());
  if (!port.ethernet()) {
    return line.add_u64(RDMA_NLDEV_ATTR_CAP_FLAGS, port.capabilities())
        .add_u64(RDMA_NLDEV_ATTR_SUBNET_PREFIX, port.link().gid_prefix)
        .add_u32(RDMA_NLDEV_ATTR_LID, raw(port.record().lid))
        .add_u32(RDMA_NLDEV_ATTR_SM_LID, raw(port.subnet_manager()))
        .add_u8(RDMA_NLDEV_ATTR_LMC, port.link().lid_mask_count);
  }
  if (const unsigned index = host::interface_index(core_.adapters()[device].name(), first);
      index != 0) {
    line.add_u32(RDMA_NLDEV_ATTR_NDEV_INDEX, index)
        .add_text(RDMA_NLDEV_ATTR_NDEV_NAME, first.interface.data());
  }
  return line;
}

std::optional<Attributes> NetlinkInventory::describe_node(std::string_view type,
                                                          std::optional<std::uint32_t> device,
                                                          PortNumber port) const {
  if (type == control::rdma_cm_node && !device) {
    return node(std::string(type), control::rdma_cm_device_number(), RDMA_USER_CM_ABI_VERSION);
  }
  if (type != control::uverbs_node_prefix || !device || port != 0) return std::nullopt;
  const adapter::Identity& identity = core_.adapters()[*device].model().identity();
  return node(std::string(type) + std::to_string(*device), control::uverbs_device_number(*device),
              identity.abi_version)
      .add_u32(RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID, identity.driver_id);
}

std::vector<netlink::Counter> NetlinkInventory::counters(std::uint32_t device,
                                                         PortNumber port) const {
  const adapter::PortCounters now = core_.adapters()[device].ports()[port - 1].counters();
  std::vector<netlink::Counter> counters;
  for (const auto& [name, value] : now.hw_counters) counters.push_back({name, value});
  return counters;
}

/// What is no program's is the daemon's, which stands for the kernel.
Attributes NetlinkInventory::owner(std::optional<ProcessId> process) const {
  const auto pid = pid_of_(process.value_or(ProcessId::none));
  if (!pid) return Attributes().add_text(RDMA_NLDEV_ATTR_RES_KERN_NAME, "ib_core");
  return Attributes().add_u32(RDMA_NLDEV_ATTR_RES_PID, *pid);
}

std::vector<Resource> NetlinkInventory::resources(std::uint32_t device, ResourceKind kind) const {
  if (kind == ResourceKind::cm_id) return cm_ids(device);
  std::vector<Resource> all;
  for (const adapter::Context* context : core_.adapters()[device].contexts) {
    if (context->closing() || context->disassociated()) continue;
    const Attributes by = owner(context->owner());
    switch (kind) {
      case ResourceKind::pd: collect<adapter::ProtectionDomain>(*context, by, all); break;
      case ResourceKind::cq: collect<adapter::CompletionQueue>(*context, by, all); break;
      case ResourceKind::qp: collect<adapter::QueuePair>(*context, by, all); break;
      case ResourceKind::mr: collect<adapter::Region>(*context, by, all); break;
      case ResourceKind::srq: collect<adapter::SharedReceiveQueue>(*context, by, all); break;
      default:
        if (!context->privileged()) all.push_back({context->number(), 0, by});
    }
  }
  return all;
}

/// A listener on the wildcard address shows on every device that it serves.
std::vector<Resource> NetlinkInventory::cm_ids(std::uint32_t device) const {
  std::vector<Resource> all;
  for (const auto& [handle, id] : rdma_cm_.cm().ids()) {
    if (id.attachment ? id.attachment->port.adapter != device : !id.listens_on({device})) continue;
    Attributes line = owner(rdma_cm_.owner_of(handle));
    line.add_u32(RDMA_NLDEV_ATTR_RES_PS, raw(id.space))
        .add_u8(RDMA_NLDEV_ATTR_RES_STATE, code_of(id.state));
    if (id.connection != nullptr && id.connection->local_qp != Qpn{}) {
      line.add_u32(RDMA_NLDEV_ATTR_RES_LQPN, raw(id.connection->local_qp))
          .add_u8(RDMA_NLDEV_ATTR_RES_TYPE, raw(id.type));
    }
    add_address(line, RDMA_NLDEV_ATTR_RES_SRC_ADDR, id.source);
    add_address(line, RDMA_NLDEV_ATTR_RES_DST_ADDR, id.destination);
    all.push_back({raw(handle), id.attachment ? id.attachment->port.number : PortNumber{0}, line});
  }
  return all;
}

}  // namespace softhca::daemon
