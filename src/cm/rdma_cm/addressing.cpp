// An id's life before any connection: creation, options, addresses, routes and groups.
#include "base/result.hpp"
#include "cm/rdma_cm/rdma_cm.hpp"
#include "cm/rdma_cm/resolver.hpp"

namespace softhca::cm {
namespace {

using reasons::OutOfTurn;

constexpr Qkey udp_qkey{0x01234567};
constexpr Qkey ipoib_qkey{0x0b1b};
constexpr std::uint8_t max_ack_timeout = 31;

Result<QpType> type_in(PortSpace space, QpType asked) {
  switch (space) {
    case PortSpace::tcp: return QpType::rc;
    case PortSpace::udp:
    case PortSpace::ipoib: return QpType::ud;
    case PortSpace::ib: return asked;
  }
  return refuse(reasons::InvalidValue{Quantity::port_space, raw(space)});
}

IdEvent failure(IdEventType type, const Reason& why) {
  return {.type = type, .status = -why.error_number(), .why = why};
}

Endpoint wildcard_like(const Endpoint& other) {
  return {.family = other.family,
          .address = wildcard_address(other.family),
          .scope = other.scope,
          .pkey = other.pkey};
}

}  // namespace

RdmaCm::RdmaCm(Network& network, HostTables& host, IdObserver& observer, std::uint64_t seed)
    : network_(network), host_(host), observer_(observer), manager_(network, *this, seed) {}

Result<Id*> RdmaCm::create(PortSpace space, QpType type, const DeviceSet& devices) {
  SOFTHCA_LET(chosen, type_in(space, type));
  const auto number = id_numbers_.take();
  if (!number) return refuse(reasons::Exhausted{ObjectKind::cm_id, max_ids});
  Id& id = ids_[IdHandle{*number}];
  id.handle = IdHandle{*number};
  id.host = &host_.owner_of(devices.first());
  id.devices = devices;
  id.space = space;
  id.type = chosen;
  return &id;
}

void RdmaCm::stop(Id& id) {  // NOLINT(misc-no-recursion): a request has no requests.
  while (!id.waiting.empty()) {
    // To these, the listener was gone before they came.
    Id& request = *id.waiting.front().id;
    (void)reject(request, wire::RejectReason::invalid_service_id, {});
    destroy(request);
  }
  if (id.connection != nullptr) manager_.release(*std::exchange(id.connection, nullptr));
  for (const JoinHandle join : id.joins) groups_.leave(join);
  const auto served = std::exchange(id.served_port, std::nullopt);
  if (served && --id.host->served_ports[*served] == 0) id.host->served_ports.erase(*served);
  id.host->ports.release(id);
}

void RdmaCm::destroy(Id& id) {  // NOLINT(misc-no-recursion)
  if (id.listener != nullptr) id.listener->waiting.erase(id.place);
  stop(id);
  while (!id.joins.empty()) leave(id, *id.joins.begin());
  id_numbers_.give_back(raw(id.handle));
  ids_.erase(IdHandle{id.handle});
}

void RdmaCm::remove_adapter(std::uint32_t index) {
  std::vector<IdHandle> attached;
  for (const auto& [handle, id] : ids_) {
    if (id.attachment && id.attachment->port.adapter == index) attached.push_back(handle);
  }
  for (const IdHandle handle : attached) {
    // A waiting request goes with its listener.
    const auto found = ids_.find(handle);
    if (found == ids_.end()) continue;
    Id& id = found->second;
    if (id.listener != nullptr) {
      destroy(id);
      continue;
    }
    stop(id);
    id.attachment.reset();
    id.state = IdState::removed;
    observer_.on_event(id, {IdEventType::device_removal});
  }
}

Result<> RdmaCm::set_reuse_address(Id& id, bool reuse) {
  if (reuse ? id.state == IdState::listening : id.state != IdState::idle) {
    return refuse(OutOfTurn{CmCall::set_option});
  }
  id.reuse_address = reuse;
  return {};
}

Result<> RdmaCm::set_family_only(Id& id, bool only) {
  if (id.state != IdState::idle && id.state != IdState::bound) {
    return refuse(OutOfTurn{CmCall::set_option});
  }
  id.family_only = only;
  return {};
}

Result<> RdmaCm::set_ack_timeout(Id& id, std::uint8_t timeout) {
  if (id.type != QpType::rc && id.type != QpType::xrc_initiator) {
    return refuse(reasons::InvalidValue{Quantity::qp_type, raw(id.type)});
  }
  id.ack_timeout = std::min(timeout, max_ack_timeout);
  return {};
}

Result<> RdmaCm::bind(Id& id, const Endpoint& source) {
  return bind(id, source, {.family = source.family, .address = wildcard_address(source.family)});
}

Result<> RdmaCm::bind(Id& id, const Endpoint& source, const Endpoint& destination) {
  if (id.state != IdState::idle) return refuse(OutOfTurn{CmCall::bind});
  if (source.link_local() && source.scope == 0) {
    return refuse(reasons::InvalidValue{Quantity::address_scope, 0});
  }
  id.source = source;
  id.destination = destination;
  const auto bound = [&]() -> Result<> {
    if (!source.wildcard_or_loopback()) {
      SOFTHCA_LET(attachment, attach_to_source(network_, id));
      id.attachment = attachment;
    }
    return id.host->ports.claim(id);
  }();
  if (bound) {
    id.state = IdState::bound;
  } else {
    id.source = id.destination = {};
    id.attachment.reset();
  }
  return bound;
}

Result<> RdmaCm::resolve_address(Id& id, const Endpoint& source, const Endpoint& destination) {
  if (id.state != IdState::idle && id.state != IdState::bound) {
    return refuse(OutOfTurn{CmCall::resolve_address});
  }
  Endpoint from = id.state == IdState::bound ? id.source : source;
  if (from.family == Family::none) from = wildcard_like(destination);
  if (from.family != destination.family) return refuse(reasons::FamiliesDiffer{});
  if (id.state == IdState::idle) SOFTHCA_TRY(bind(id, from, destination));

  id.destination = destination;
  const auto resolution = resolve_destination(network_, id);
  if (!resolution) {
    // As on Linux, only IP addresses fail by an event.
    if (destination.family == Family::infiniband) return refuse(resolution.error());
    observer_.on_event(id, failure(IdEventType::address_error, resolution.error()));
    return {};
  }
  id.attachment = resolution->attachment;
  id.source.address = resolution->source_address;
  if (id.source.link_local() && id.source.scope == 0) id.source.scope = destination.scope;
  id.state = IdState::address_resolved;
  observer_.on_event(id, {IdEventType::address_resolved});
  return {};
}

bool RdmaCm::aim_at_listener(Id& id) const {
  const PortInfo& own = network_.port(id.attachment->port);
  if (own.ethernet() || id.destination.family == Family::infiniband) return false;
  const HostTables* other = id.host->peer_at(id.destination.address);
  const auto holders =
      (other != nullptr ? other : id.host)->ports.holders(id.service_of(id.destination));
  const PortInfo* peer = port_of_listener(network_, holders, own, id.destination.address);
  if (peer == nullptr || id.destination.multicast()) return false;
  return std::exchange(id.attachment->destination, peer->gids.front().gid) !=
         peer->gids.front().gid;
}

Result<> RdmaCm::resolve_route(Id& id) {
  if (id.state != IdState::address_resolved || !id.attachment) {
    return refuse(OutOfTurn{CmCall::resolve_route});
  }
  aim_at_listener(id);
  const auto path = find_path(network_, id, *id.attachment);
  if (path) return set_path(id, *path);
  observer_.on_event(id, failure(IdEventType::route_error, path.error()));
  return {};
}

Result<> RdmaCm::set_path(Id& id, const wire::PathRecord& path) {
  if (id.state != IdState::address_resolved) return refuse(OutOfTurn{CmCall::resolve_route});
  id.path = path;
  id.state = IdState::route_resolved;
  observer_.on_event(id, {IdEventType::route_resolved});
  return {};
}

Result<RdmaCm::Join> RdmaCm::join(Id& id, const Endpoint& group, Membership kind) {
  if (!id.attachment || (id.state != IdState::bound && id.state != IdState::address_resolved)) {
    return refuse(OutOfTurn{CmCall::join_multicast});
  }
  if (id.type != QpType::ud) return refuse(reasons::InvalidValue{Quantity::qp_type, raw(id.type)});
  const auto number = join_numbers_.take();
  if (!number) return refuse(reasons::Exhausted{ObjectKind::multicast_member, max_joins});
  const JoinHandle handle{*number};
  const auto outcome = groups_.join(handle, id.space, *id.attachment, qkey_of(id), group, kind,
                                    [this, &id, handle](IdEvent event) {
                                      event.join = handle;
                                      observer_.on_event(id, event);
                                    });
  if (!outcome) {
    join_numbers_.give_back(*number);
    return refuse(outcome.error());
  }
  id.joins.insert(handle);
  return Join{handle, *outcome};
}

void RdmaCm::leave(Id& id, JoinHandle join) {
  groups_.leave(join);
  id.joins.erase(join);
  join_numbers_.give_back(raw(join));
}

Qkey RdmaCm::qkey_of(const Id& id) {
  return id.qkey.value_or(id.space == PortSpace::ipoib ? ipoib_qkey : udp_qkey);
}

Result<QpChange> RdmaCm::qp_change(Id& id, QpState state) {
  if (!id.attachment) return refuse(OutOfTurn{CmCall::init_qp_attributes});
  if (id.connection != nullptr && id.type != QpType::ud) {
    SOFTHCA_LET(change, qp_change_for(*id.connection, state));
    if (change.timeout && id.ack_timeout) change.timeout = id.ack_timeout;
    if (change.access == remote_access && network_.port(id.attachment->port).flushes) {
      change.access = remote_access | Access::flush_global | Access::flush_persistent;
    }
    return change;
  }
  const PortInfo& port = network_.port(id.attachment->port);
  QpChange change{
      .state = state, .pkey_index = port.find_pkey(id.attachment->pkey), .port = port.id.number};
  if (!change.pkey_index) {
    return refuse(reasons::InvalidValue{Quantity::pkey, raw(id.attachment->pkey)});
  }
  if (id.type == QpType::ud) {
    change.qkey = id.qkey = qkey_of(id);
  } else {
    change.access = Access::none;
  }
  return change;
}

}  // namespace softhca::cm
