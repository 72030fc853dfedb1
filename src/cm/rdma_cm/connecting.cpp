// An id's connection: listening, connecting, and the connection manager's events.
#include "base/result.hpp"
#include "cm/rdma_cm/rdma_cm.hpp"
#include "cm/rdma_cm/resolver.hpp"

namespace softhca::cm {
namespace {

using reasons::OutOfTurn;
using wire::IpCmHeader;
using wire::RejectReason;
using Kind = CmEvent::Kind;

/// Gives a request's id the addresses of both ends.
void take_addresses(Id& id, const wire::PathRecord& path, const std::optional<IpCmHeader>& header) {
  const auto port = static_cast<std::uint16_t>(path.service);
  if (header) {
    const Family family = header->ipv6 ? Family::ipv6 : Family::ipv4;
    id.source = {.family = family, .address = header->destination, .port = port};
    id.destination = {.family = family, .address = header->source, .port = header->source_port};
    return;
  }
  id.destination = {.family = Family::infiniband,
                    .address = path.destination,
                    .flow_info = path.flow_label,
                    .pkey = path.pkey};
  id.source = id.destination;
  id.source.address = path.source;
  id.source.port = port;
  id.source.service = path.service;
  id.source.service_mask = ~std::uint64_t{0};
}

}  // namespace

Result<> RdmaCm::listen(Id& id, std::uint32_t backlog) {
  if (id.state == IdState::idle) SOFTHCA_TRY(bind(id, ip_endpoint(wildcard_address(Family::ipv4))));
  if (id.state != IdState::bound) return refuse(OutOfTurn{CmCall::listen});
  if (id.reuse_address) SOFTHCA_TRY(id.host->ports.check_exclusive(id));
  id.reuse_address = false;
  id.backlog_room = backlog == 0 ? max_backlog : std::min(backlog, max_backlog);
  id.state = IdState::listening;
  offer_early_requests(id.bound_service.value_or(0));
  return {};
}

void RdmaCm::request_taken(Id& listener) {
  ++listener.backlog_room;
  announce_waiting(listener);
}

Result<> RdmaCm::connect(Id& id, ConnectionOffer offer) {
  if (id.state != IdState::route_resolved || !id.path || !id.attachment) {
    return refuse(OutOfTurn{CmCall::connect});
  }
  if (id.source.family != Family::infiniband) {
    const std::size_t room = id.type == QpType::ud ? sizeof(wire::SidrReq::private_data)
                                                   : sizeof(wire::Req::private_data);
    SOFTHCA_TRY(
        at_most(Quantity::private_data, offer.private_data.size(), room - IpCmHeader::size));
    const auto header = encode(IpCmHeader{.ipv6 = id.source.family == Family::ipv6,
                                          .source_port = id.source.port,
                                          .source = id.source.address,
                                          .destination = id.destination.address});
    offer.private_data.insert(offer.private_data.begin(), header.begin(), header.end());
  }
  // The listener may have come after the route was resolved.
  if (aim_at_listener(id)) id.path = find_path(network_, id, *id.attachment).value_or(*id.path);
  wire::PathRecord path = *id.path;
  path.service = id.service_of(id.destination);
  SOFTHCA_LET(connection,
              manager_.connect(raw(id.handle), id.attachment->port, path, id.type, offer));
  id.connection = connection;
  id.state = IdState::connecting;
  return {};
}

Result<> RdmaCm::accept(Id& id, ConnectionOffer offer) {
  if (id.state != IdState::connecting) return refuse(OutOfTurn{CmCall::accept});
  if (id.type == QpType::ud) {
    // Only an InfiniBand address lets the caller choose the Q_Key.
    if (id.source.family == Family::infiniband && offer.qkey != Qkey{}) id.qkey = offer.qkey;
    offer.qkey = qkey_of(id);
  }
  auto accepted = manager_.accept(*id.connection, offer);
  if (!accepted) (void)manager_.reject(*id.connection, RejectReason::consumer);
  return accepted;
}

Result<> RdmaCm::confirm(Id& id) {
  if (id.state != IdState::connecting) return refuse(OutOfTurn{CmCall::establish});
  auto confirmed = manager_.confirm(*id.connection);
  if (!confirmed) (void)manager_.reject(*id.connection, RejectReason::consumer);
  return confirmed;
}

Result<> RdmaCm::reject(Id& id, RejectReason reason, ByteView private_data) {
  if (id.connection == nullptr) return refuse(OutOfTurn{CmCall::reject});
  return manager_.reject(*id.connection, reason, private_data);
}

Result<> RdmaCm::notify_established(Id& id) {
  if (id.connection == nullptr) return refuse(OutOfTurn{CmCall::notify});
  return manager_.establish(*id.connection);
}

Result<> RdmaCm::disconnect(Id& id) {
  if (id.connection != nullptr) {
    manager_.disconnect(*id.connection);
  } else if (id.state != IdState::listening || !id.attachment) {
    return refuse(OutOfTurn{CmCall::disconnect});
  }
  return {};
}

/// A request reaches only one of the Ethernet ports that have its address.
void RdmaCm::hand_to_listeners_port(Connection& connection, const wire::PathRecord& path) const {
  const PortInfo& reached = network_.port(connection.route.port());
  if (!reached.ethernet()) return;
  const auto holders = host_of(connection).ports.holders(connection.service);
  const PortInfo* port = port_of_listener(network_, holders, reached, path.source);
  if (port == nullptr || port == &reached) return;
  const GidType type = reached.gids[connection.route.address.global->source_gid_index].type;
  connection.route = route_along(*port, path, type).value_or(connection.route);
}

void RdmaCm::requested(Connection& connection, const CmRequest& request) {
  if (offer_to_listeners(connection, request)) return;
  if (early_.size() >= max_early) return turn_down(connection, RejectReason::invalid_service_id);
  // A server's next listener may be in another port space.
  const HostTables& host = host_of(connection);
  const bool in_sight = !host.ports.holders(connection.service).empty() ||
                        host.served_ports.contains(static_cast<std::uint16_t>(connection.service));
  early_.emplace(network_.now() + (in_sight ? server_grace : listener_grace),
                 Early{connection.local_id, request});
}

bool RdmaCm::offer_to_listeners(Connection& connection, const CmRequest& request) {
  const auto header = wire::decode_ip_cm(request.offer.private_data);
  hand_to_listeners_port(connection, request.path);
  bool heard = false;
  for (Id* id : host_of(connection).ports.holders(connection.service)) {
    if (!id->listens_on(connection.route.port())) continue;
    if (serves(*id, connection, header, request.path)) {
      const bool native = id->source.family == Family::infiniband;
      admit(*id, connection, request, native ? std::nullopt : header);
      return true;
    }
    heard = true;
  }
  if (heard) turn_down(connection, RejectReason::consumer);
  return heard;
}

void RdmaCm::offer_early_requests(std::uint64_t service) {
  std::erase_if(early_, [&](const auto& entry) {
    Connection* connection = manager_.unowned_request(entry.second.connection);
    return connection == nullptr || (connection->service == service &&
                                     offer_to_listeners(*connection, entry.second.request));
  });
}

Instant RdmaCm::step(Instant now) {
  while (!early_.empty() && early_.begin()->first <= now) {
    const wire::CommId id = early_.extract(early_.begin()).mapped().connection;
    if (Connection* connection = manager_.unowned_request(id)) {
      turn_down(*connection, RejectReason::invalid_service_id);
    }
  }
  manager_.step(now);
  return next_deadline();
}

bool RdmaCm::serves(const Id& listener, const Connection& connection,
                    const std::optional<IpCmHeader>& header, const wire::PathRecord& path) const {
  if (listener.type != connection.type && listener.type != any_qp_type) return false;
  const Endpoint& own = listener.source;
  if (own.family == Family::infiniband) {
    return !listener.attachment || listener.attachment->port == connection.route.port();
  }
  if (!header) return false;
  const bool same_family = header->ipv6 == (own.family == Family::ipv6);
  if (!own.wildcard_or_loopback()) return own.address == header->destination && same_family;
  if (!same_family && listener.keeps_to_family()) return false;
  // A loopback listener serves all of the machine's addresses, but only to the machine itself.
  if (listener.host->peer_at(header->source) != nullptr) return own.wildcard();
  const PortInfo& port = network_.port(connection.route.port());
  return own.wildcard() || !port.ethernet() || port.find_gid(path.destination).has_value() ||
         listens_on_loopback(network_);
}

void RdmaCm::turn_down(Connection& connection, RejectReason reason) {
  (void)manager_.reject(connection, reason);
  manager_.release(connection);
}

void RdmaCm::admit(Id& listener, Connection& connection, const CmRequest& request,
                   const std::optional<IpCmHeader>& header) {
  if (listener.waiting.size() >= max_waiting) return turn_down(connection, RejectReason::consumer);
  const auto created = create(listener.space, connection.type, listener.devices);
  if (!created) return turn_down(connection, RejectReason::consumer);

  Id& id = **created;
  const wire::PathRecord& path = request.path;
  id.state = IdState::connecting;
  take_addresses(id, path, header);
  id.attachment = {connection.route.port(), path.source, path.destination, path.pkey};
  if (id.type != QpType::ud) id.path = path;
  id.served_port = static_cast<std::uint16_t>(connection.service);
  ++id.host->served_ports[*id.served_port];
  id.connection = &connection;
  connection.owner = raw(id.handle);

  ConnectionOffer offer = request.offer;
  if (header) {
    offer.private_data.erase(offer.private_data.begin(),
                             offer.private_data.begin() + IpCmHeader::size);
  }
  id.listener = &listener;
  id.place = listener.waiting.insert(listener.waiting.end(), {&id, std::move(offer)});
  announce_waiting(listener);
}

// Linux drops a request that meets a full backlog, and the peer asks again 4 s later. Keeping it
// has the same outcome without the pause.
void RdmaCm::announce_waiting(Id& listener) {
  while (listener.backlog_room > 0 && !listener.waiting.empty()) {
    auto [id, offer] = std::move(listener.waiting.front());
    listener.waiting.pop_front();
    --listener.backlog_room;
    id->listener = nullptr;
    manager_.acknowledge(*id->connection);
    observer_.on_request(listener, *id,
                         {.type = IdEventType::connect_request, .offer = std::move(offer)});
  }
}

void RdmaCm::changed(Connection& connection, const CmEvent& event) {
  Id& id = ids_.at(IdHandle{connection.owner.value_or(0)});
  // Whatever happens to a waiting request means that its peer has given up.
  if (id.listener != nullptr) return destroy(id);
  const bool wait_over = event.kind == Kind::time_wait_over;
  if (id.state != (wait_over ? IdState::disconnected : IdState::connecting)) return;

  IdEvent told{.offer = event.offer};
  switch (event.kind) {
    case Kind::replied: told.type = IdEventType::connect_response; break;
    case Kind::established: told.type = IdEventType::established; break;
    case Kind::time_wait_over: told.type = IdEventType::time_wait_exit; break;
    case Kind::sidr_replied: told = datagram_reply(id, connection, event); break;
    case Kind::rejected: told = {IdEventType::rejected, event.code, event.offer}; break;
    case Kind::timed_out: told = {IdEventType::unreachable, -ETIMEDOUT}; break;
    case Kind::disconnect_timed_out:
    case Kind::disconnected:
      id.state = IdState::disconnected;
      told = {IdEventType::disconnected, event.kind == Kind::disconnected ? 0 : -ETIMEDOUT};
      break;
  }
  const bool unserved =
      (event.kind == Kind::rejected && event.code == raw(RejectReason::invalid_service_id)) ||
      (event.kind == Kind::sidr_replied && event.code == raw(wire::SidrStatus::unsupported));
  if (unserved) told.why = reasons::NoListener{id.destination.address, id.destination.port};
  if (event.kind == Kind::timed_out && has_remote_destination(network_, id)) {
    told.why = reasons::NoAnswer{id.destination.address};
  }
  observer_.on_event(id, told);
}

IdEvent RdmaCm::datagram_reply(Id& id, const Connection& connection, const CmEvent& event) {
  const ConnectionOffer data_only{.private_data = event.offer.private_data};
  if (event.code != raw(wire::SidrStatus::success)) {
    return {IdEventType::unreachable, event.code, data_only};
  }
  if (event.offer.qkey == Qkey{} || id.qkey.value_or(event.offer.qkey) != event.offer.qkey) {
    return {.type = IdEventType::address_error,
            .status = -EINVAL,
            .offer = data_only,
            .why = reasons::QkeyMismatch{event.offer.qkey, qkey_of(id)}};
  }
  id.qkey = event.offer.qkey;
  return {
      .type = IdEventType::established, .offer = event.offer, .address = connection.route.address};
}

}  // namespace softhca::cm
