// The connection manager's answers to each message: new, repeated, late or for nobody.
#include "base/big_endian.hpp"
#include "cm/connection_manager.hpp"

namespace softhca::cm {
namespace {

using wire::CmSubject;
using wire::CommId;
using wire::RejectReason;
using Kind = CmEvent::Kind;

Bytes private_data_of(const auto& message) {
  return {message.private_data.begin(), message.private_data.end()};
}

/// The type of QP that answers the request.
std::optional<QpType> passive_type(const wire::Req& req) {
  if (req.transport == wire::TransportService::rc) return QpType::rc;
  if (req.transport == wire::TransportService::uc) return QpType::uc;
  if (req.transport == wire::TransportService::extended &&
      req.extended_transport == wire::extended_transport_xrc) {
    return QpType::xrc_target;
  }
  return std::nullopt;
}

wire::PathRecord path_back(const wire::Req& req, const PortInfo& port, const MadRoute& back) {
  const wire::ReqPath& theirs = req.primary;
  return {.service = req.service,
          .destination = theirs.local_gid,
          .source = theirs.remote_gid,
          .destination_lid = back.address.lid,
          .source_lid = port.lid,
          .flow_label = theirs.flow_label,
          .hop_limit = theirs.hop_limit,
          .traffic_class = theirs.traffic_class,
          .pkey = req.pkey,
          .service_level = theirs.service_level,
          .mtu = req.mtu,
          .rate = theirs.rate,
          .packet_lifetime = static_cast<std::uint8_t>(std::max(theirs.ack_timeout - 1, 0))};
}

/// A request without a GRH reaches an SR-IOV adapter's physical function, and is for the one whose
/// GID it has inside.
const PortInfo& function_named(const Network& network, const MadRoute& back, const Gid& gid) {
  const PortInfo& reached = network.port(back.port());
  if (back.address.global || reached.find_gid(gid)) return reached;
  for (const PortInfo& port : network.ports()) {
    if (port.active && port.lid == reached.lid && port.find_gid(gid)) return port;
  }
  return reached;
}

/// The row of the GID table that a datagram was sent to.
GidEntry addressed_gid(const PortInfo& port, const MadRoute& back) {
  const std::size_t index = back.address.global ? back.address.global->source_gid_index : 0;
  return index < port.gids.size() ? port.gids[index] : GidEntry{};
}

}  // namespace

void ConnectionManager::receive(const MadRoute& back, const wire::Mad& mad) {
  const auto message = wire::decode_cm(mad);
  if (!message) return;
  const Arrival arrival{back, message->transaction, message->vendor_options};
  std::visit([&](const auto& body) { handle(arrival, body); }, message->body);
}

void ConnectionManager::handle(const Arrival& arrival, const wire::Req& req) {
  if (Connection* known = find_by_peer(arrival, req.guid, req.local_id)) {
    return handle_repeated(arrival, *known, req);
  }
  const auto turn_down = [&](RejectReason reason) {
    answer(arrival,
           wire::Rej{.remote_id = req.local_id, .subject = CmSubject::req, .reason = reason});
  };
  if (end_stale_connection(arrival, {req.guid, req.qp, true})) {
    return turn_down(RejectReason::stale_connection);
  }
  const auto type = passive_type(req);
  if (!type) return turn_down(RejectReason::invalid_transport_type);
  const PortInfo& port = function_named(network_, arrival.back, req.primary.remote_gid);
  if (req.mtu < Mtu::bytes_256 || req.mtu > (port.ethernet() ? port.mtu : Mtu::bytes_4096)) {
    return turn_down(RejectReason::invalid_mtu);
  }
  const wire::PathRecord path = path_back(req, port, arrival.back);
  const auto route = route_along(port, path, addressed_gid(port, arrival.back).type);
  if (!route || !comes_from(arrival, path.destination)) return turn_down(RejectReason::invalid_gid);

  Connection& connection = create(*route, *type);
  connection.state = CmState::req_received;
  connection.passive = true;
  connection.remote_id = req.local_id;
  connection.transaction = arrival.transaction;
  connection.service = req.service;
  connection.remote_guid = req.guid;
  connection.remote_qp = req.qp;
  connection.send_psn = req.starting_psn;
  connection.mtu = req.mtu;
  connection.responder_resources = req.initiator_depth;
  connection.initiator_depth = req.responder_resources;
  connection.retry_count = req.retry_count;
  connection.rnr_retry_count = req.rnr_retry_count;
  connection.ack_timeout = req.primary.ack_timeout;
  connection.response_timeout = protocol_time(req.local_response_timeout);
  connection.max_retries = req.max_cm_retries;
  remember_peer(connection);
  await_consumer(connection, protocol_time(req.remote_response_timeout) * (req.max_cm_retries + 1),
                 {.path = path,
                  .offer = {.private_data = private_data_of(req),
                            .qp = req.qp,
                            .responder_resources = connection.responder_resources,
                            .initiator_depth = connection.initiator_depth,
                            .retry_count = req.retry_count,
                            .rnr_retry_count = req.rnr_retry_count,
                            .flow_control = req.flow_control,
                            .srq = req.srq,
                            .vendor = req.vendor,
                            .vendor_options = arrival.vendor_options}});
}

void ConnectionManager::handle_repeated(const Arrival& arrival, Connection& connection,
                                        const wire::Req& req) {
  if (connection.state == CmState::req_received && connection.acknowledged) {
    answer(arrival, wire::Mra{connection.local_id, req.local_id, CmSubject::req, service_timeout});
  } else if (connection.state == CmState::rep_sent) {
    network_.send(connection.route, *connection.repeatable);
  } else if (connection.state == CmState::time_wait) {
    answer(arrival, wire::Rej{.local_id = connection.local_id,
                              .remote_id = req.local_id,
                              .subject = CmSubject::req,
                              .reason = RejectReason::stale_connection});
  }
}

void ConnectionManager::handle(const Arrival& arrival, const wire::Mra& mra) {
  if (mra.subject != CmSubject::req && mra.subject != CmSubject::rep) return;
  const bool of_req = mra.subject == CmSubject::req;
  Connection* connection = find(arrival, mra.remote_id, of_req ? CommId::none : mra.local_id);
  if (connection == nullptr) return;
  if (connection->state != (of_req ? CmState::req_sent : CmState::rep_sent)) return;
  connection->retry_interval =
      protocol_time(mra.service_timeout) + protocol_time(connection->ack_timeout);
  set_deadline(*connection, network_.now() + connection->retry_interval);
}

void ConnectionManager::handle(const Arrival& arrival, const wire::Rej& rej) {
  Connection* connection = nullptr;
  if (rej.reason == RejectReason::timeout) {
    connection =
        find_by_peer(arrival, Guid{load<Be64>(rej.information.data()).get()}, rej.local_id);
  } else if (rej.subject != CmSubject::req) {
    connection = find(arrival, rej.remote_id, rej.local_id);
  }
  // Until a REP has come we do not know the peer's id, whatever the peer thinks.
  if (connection == nullptr) connection = find(arrival, rej.remote_id, CommId::none);
  if (connection == nullptr) return;

  switch (connection->state) {
    case CmState::req_sent:
    case CmState::req_received:
    case CmState::rep_sent:
      enter(*connection,
            rej.reason == RejectReason::stale_connection ? CmState::time_wait : CmState::idle);
      break;
    case CmState::rep_received:
    case CmState::established:
    case CmState::dreq_sent: enter(*connection, CmState::time_wait); break;
    default: return;
  }
  report(*connection, {Kind::rejected, raw(rej.reason), {.private_data = private_data_of(rej)}});
}

void ConnectionManager::handle(const Arrival& arrival, const wire::Rep& rep) {
  Connection* connection = find(arrival, rep.remote_id, CommId::none);
  if (connection == nullptr || connection->state != CmState::req_sent) {
    const Connection* known = find(arrival, rep.remote_id, rep.local_id);
    if (known != nullptr && known->state == CmState::established) {
      answer(arrival, wire::Rtu{rep.remote_id, rep.local_id});
    } else if (known != nullptr && known->state == CmState::rep_received) {
      answer(arrival, wire::Mra{rep.remote_id, rep.local_id, CmSubject::rep, service_timeout});
    }
    return;
  }
  if (find_by_peer(arrival, rep.guid, rep.local_id) != nullptr) return;

  const Qpn remote_qp = connection->type == QpType::xrc_initiator ? rep.xrc_qp : rep.qp;
  if (end_stale_connection(arrival, {rep.guid, remote_qp, false})) {
    constexpr RejectReason stale = RejectReason::stale_connection;
    answer(arrival, wire::Rej{.local_id = rep.remote_id,
                              .remote_id = rep.local_id,
                              .subject = CmSubject::rep,
                              .reason = stale});
    enter(*connection, CmState::idle);
    return report(*connection, {Kind::rejected, raw(stale)});
  }
  enter(*connection, CmState::rep_received);
  connection->remote_id = rep.local_id;
  connection->remote_guid = rep.guid;
  connection->remote_qp = remote_qp;
  connection->send_psn = rep.starting_psn;
  connection->responder_resources = rep.initiator_depth;
  connection->initiator_depth = rep.responder_resources;
  connection->rnr_retry_count = rep.rnr_retry_count;
  connection->ack_timeout = ack_timeout_for(connection->ack_timeout - 1, rep.target_ack_delay);
  remember_peer(*connection);
  report(*connection, {.kind = Kind::replied,
                       .offer = {.private_data = private_data_of(rep),
                                 .qp = remote_qp,
                                 .responder_resources = connection->responder_resources,
                                 .initiator_depth = connection->initiator_depth,
                                 .rnr_retry_count = rep.rnr_retry_count,
                                 .flow_control = rep.flow_control,
                                 .srq = rep.srq,
                                 .vendor = rep.vendor,
                                 .vendor_options = arrival.vendor_options}});
}

void ConnectionManager::handle(const Arrival& arrival, const wire::Rtu& rtu) {
  if (Connection* connection = find(arrival, rtu.remote_id, rtu.local_id))
    (void)establish(*connection);
}

void ConnectionManager::handle(const Arrival& arrival, const wire::Dreq& dreq) {
  Connection* connection = find(arrival, dreq.remote_id, dreq.local_id);
  if (connection != nullptr && connection->local_qp != dreq.remote_qp) return;
  const CmState state = connection == nullptr ? CmState::idle : connection->state;
  switch (state) {
    case CmState::idle:
    case CmState::time_wait: return answer(arrival, wire::Drep{dreq.remote_id, dreq.local_id});
    case CmState::dreq_sent:
      // Both ends disconnect at once. Our consumer has had its say, so answer for it.
      enter(*connection, CmState::time_wait);
      answer(arrival, wire::Drep{dreq.remote_id, dreq.local_id});
      break;
    case CmState::rep_sent:
    case CmState::established:
      enter(*connection, CmState::dreq_received);
      forget_peer_qp(*connection);  // The peer is free to connect it anew.
      connection->transaction = arrival.transaction;
      break;
    default: return;
  }
  report(*connection, {.kind = Kind::disconnected});
}

void ConnectionManager::handle(const Arrival& arrival, const wire::Drep& drep) {
  Connection* connection = find(arrival, drep.remote_id, drep.local_id);
  if (connection == nullptr || connection->state != CmState::dreq_sent) return;
  enter(*connection, CmState::time_wait);
  report(*connection, {.kind = Kind::disconnected});
}

void ConnectionManager::handle(const Arrival& arrival, const wire::SidrReq& req) {
  const SidrKey key = sidr_key(arrival.back, req.request);
  if (const auto known = by_sidr_request_.find(key); known != by_sidr_request_.end()) {
    const Connection& connection = connections_.at(known->second);
    if (connection.repeatable) network_.send(connection.route, *connection.repeatable);
    return;
  }
  Connection& connection = create(arrival.back, QpType::ud);
  connection.state = CmState::sidr_req_received;
  connection.remote_id = req.request;
  connection.transaction = arrival.transaction;
  connection.service = req.service;
  by_sidr_request_.emplace(key, connection.local_id);

  const Gid source = addressed_gid(network_.port(arrival.back.port()), arrival.back).gid;
  await_consumer(connection, protocol_time(response_timeout) * (max_retries + 1),
                 {.path = {.service = req.service,
                           .destination = std::get<Gid>(key),
                           .source = source,
                           .pkey = req.pkey},
                  .offer = {.private_data = private_data_of(req)}});
}

void ConnectionManager::handle(const Arrival& arrival, const wire::SidrRep& rep) {
  Connection* connection = find(arrival, rep.request, CommId::none);
  if (connection == nullptr || connection->state != CmState::sidr_req_sent) return;
  enter(*connection, CmState::idle);
  report(*connection, {Kind::sidr_replied,
                       raw(rep.status),
                       {.private_data = private_data_of(rep), .qp = rep.qp, .qkey = rep.qkey}});
}

/// `patience` is how long the peer goes on asking.
void ConnectionManager::await_consumer(Connection& connection, Duration patience,
                                       const CmRequest& request) {
  set_deadline(connection, network_.now() + patience);
  consumer_.requested(connection, request);
}

/// A QP has one connection. A peer that offers it again has forgotten the first.
bool ConnectionManager::end_stale_connection(const Arrival& arrival, const QpKey& peer) {
  const auto stale = by_peer_qp_.find(peer);
  if (stale == by_peer_qp_.end()) return false;
  Connection& connection = connections_.at(stale->second);
  if (!comes_from_peer(arrival, connection)) return false;
  if (connection.state == CmState::established) send_dreq(connection);
  return true;
}

void ConnectionManager::remember_peer(const Connection& connection) {
  by_peer_id_[{connection.remote_guid, connection.remote_id}] = connection.local_id;
  by_peer_qp_[{connection.remote_guid, connection.remote_qp, connection.passive}] =
      connection.local_id;
}

Connection* ConnectionManager::find(const Arrival& arrival, CommId local, CommId remote) {
  const auto found = connections_.find(local);
  if (found == connections_.end() || found->second.remote_id != remote) return nullptr;
  return comes_from_peer(arrival, found->second) ? &found->second : nullptr;
}

Connection* ConnectionManager::find_by_peer(const Arrival& arrival, Guid guid, CommId remote) {
  const auto found = by_peer_id_.find({guid, remote});
  return found == by_peer_id_.end() ? nullptr : find(arrival, found->second, remote);
}

/// Over Ethernet any machine may send, and must not speak for another.
bool ConnectionManager::comes_from(const Arrival& arrival, const Gid& peer) const {
  return !network_.port(arrival.back.port()).ethernet() ||
         arrival.back.address.global.value_or(GlobalRoute{}).destination == peer;
}

bool ConnectionManager::comes_from_peer(const Arrival& arrival,
                                        const Connection& connection) const {
  // On InfiniBand a GRH names one function, which has no say in another's connections.
  const bool names_function =
      arrival.back.address.global && !network_.port(arrival.back.port()).ethernet();
  if (names_function && arrival.back.port() != connection.route.port()) return false;
  return comes_from(arrival, connection.route.address.global.value_or(GlobalRoute{}).destination);
}

void ConnectionManager::answer(const Arrival& arrival, const wire::CmBody& body) {
  network_.send(arrival.back, wire::encode({.transaction = arrival.transaction, .body = body}));
}

}  // namespace softhca::cm
