// The connection manager's answers to its consumer and to the clock.
#include "cm/connection_manager.hpp"

#include "base/big_endian.hpp"
#include "base/result.hpp"

namespace softhca::cm {
namespace {

using wire::CmSubject;
using wire::RejectReason;
using Kind = CmEvent::Kind;

constexpr std::uint8_t max_retry_count = 7;

template <class Message>
Result<> check_private_data(ByteView data) {
  return at_most(Quantity::private_data, data.size(), sizeof(Message::private_data));
}

Result<> check_request(QpType type, const ConnectionOffer& offer) {
  if (type == QpType::ud) return check_private_data<wire::SidrReq>(offer.private_data);
  if (type != QpType::rc && type != QpType::uc && type != QpType::xrc_initiator) {
    return refuse(reasons::InvalidValue{Quantity::qp_type, raw(type)});
  }
  return check_private_data<wire::Req>(offer.private_data);
}

wire::ReqPath req_path(const PortInfo& port, const wire::PathRecord& path) {
  const bool subnet_local = path.hop_limit <= 1;
  return {.local_lid = subnet_local ? path.source_lid : permissive_lid,
          .remote_lid = subnet_local ? path.destination_lid : permissive_lid,
          .local_gid = path.source,
          .remote_gid = path.destination,
          .flow_label = path.flow_label,
          .rate = path.rate,
          .traffic_class = path.traffic_class,
          .hop_limit = path.hop_limit,
          .service_level = path.service_level,
          .subnet_local = subnet_local,
          .ack_timeout = ack_timeout_for(path.packet_lifetime, port.ack_delay)};
}

wire::Req make_req(const Connection& connection, const PortInfo& port, const wire::PathRecord& path,
                   const ConnectionOffer& offer) {
  wire::Req req{.local_id = connection.local_id,
                .vendor = offer.vendor,
                .service = path.service,
                .guid = port.node_guid,
                .qp = offer.qp,
                .initiator_depth = offer.initiator_depth,
                .flow_control = offer.flow_control,
                .starting_psn = connection.receive_psn,
                .pkey = path.pkey,
                .mtu = path.mtu,
                .primary = req_path(port, path)};
  std::ranges::copy(offer.private_data, req.private_data.begin());
  if (connection.type == QpType::xrc_initiator) {
    // An initiator receives nothing, and its peer sends nothing.
    req.transport = wire::TransportService::extended;
    req.extended_transport = wire::extended_transport_xrc;
    return req;
  }
  if (connection.type == QpType::uc) req.transport = wire::TransportService::uc;
  req.responder_resources = offer.responder_resources;
  req.retry_count = connection.retry_count;
  req.rnr_retry_count = std::min(offer.rnr_retry_count, max_retry_count);
  req.srq = offer.srq;
  return req;
}

wire::Rep make_rep(const Connection& connection, const PortInfo& port,
                   const ConnectionOffer& offer) {
  wire::Rep rep{.local_id = connection.local_id,
                .remote_id = connection.remote_id,
                .vendor = offer.vendor,
                .starting_psn = connection.receive_psn,
                .responder_resources = offer.responder_resources,
                .target_ack_delay = port.ack_delay,
                .rnr_retry_count = std::min(offer.rnr_retry_count, max_retry_count),
                .guid = port.node_guid};
  std::ranges::copy(offer.private_data, rep.private_data.begin());
  if (connection.type == QpType::xrc_target) {
    rep.xrc_qp = offer.qp;
    rep.srq = true;
    return rep;
  }
  rep.qp = offer.qp;
  rep.initiator_depth = offer.initiator_depth;
  rep.flow_control = offer.flow_control;
  rep.srq = offer.srq;
  return rep;
}

/// Removes `key` if it leads to this connection; a newer one may have taken it over.
void unlist(auto& index, const auto& key, const Connection& connection) {
  const auto entry = index.find(key);
  if (entry != index.end() && entry->second == connection.local_id) index.erase(entry);
}

}  // namespace

ConnectionManager::ConnectionManager(Network& network, CmConsumer& consumer, std::uint64_t seed)
    : network_(network),
      consumer_(consumer),
      random_(seed),
      last_id_(static_cast<std::uint32_t>(random_())) {}

Result<Connection*> ConnectionManager::connect(std::uint32_t owner, PortId port_id,
                                               const wire::PathRecord& path, QpType type,
                                               const ConnectionOffer& offer) {
  SOFTHCA_TRY(check_request(type, offer));
  const PortInfo& port = network_.port(port_id);
  SOFTHCA_LET(route, route_along(port, path));

  Connection& connection = create(route, type);
  connection.owner = owner;
  connection.service = path.service;
  connection.transaction = new_transaction(connection);
  connection.response_timeout = protocol_time(response_timeout);
  connection.max_retries = max_retries;
  if (type == QpType::ud) {
    wire::SidrReq req{.request = connection.local_id, .pkey = path.pkey, .service = path.service};
    std::ranges::copy(offer.private_data, req.private_data.begin());
    enter(connection, CmState::sidr_req_sent);
    send_until_answered(connection, {.transaction = connection.transaction, .body = req});
    return &connection;
  }

  connection.response_timeout += 2 * protocol_time(path.packet_lifetime);
  connection.local_qp = offer.qp;
  connection.mtu = path.mtu;
  connection.responder_resources = offer.responder_resources;
  connection.initiator_depth = offer.initiator_depth;
  connection.retry_count = std::min(offer.retry_count, max_retry_count);
  connection.ack_timeout = ack_timeout_for(path.packet_lifetime, 0);
  wire::Req req = make_req(connection, port, path, offer);
  req.local_response_timeout = req.remote_response_timeout = response_timeout;
  req.max_cm_retries = max_retries;
  enter(connection, CmState::req_sent);
  send_until_answered(connection, {connection.transaction, offer.vendor_options, req});
  return &connection;
}

void ConnectionManager::acknowledge(Connection& connection) {
  connection.acknowledged = true;
  set_deadline(connection, never);
}

Result<> ConnectionManager::accept(Connection& connection, const ConnectionOffer& offer) {
  if (connection.state == CmState::sidr_req_received) {
    SOFTHCA_TRY(check_private_data<wire::SidrRep>(offer.private_data));
    send_sidr_rep(connection, wire::SidrStatus::success, offer);
    return {};
  }
  if (connection.state != CmState::req_received) return refuse(reasons::OutOfTurn{CmCall::accept});
  SOFTHCA_TRY(check_private_data<wire::Rep>(offer.private_data));
  connection.local_qp = offer.qp;
  connection.responder_resources = offer.responder_resources;
  connection.initiator_depth = offer.initiator_depth;
  const wire::Rep rep = make_rep(connection, network_.port(connection.route.port()), offer);
  enter(connection, CmState::rep_sent);
  send_until_answered(connection, {connection.transaction, offer.vendor_options, rep});
  return {};
}

Result<> ConnectionManager::confirm(Connection& connection) {
  if (connection.state != CmState::rep_received) {
    return refuse(reasons::OutOfTurn{CmCall::establish});
  }
  enter(connection, CmState::established);
  send(connection, wire::Rtu{connection.local_id, connection.remote_id});
  return {};
}

Result<> ConnectionManager::reject(Connection& connection, RejectReason reason,
                                   ByteView private_data) {
  if (connection.state == CmState::sidr_req_received) {
    SOFTHCA_TRY(check_private_data<wire::SidrRep>(private_data));
    const bool unserved = reason == RejectReason::invalid_service_id;
    send_sidr_rep(connection, unserved ? wire::SidrStatus::unsupported : wire::SidrStatus::rejected,
                  {.private_data = Bytes(private_data.begin(), private_data.end())});
    return {};
  }
  SOFTHCA_TRY(check_private_data<wire::Rej>(private_data));
  wire::Rej rej{.local_id = connection.local_id,
                .remote_id = connection.remote_id,
                .subject = CmSubject::other,
                .reason = reason};
  std::ranges::copy(private_data, rej.private_data.begin());
  switch (connection.state) {
    case CmState::req_received:
      rej.subject = CmSubject::req;
      if (!connection.acknowledged) rej.local_id = wire::CommId::none;
      break;
    case CmState::rep_received: rej.subject = CmSubject::rep; break;
    case CmState::req_sent:
    case CmState::rep_sent: break;
    default: return refuse(reasons::OutOfTurn{CmCall::reject});
  }
  if (reason == RejectReason::timeout) {
    // We may not know the peer's id yet; it finds the connection by ours and our GUID.
    const Guid guid = network_.port(connection.route.port()).node_guid;
    store(rej.information.data(), to_big_endian(raw(guid)));
    rej.information_size = sizeof guid;
  }
  enter(connection, connection.state == CmState::rep_sent ? CmState::time_wait : CmState::idle);
  send(connection, rej);
  return {};
}

Result<> ConnectionManager::establish(Connection& connection) {
  if (connection.state == CmState::established) return refuse(reasons::AlreadyConnected{});
  if (connection.state != CmState::rep_sent) return refuse(reasons::OutOfTurn{CmCall::notify});
  enter(connection, CmState::established);
  report(connection, {.kind = Kind::established});
  return {};
}

void ConnectionManager::disconnect(Connection& connection) {
  if (connection.state == CmState::established) {
    send_dreq(connection);
  } else if (connection.state == CmState::dreq_received) {
    enter(connection, CmState::time_wait);
    send(connection, wire::Drep{connection.local_id, connection.remote_id});
  }
}

void ConnectionManager::release(Connection& connection) {
  connection.owner.reset();
  switch (connection.state) {
    case CmState::req_sent: (void)reject(connection, RejectReason::timeout); break;
    case CmState::req_received:
    case CmState::rep_sent:
    case CmState::rep_received:
    case CmState::sidr_req_received: (void)reject(connection, RejectReason::consumer); break;
    case CmState::established:
      // An XRC target may live on in other processes.
      if (connection.type != QpType::xrc_target) send_dreq(connection);
      break;
    case CmState::dreq_received: disconnect(connection); break;
    default: break;
  }
  // A DREQ outlives its owner, since a peer that missed it would wait for ever.
  if (connection.state == CmState::dreq_sent) {
    forget_peer_qp(connection);
  } else {
    erase(connection);
  }
}

Connection* ConnectionManager::unowned_request(wire::CommId id) {
  const auto found = connections_.find(id);
  return found != connections_.end() && !found->second.owner ? &found->second : nullptr;
}

Instant ConnectionManager::step(Instant now) {
  while (next_deadline() <= now) expire(connections_.at(deadlines_.begin()->second), now);
  return next_deadline();
}

void ConnectionManager::expire(Connection& connection, Instant now) {
  if (connection.retries_left > 0) {
    --connection.retries_left;
    set_deadline(connection, now + connection.retry_interval);
    network_.send(connection.route, *connection.repeatable);
  } else if (connection.state == CmState::dreq_sent) {
    enter(connection, CmState::time_wait);
    report(connection, {.kind = Kind::disconnect_timed_out});
  } else {
    const bool waited = connection.state == CmState::time_wait;
    enter(connection, CmState::idle);
    report(connection, {.kind = waited ? Kind::time_wait_over : Kind::timed_out});
  }
}

Connection& ConnectionManager::create(const MadRoute& route, QpType type) {
  wire::CommId id{};
  do {
    id = wire::CommId{++last_id_};
  } while (id == wire::CommId::none || connections_.contains(id));
  return connections_[id] = {.local_id = id,
                             .route = route,
                             .type = type,
                             .receive_psn = Psn(static_cast<std::uint32_t>(random_()))};
}

void ConnectionManager::forget_unowned(const DeviceSet& adapters) {
  for (auto at = connections_.begin(); at != connections_.end();) {
    Connection& connection = (at++)->second;
    if (!connection.owner && adapters.has(connection.route.adapter)) erase(connection);
  }
}

void ConnectionManager::erase(Connection& connection) {
  enter(connection, CmState::idle);
  connections_.erase(wire::CommId{connection.local_id});
}

void ConnectionManager::send(const Connection& connection, const wire::CmBody& body) {
  network_.send(connection.route,
                wire::encode({.transaction = connection.transaction, .body = body}));
}

void ConnectionManager::send_until_answered(Connection& connection,
                                            const wire::CmMessage& message) {
  connection.repeatable = std::make_unique<wire::Mad>(encode(message));
  connection.retry_interval = connection.response_timeout;
  connection.retries_left = connection.max_retries;
  set_deadline(connection, network_.now() + connection.retry_interval);
  network_.send(connection.route, *connection.repeatable);
}

void ConnectionManager::send_dreq(Connection& connection) {
  enter(connection, CmState::dreq_sent);
  send_until_answered(connection, {.transaction = new_transaction(connection),
                                   .body = wire::Dreq{connection.local_id, connection.remote_id,
                                                      connection.remote_qp}});
}

void ConnectionManager::send_sidr_rep(Connection& connection, wire::SidrStatus status,
                                      const ConnectionOffer& offer) {
  wire::SidrRep rep{.request = connection.remote_id,
                    .status = status,
                    .vendor = offer.vendor,
                    .qp = offer.qp,
                    .service = connection.service,
                    .qkey = offer.qkey};
  std::ranges::copy(offer.private_data, rep.private_data.begin());
  enter(connection, CmState::sidr_rep_sent);
  connection.repeatable = std::make_unique<wire::Mad>(
      wire::encode({connection.transaction, offer.vendor_options, rep}));
  network_.send(connection.route, *connection.repeatable);
}

void ConnectionManager::set_deadline(Connection& connection, Instant deadline) {
  deadlines_.erase({connection.deadline, connection.local_id});
  connection.deadline = deadline;
  if (deadline != never) deadlines_.emplace(deadline, connection.local_id);
}

void ConnectionManager::enter(Connection& connection, CmState state) {
  connection.state = state;
  connection.repeatable.reset();
  connection.retries_left = 0;
  const bool waiting = state == CmState::time_wait;
  set_deadline(connection,
               waiting ? network_.now() + protocol_time(connection.ack_timeout) : never);
  if (waiting) forget_peer_qp(connection);
  if (state == CmState::idle) forget_peer(connection);
}

void ConnectionManager::forget_peer_qp(const Connection& connection) {
  unlist(by_peer_qp_, QpKey(connection.remote_guid, connection.remote_qp, connection.passive),
         connection);
}

void ConnectionManager::forget_peer(const Connection& connection) {
  forget_peer_qp(connection);
  unlist(by_peer_id_, std::pair(connection.remote_guid, connection.remote_id), connection);
  unlist(by_sidr_request_, sidr_key(connection.route, connection.remote_id), connection);
}

void ConnectionManager::report(Connection& connection, const CmEvent& event) {
  if (connection.owner) {
    consumer_.changed(connection, event);
  } else {
    release(connection);
  }
}

std::uint64_t ConnectionManager::new_transaction(const Connection& connection) {
  return std::uint64_t{++last_transaction_} << 32 | raw(connection.local_id);
}

ConnectionManager::SidrKey ConnectionManager::sidr_key(const MadRoute& back, wire::CommId request) {
  return {back.address.global ? back.address.global->destination : Gid{}, back.address.lid,
          request};
}

}  // namespace softhca::cm
