// Checks each command and carries it out.
#include "abi/ucma/commands.hpp"

#include "abi/ucma/marshal.hpp"
#include "abi/ucma/prefetched_answers.hpp"
#include "base/result.hpp"

namespace softhca::ucma {
namespace {

using cm::Endpoint;
using cm::Id;
using cm::RdmaCm;
using reasons::InvalidValue;
using Outcome = Result<Response>;

struct Call {
  Device& device;
  Channel& channel;
  Channel* named;
  ByteView input;
  ByteView appended;
  std::size_t room;

  [[nodiscard]] RdmaCm& cm() const { return device.cm(); }
  [[nodiscard]] Result<Context*> context(std::uint32_t handle) const {
    SOFTHCA_LET(found, device.find(channel, handle));
    if (found->id->state == cm::IdState::removed) return refuse(reasons::SystemError{ENXIO});
    return found;
  }
  [[nodiscard]] Result<Id*> id(std::uint32_t handle) const {
    SOFTHCA_LET(found, context(handle));
    return found->id;
  }
  [[nodiscard]] Result<> need_room(std::size_t size) const {
    if (room >= size) return {};
    return refuse(
        reasons::ShortCommand{static_cast<std::uint32_t>(room), static_cast<std::uint32_t>(size)});
  }
  /// An older library has no room for the fields at the end.
  [[nodiscard]] Response respond(std::uint64_t address, ByteView bytes) const {
    const ByteView fitting = bytes.first(std::min(room, bytes.size()));
    return {address, Bytes(fitting.begin(), fitting.end())};
  }
};

Outcome silently(const Result<>& result) {
  SOFTHCA_TRY(result);
  return Response{};
}

Result<> require_zero(std::uint32_t reserved) {
  if (reserved != 0) return refuse(InvalidValue{Quantity::flags, reserved});
  return {};
}

Outcome create_id(const Call& call, const rdma_ucm_create_id& command) {
  SOFTHCA_TRY(call.need_room(sizeof(rdma_ucm_create_id_resp)));
  SOFTHCA_LET(context, call.device.create(call.channel, command.uid, cm::PortSpace{command.ps},
                                          QpType{command.qp_type}));
  return call.respond(command.response, bytes_in(context->id->handle));
}

Outcome destroy_id(const Call& call, const rdma_ucm_destroy_id& command) {
  SOFTHCA_TRY(call.need_room(sizeof(rdma_ucm_destroy_id_resp)));
  SOFTHCA_LET(context, call.device.find(call.channel, command.id));
  if (load_prefix<std::byte>(call.appended) == spare_unread_events && !context->queued.empty()) {
    return refuse(reasons::SystemError{EBUSY});
  }
  if (call.device.on_destroy) call.device.on_destroy(*context);
  return call.respond(command.response, bytes_in(call.device.destroy(*context)));
}

Outcome migrate_id(const Call& call, const rdma_ucm_migrate_id& command) {
  if (call.named == nullptr) {
    return refuse(reasons::NoSuchObject{ObjectKind::cm_channel, command.fd});
  }
  SOFTHCA_TRY(call.need_room(sizeof(rdma_ucm_migrate_resp)));
  SOFTHCA_LET(context, call.device.find(*call.named, command.id));
  call.device.migrate(*context, call.channel);
  return call.respond(command.response, bytes_in(context->events_reported));
}

Outcome bind_to(const Call& call, std::uint32_t handle, const Result<Endpoint>& source) {
  SOFTHCA_TRY(source);
  SOFTHCA_LET(id, call.id(handle));
  return silently(call.cm().bind(*id, *source));
}

Outcome bind_ip(const Call& call, const rdma_ucm_bind_ip& command) {
  return bind_to(call, command.id, read_endpoint(bytes_in(command.addr)));
}

Outcome bind_any(const Call& call, const rdma_ucm_bind& command) {
  SOFTHCA_TRY(require_zero(command.reserved));
  return bind_to(call, command.id, read_endpoint(bytes_in(command.addr), command.addr_size));
}

Outcome resolve(const Call& call, std::uint32_t handle, const Result<Endpoint>& source,
                const Result<Endpoint>& destination) {
  SOFTHCA_TRY(source);
  SOFTHCA_TRY(destination);
  SOFTHCA_LET(id, call.id(handle));
  return silently(call.cm().resolve_address(*id, *source, *destination));
}

Outcome resolve_ip(const Call& call, const rdma_ucm_resolve_ip& command) {
  const bool has_source = command.src_addr.sin6_family != AF_UNSPEC;
  return resolve(call, command.id,
                 has_source ? read_endpoint(bytes_in(command.src_addr)) : Endpoint{},
                 read_endpoint(bytes_in(command.dst_addr)));
}

Outcome resolve_any(const Call& call, const rdma_ucm_resolve_addr& command) {
  SOFTHCA_TRY(require_zero(command.reserved));
  return resolve(call, command.id,
                 command.src_size != 0 ? read_endpoint(bytes_in(command.src_addr), command.src_size)
                                       : Endpoint{},
                 read_endpoint(bytes_in(command.dst_addr), command.dst_size));
}

Outcome resolve_route(const Call& call, const rdma_ucm_resolve_route& command) {
  SOFTHCA_LET(id, call.id(command.id));
  if (command.timeout_ms == 0) return refuse(InvalidValue{Quantity::timeout, 0});
  return silently(call.cm().resolve_route(*id));
}

Outcome query_route(const Call& call, const rdma_ucm_query& command) {
  SOFTHCA_TRY(call.need_room(offsetof(rdma_ucm_query_route_resp, ibdev_index)));
  SOFTHCA_LET(id, call.id(command.id));
  return call.respond(command.response, bytes_in(route_response(call.device.network(), *id)));
}

Outcome query(const Call& call, const rdma_ucm_query& command) {
  SOFTHCA_LET(id, call.id(command.id));
  if (command.option == RDMA_USER_CM_QUERY_PATH) {
    SOFTHCA_TRY(call.need_room(sizeof(rdma_ucm_query_path_resp)));
    return call.respond(command.response, path_response(*id, call.room));
  }
  if (command.option != RDMA_USER_CM_QUERY_ADDR && command.option != RDMA_USER_CM_QUERY_GID) {
    return refuse(reasons::UnknownOption{.name = command.option});
  }
  SOFTHCA_TRY(call.need_room(offsetof(rdma_ucm_query_addr_resp, ibdev_index)));
  const auto answer = command.option == RDMA_USER_CM_QUERY_GID ? gid_response : address_response;
  return call.respond(command.response, bytes_in(answer(call.device.network(), *id)));
}

Outcome listen(const Call& call, const rdma_ucm_listen& command) {
  SOFTHCA_LET(id, call.id(command.id));
  return silently(call.cm().listen(*id, command.backlog));
}

Outcome connect(const Call& call, const rdma_ucm_connect& command) {
  if (command.conn_param.valid == 0) return refuse(InvalidValue{Quantity::flags, 0});
  SOFTHCA_LET(id, call.id(command.id));
  return silently(call.cm().connect(*id, read_offer(command.conn_param, command.ece)));
}

Outcome accept(const Call& call, const rdma_ucm_accept& command) {
  SOFTHCA_LET(context, call.context(command.id));
  Id& id = *context->id;
  if (command.conn_param.valid == 0) {
    return silently(id.type == QpType::ud ? call.cm().accept(id, {}) : call.cm().confirm(id));
  }
  SOFTHCA_TRY(call.cm().accept(id, read_offer(command.conn_param, command.ece)));
  context->uid = command.uid;
  return Response{};
}

Outcome reject(const Call& call, const rdma_ucm_reject& command) {
  using wire::RejectReason;
  const auto reason = command.reason == 0 ? RejectReason::consumer : RejectReason{command.reason};
  if (reason != RejectReason::consumer && reason != RejectReason::vendor_option_unsupported) {
    return refuse(InvalidValue{Quantity::reject_reason, command.reason});
  }
  SOFTHCA_LET(id, call.id(command.id));
  return silently(call.cm().reject(*id, reason,
                                   bytes_in(command.private_data).first(command.private_data_len)));
}

Outcome disconnect(const Call& call, const rdma_ucm_disconnect& command) {
  SOFTHCA_LET(id, call.id(command.id));
  if (call.device.on_disconnect) call.device.on_disconnect(*id);
  return silently(call.cm().disconnect(*id));
}

Outcome notify(const Call& call, const rdma_ucm_notify& command) {
  SOFTHCA_LET(id, call.id(command.id));
  if (command.event != raw(EventType::communication_established)) {
    return refuse(InvalidValue{Quantity::event, command.event});
  }
  return silently(call.cm().notify_established(*id));
}

Bytes prefetch_queries(const Call& call, const Id& id) {
  Bytes answers;
  const auto add = [&](std::uint32_t option, ByteView answer) {
    add_answer(answers, {RDMA_USER_CM_CMD_QUERY, raw(id.handle), option}, answer);
  };
  add(RDMA_USER_CM_QUERY_ADDR, bytes_in(address_response(call.device.network(), id)));
  add(RDMA_USER_CM_QUERY_GID, bytes_in(gid_response(call.device.network(), id)));
  add(RDMA_USER_CM_QUERY_PATH, path_response(id, SIZE_MAX));
  return answers;
}

Bytes prefetch_qp_attributes(const Call& call, Id& id) {
  Bytes answers;
  // For a datagram id, the question also fixes its Q_Key.
  if (id.connection == nullptr || id.type == QpType::ud) return answers;
  for (const QpState state : {QpState::init, QpState::rtr, QpState::rts}) {
    if (const auto change = call.cm().qp_change(id, state)) {
      add_answer(answers, {RDMA_USER_CM_CMD_INIT_QP_ATTR, raw(id.handle), raw(state)},
                 bytes_in(qp_attributes(*change)));
    }
  }
  return answers;
}

Bytes prefetch_after(const Call& call, const rdma_ucm_event_resp& event) {
  using enum cm::IdEventType;
  const auto is = [&](cm::IdEventType type) { return event.event == raw(type); };
  const bool queried = is(address_resolved) || is(route_resolved) || is(connect_request);
  if (!queried && !is(connect_response)) return {};
  const auto id = call.id(event.id);
  if (!id) return {};
  return queried ? prefetch_queries(call, **id) : prefetch_qp_attributes(call, **id);
}

Outcome init_qp_attributes(const Call& call, const rdma_ucm_init_qp_attr& command) {
  SOFTHCA_TRY(call.need_room(sizeof(ib_uverbs_qp_attr)));
  SOFTHCA_TRY(at_most(Quantity::qp_state, command.qp_state, raw(QpState::error)));
  SOFTHCA_LET(id, call.id(command.id));
  SOFTHCA_LET(change, call.cm().qp_change(*id, static_cast<QpState>(command.qp_state)));
  Response response = call.respond(command.response, bytes_in(qp_attributes(change)));
  response.prefetched = prefetch_qp_attributes(call, *id);
  return response;
}

Outcome get_event(const Call& call, const rdma_ucm_get_event& command) {
  SOFTHCA_TRY(call.need_room(offsetof(rdma_ucm_event_resp, reserved)));
  SOFTHCA_LET(event, call.device.take_event(call.channel));
  Response response = call.respond(command.response, bytes_in(event));
  response.prefetched = prefetch_after(call, event);
  return response;
}

Outcome write_event(const Call& call, const WriteEventCommand& command) {
  if (command.event != user_event && command.event != library_event) {
    return refuse(InvalidValue{Quantity::event, command.event});
  }
  SOFTHCA_LET(context, call.context(command.id));
  SOFTHCA_TRY(at_most(Quantity::unread_events, context->queued.size() + 1, max_written_events));
  rdma_ucm_event_resp response = event_response({}, QpType::ud);
  response.uid = context->uid;
  response.id = command.id;
  response.event = command.event;
  response.status = command.status;
  std::memcpy(&response.param, &command.argument, sizeof command.argument);
  call.device.queue({.context = context, .response = response});
  return Response{};
}

template <class Value>
Result<Value> option_value(ByteView bytes) {
  if (bytes.size() != sizeof(Value)) {
    return refuse(InvalidValue{Quantity::option_size, bytes.size()});
  }
  return load<Value>(bytes.data());
}

Result<> set_id_option(RdmaCm& cm, Id& id, std::uint32_t name, ByteView bytes) {
  if (name == RDMA_OPTION_ID_TOS || name == RDMA_OPTION_ID_ACK_TIMEOUT) {
    SOFTHCA_LET(value, option_value<std::uint8_t>(bytes));
    if (name == RDMA_OPTION_ID_ACK_TIMEOUT) return cm.set_ack_timeout(id, value);
    id.type_of_service = value;
    return {};
  }
  if (name == RDMA_OPTION_ID_REUSEADDR || name == RDMA_OPTION_ID_AFONLY) {
    SOFTHCA_LET(value, option_value<int>(bytes));
    return name == RDMA_OPTION_ID_AFONLY ? cm.set_family_only(id, value != 0)
                                         : cm.set_reuse_address(id, value != 0);
  }
  return refuse(reasons::UnknownOption{RDMA_OPTION_ID, name});
}

Outcome set_option(const Call& call, const rdma_ucm_set_option& command) {
  SOFTHCA_TRY(at_most(Quantity::option_size, command.optlen, max_option_size));
  SOFTHCA_LET(id, call.id(command.id));
  if (call.appended.size() != command.optlen) {
    return refuse(reasons::BadMemory{.address = command.optval});
  }
  if (command.level == RDMA_OPTION_ID) {
    return silently(set_id_option(call.cm(), *id, command.optname, call.appended));
  }
  if (command.level != RDMA_OPTION_IB || command.optname != RDMA_OPTION_IB_PATH) {
    return refuse(reasons::UnknownOption{command.level, command.optname});
  }
  SOFTHCA_LET(path, read_path(call.appended));
  return silently(call.cm().set_path(*id, path));
}

Outcome join(const Call& call, const auto& command, const Result<Endpoint>& group,
             cm::Membership kind) {
  SOFTHCA_TRY(group);
  SOFTHCA_TRY(call.need_room(sizeof(rdma_ucm_create_id_resp)));
  SOFTHCA_LET(context, call.context(command.id));
  SOFTHCA_LET(handle, call.device.join(*context, command.uid, *group, kind));
  return call.respond(command.response, bytes_in(handle));
}

Outcome join_ip(const Call& call, const rdma_ucm_join_ip_mcast& command) {
  return join(call, command, read_endpoint(bytes_in(command.addr)), cm::Membership::full);
}

Outcome join_any(const Call& call, const rdma_ucm_join_mcast& command) {
  if (command.join_flags >= RDMA_MC_JOIN_FLAG_RESERVED) {
    return refuse(InvalidValue{Quantity::flags, command.join_flags});
  }
  return join(call, command, read_endpoint(bytes_in(command.addr), command.addr_size),
              command.join_flags == RDMA_MC_JOIN_FLAG_FULLMEMBER ? cm::Membership::full
                                                                 : cm::Membership::send_only);
}

Outcome leave(const Call& call, const rdma_ucm_destroy_id& command) {
  SOFTHCA_TRY(call.need_room(sizeof(rdma_ucm_destroy_id_resp)));
  SOFTHCA_LET(reported, call.device.leave(call.channel, cm::JoinHandle{command.id}));
  return call.respond(command.response, bytes_in(reported));
}

/// An older library's command may end after `least` bytes.
template <class Command>
Outcome run(const Call& call, Outcome (*handler)(const Call&, const Command&),
            std::size_t least = sizeof(Command)) {
  if (call.input.size() < least)
    return refuse(InvalidValue{Quantity::command_size, call.input.size()});
  return handler(call, load_prefix<Command>(call.input));
}

Outcome dispatch(const Call& call, std::uint32_t command) {
  switch (command) {
    case RDMA_USER_CM_CMD_CREATE_ID: return run(call, create_id);
    case RDMA_USER_CM_CMD_DESTROY_ID: return run(call, destroy_id);
    case RDMA_USER_CM_CMD_BIND_IP: return run(call, bind_ip);
    case RDMA_USER_CM_CMD_RESOLVE_IP: return run(call, resolve_ip);
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE: return run(call, resolve_route);
    case RDMA_USER_CM_CMD_QUERY_ROUTE: return run(call, query_route);
    case RDMA_USER_CM_CMD_CONNECT: return run(call, connect, offsetof(rdma_ucm_connect, ece));
    case RDMA_USER_CM_CMD_LISTEN: return run(call, listen);
    case RDMA_USER_CM_CMD_ACCEPT: return run(call, accept, offsetof(rdma_ucm_accept, ece));
    case RDMA_USER_CM_CMD_REJECT: return run(call, reject);
    case RDMA_USER_CM_CMD_DISCONNECT: return run(call, disconnect);
    case RDMA_USER_CM_CMD_INIT_QP_ATTR: return run(call, init_qp_attributes);
    case RDMA_USER_CM_CMD_GET_EVENT: return run(call, get_event);
    case RDMA_USER_CM_CMD_GET_OPTION: return refuse(reasons::UnknownOption{});
    case RDMA_USER_CM_CMD_SET_OPTION: return run(call, set_option);
    case RDMA_USER_CM_CMD_NOTIFY: return run(call, notify);
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST: return run(call, join_ip);
    case RDMA_USER_CM_CMD_LEAVE_MCAST: return run(call, leave);
    case RDMA_USER_CM_CMD_MIGRATE_ID: return run(call, migrate_id);
    case RDMA_USER_CM_CMD_QUERY: return run(call, query);
    case RDMA_USER_CM_CMD_BIND: return run(call, bind_any);
    case RDMA_USER_CM_CMD_RESOLVE_ADDR: return run(call, resolve_any);
    case RDMA_USER_CM_CMD_JOIN_MCAST: return run(call, join_any);
    // Service records need a subnet administrator.
    case resolve_service_command: return refuse(reasons::Unsupported{Quantity::command, command});
    case write_event_command: return run(call, write_event);
    default: return refuse(InvalidValue{Quantity::command, command});
  }
}

}  // namespace

Result<Response> execute(Device& device, Channel& channel, ByteView written, Channel* named) {
  const auto header = load_prefix<rdma_ucm_cmd_hdr>(written);
  if (written.size() < sizeof header + header.in) {
    return refuse(InvalidValue{Quantity::command_size, written.size()});
  }
  const ByteView body = written.subspan(sizeof header);
  return dispatch(
      {device, channel, named, body.first(header.in), body.subspan(header.in), header.out},
      header.cmd);
}

}  // namespace softhca::ucma
