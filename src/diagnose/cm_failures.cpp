// rdma_cm's failed calls and error events, whose status is otherwise a bare number.
#include "cm/rdma_cm/resolver.hpp"
#include "diagnose/calls.hpp"
#include "diagnose/causes.hpp"

namespace softhca::daemon {
namespace {

using cm::CmState;
using cm::Endpoint;
using cm::Id;
using cm::IdEventType;
using cm::IdState;
using wire::RejectReason;

std::string_view call_of(std::uint32_t command) {
  switch (command) {
    case RDMA_USER_CM_CMD_CREATE_ID: return "rdma_create_id";
    case RDMA_USER_CM_CMD_DESTROY_ID: return "rdma_destroy_id";
    case RDMA_USER_CM_CMD_BIND_IP:
    case RDMA_USER_CM_CMD_BIND: return "rdma_bind_addr";
    case RDMA_USER_CM_CMD_RESOLVE_IP:
    case RDMA_USER_CM_CMD_RESOLVE_ADDR: return "rdma_resolve_addr";
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE: return "rdma_resolve_route";
    case RDMA_USER_CM_CMD_CONNECT: return "rdma_connect";
    case RDMA_USER_CM_CMD_LISTEN: return "rdma_listen";
    case RDMA_USER_CM_CMD_ACCEPT: return "rdma_accept";
    case RDMA_USER_CM_CMD_REJECT: return "rdma_reject";
    case RDMA_USER_CM_CMD_DISCONNECT: return "rdma_disconnect";
    case RDMA_USER_CM_CMD_INIT_QP_ATTR: return "rdma_init_qp_attr";
    case RDMA_USER_CM_CMD_GET_EVENT: return "rdma_get_cm_event";
    case RDMA_USER_CM_CMD_SET_OPTION: return "rdma_set_option";
    case RDMA_USER_CM_CMD_NOTIFY: return "rdma_notify";
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST:
    case RDMA_USER_CM_CMD_JOIN_MCAST: return "rdma_join_multicast";
    case RDMA_USER_CM_CMD_LEAVE_MCAST: return "rdma_leave_multicast";
    case RDMA_USER_CM_CMD_MIGRATE_ID: return "rdma_migrate_id";
    default: return "a call of librdmacm";
  }
}

std::string text_of(const Endpoint& end) {
  return say(end.address.ipv4() ? "{}:{}" : "[{}]:{}",
             {explain::address_text(end.address), end.port});
}

ProcessId owner_of(const ucma::Context& context) { return context.channel->owner; }

const ucma::Context* find_context(const ucma::Device& cm, auto matches) {
  for (const auto& [handle, context] : cm.contexts()) {
    if (matches(context)) return &context;
  }
  return nullptr;
}

const ucma::Context* listener_for(const ucma::Device& cm, const Id& id) {
  const cm::HostTables* peer = id.host->peer_at(id.destination.address);
  return find_context(cm, [&](const ucma::Context& other) {
    return other.id->state == IdState::listening && other.id->space == id.space &&
           other.id->host == (peer != nullptr ? peer : id.host) &&
           other.id->source.port == id.destination.port;
  });
}

std::string listeners(const Scene& scene, const ucma::Device& cm) {
  Lines all;
  for (const auto& [handle, context] : cm.contexts()) {
    if (context.id->state != IdState::listening) continue;
    all.push_back(say("{} ({}) by {}", {text_of(context.id->source), name_of(context.id->space),
                                        scene.who(owner_of(context))}));
  }
  std::ranges::sort(all);
  return all.empty() ? "it has no listener at all: start the server first, in the same fabric"
                     : "its listeners are " + list_of(all);
}

/// By the ports themselves: one that is tied to an interface has only that one's addresses.
std::vector<Gid> served_addresses(const ucma::Device& cm, const cm::HostTables& host) {
  std::vector<Gid> addresses;
  for (const GidEntry& entry : host.addresses) {
    const bool served = std::ranges::any_of(cm.network().ports(), [&](const mad::PortInfo& port) {
      return port.present && host.devices.has(port.id.adapter) &&
             (!port.ethernet() || port.find_gid(entry.gid));
    });
    if (served && std::ranges::count(addresses, entry.gid) == 0) addresses.push_back(entry.gid);
  }
  return addresses;
}

Lines reason_cause(const Scene& scene, const ucma::Device& cm, const cm::HostTables& host,
                   const Reason& reason) {
  using namespace reasons;
  if (reason.is<Injected>()) return injected_cause(scene, reason);
  if (const auto silent = reason.as<HostSilent>()) return {silent_host_cause(scene, *silent)};
  Lines lines{describe(reason)};
  std::optional<std::uint16_t> taken;
  if (const auto used = reason.as<PortInUse>()) taken = used->port;
  if (const auto used = reason.as<PortOverlapsWildcard>()) taken = used->port;
  const ucma::Context* holder = find_context(cm, [&](const ucma::Context& context) {
    return context.id->host == &host && context.id->bound_service &&
           context.id->source.port == taken;
  });
  if (holder != nullptr) {
    lines.push_back(say("{} has {}", {scene.who(owner_of(*holder)), text_of(holder->id->source)}));
  }
  if (const auto absent = reason.as<NoListener>()) {
    const Endpoint there = cm::ip_endpoint(absent->address);
    const bool of_a_port = std::ranges::any_of(
        cm.network().ports(),
        [&](const mad::PortInfo& port) { return port.find_gid(absent->address).has_value(); });
    const bool here = there.wildcard() || of_a_port || host.has_address(there.address) ||
                      host.peer_at(there.address) != nullptr ||
                      (there.loopback() && !cm::listens_on_loopback(cm.network()));
    if (!here) {
      return {say("the machine at {} answered that nobody listens on its port {}",
                  {explain::address_text(absent->address), absent->port}),
              "start the server there first"};
    }
    lines.push_back(listeners(scene, cm));
  }
  if (reason.is<ForeignAddress>() || reason.is<NotListening>() || reason.is<NoPortForAddress>() ||
      reason.is<AddressUnreachable>()) {
    Lines addresses;
    for (const Gid& address : served_addresses(cm, host)) {
      addresses.push_back(explain::address_text(address));
      if (const auto unserved = reason.as<NoPortForAddress>();
          !unserved || unserved->address != address)
        continue;
      lines[0] =
          say("{} is an IP address of this machine, but the ports that have it do not suit this id",
              {addresses.back()});
      lines.emplace_back(
          "AF_IB needs the GID of an InfiniBand port, and RDMA_PS_IPOIB an InfiniBand port; "
          "--devices may hide one");
    }
    lines.push_back(addresses.empty()
                        ? "the adapters have none of this machine's addresses"
                        : "the adapters have this machine's addresses: " + list_of(addresses));
    for (const mad::PortInfo& port : cm.network().ports()) {
      if (port.active || !port.present || !host.devices.has(port.id.adapter) || lines.size() > 4)
        continue;
      lines.push_back(say("port {} is not active",
                          {port_name(scene.core().adapters()[port.id.adapter], port.id.number)}));
    }
  }
  return lines;
}

/// A host without namespaces sees the machine's interfaces, and libfabric tries to bind to each.
bool probes_machine(const Scene& scene, ProcessId caller, const cm::HostTables& host,
                    const Reason& reason) {
  const auto foreign = reason.as<reasons::ForeignAddress>();
  return foreign && host.peer_at(foreign->address) == nullptr &&
         !scene.program(caller)->host.empty() &&
         host.addresses.front().interface.data() == std::string_view("lo");
}

std::string reject_words(RejectReason reason) {
  switch (reason) {
    case RejectReason::timeout: return "the peer has given up waiting, or has destroyed its id";
    case RejectReason::invalid_service_id: return "nobody listens on that port";
    case RejectReason::invalid_transport_type: return "the peer does not serve this type of QP";
    case RejectReason::stale_connection: return "the peer has this QP in an earlier connection";
    case RejectReason::invalid_gid:
      return "the peer's port does not have the GID that was asked for";
    case RejectReason::invalid_mtu: return "the path MTU is above that of the peer's port";
    case RejectReason::vendor_option_unsupported: return "the peer lacks a vendor option (ECE)";
    case RejectReason::consumer:
      return "the peer called rdma_reject, or destroyed its id or ended before the connection "
             "stood";
    default: return "the peer's connection manager refused the request";
  }
}

Verdict rejection(const Scene& scene, const ucma::Device& cm, const ucma::Context& context,
                  std::uint32_t status) {
  const Id& id = *context.id;
  const auto reason = static_cast<RejectReason>(status);
  Verdict verdict{{.details = {say("reason {}: {}", {status, reject_words(reason)})}}};
  const ucma::Context* listener = listener_for(cm, id);
  if (listener == nullptr || (id.connection != nullptr && id.connection->passive)) return verdict;
  verdict.explanation.details.push_back(
      say("the listener is {}, on {}",
          {scene.who(owner_of(*listener)), text_of(listener->id->source)}));
  // Two peers that connect to each other at once keep one connection, and reject the other.
  const bool listens_too =
      find_context(cm, [&](const ucma::Context& own) {
        return own.id->state == IdState::listening && owner_of(own) == owner_of(context);
      }) != nullptr;
  if (reason == RejectReason::consumer && listens_too && owner_of(*listener) != owner_of(context)) {
    verdict.tone = Tone::note;
  }
  return verdict;
}

std::string_view event_name(IdEventType type) {
  switch (type) {
    case IdEventType::address_error: return "RDMA_CM_EVENT_ADDR_ERROR";
    case IdEventType::route_error: return "RDMA_CM_EVENT_ROUTE_ERROR";
    case IdEventType::unreachable: return "RDMA_CM_EVENT_UNREACHABLE";
    case IdEventType::rejected: return "RDMA_CM_EVENT_REJECTED";
    default: return "an error event";
  }
}

std::string next_step_of(const Scene& scene, const ucma::Device& cm, const Id& id) {
  const std::string peer = text_of(id.destination);
  if (id.state == IdState::listening) return "an id listens on " + text_of(id.source);
  if (id.state == IdState::address_resolved)
    return "the id for " + peer + " needs rdma_resolve_route";
  if (id.state == IdState::route_resolved) return "the id for " + peer + " needs rdma_connect";
  switch (id.connection != nullptr ? id.connection->state : CmState::idle) {
    case CmState::req_sent:
    case CmState::sidr_req_sent: {
      const ucma::Context* listener = listener_for(cm, id);
      if (listener == nullptr) return "the request to " + peer + " has no answer yet";
      return say("the request to {} waits for {} to call {}",
                 {peer, scene.who(owner_of(*listener)),
                  listener->queued.empty() ? "rdma_accept" : "rdma_get_cm_event"});
    }
    case CmState::req_received:
    case CmState::sidr_req_received:
      return "the request from " + peer + " needs rdma_accept or rdma_reject";
    case CmState::rep_sent: return peer + " has been accepted, and has yet to take its event";
    case CmState::rep_received: return "the answer from " + peer + " needs rdma_establish";
    case CmState::established: return "an id is connected to " + peer;
    case CmState::dreq_sent:
      return "the disconnection waits for " + peer + " to call rdma_disconnect";
    default: return {};
  }
}

}  // namespace

Verdict explain_cm_call(const Scene& scene, const ucma::Device& cm, ProcessId caller,
                        ByteView written, const Reason& reason) {
  const std::uint32_t command = load_prefix<rdma_ucm_cmd_hdr>(written).cmd;
  // Clean-up code disconnects whether or not it has connected, and rdma_notify races by design.
  const bool harmless =
      command == RDMA_USER_CM_CMD_DISCONNECT || reason.is<reasons::AlreadyConnected>();
  const ucma::Context* own =
      find_context(cm, [&](const ucma::Context& context) { return owner_of(context) == caller; });
  const cm::HostTables& host = own != nullptr ? *own->id->host : cm.host();
  return {{say("{} failed with {}", {call_of(command), error_name(reason.error_number())}),
           reason_cause(scene, cm, host, reason)},
          harmless || probes_machine(scene, caller, host, reason) ? Tone::note : Tone::explanation};
}

Verdict explain_cm_event(const Scene& scene, const ucma::Device& cm,
                         const rdma_ucm_event_resp& event) {
  const auto type = static_cast<IdEventType>(event.event);
  const auto status = static_cast<std::int32_t>(event.status);
  const std::string outcome =
      say("{}, status {}{}",
          {event_name(type), status, status < 0 ? " (" + error_name(0 - status) + ")" : ""});
  const auto found = cm.contexts().find(cm::IdHandle{event.id});
  if (found == cm.contexts().end()) return {{"an rdma_cm id got " + outcome}};
  const ucma::Context& context = found->second;
  const Id& id = *context.id;

  Verdict verdict;
  Lines& cause = verdict.explanation.details;
  if (!context.failure.is<reasons::None>()) {
    cause = reason_cause(scene, cm, *id.host, context.failure);
  } else if (type == IdEventType::rejected) {
    verdict = rejection(scene, cm, context, event.status);
  } else if (status == -ETIMEDOUT) {
    cause = {
        "the peer's connection manager did not answer, or its program neither accepted nor "
        "rejected in time"};
  } else {
    cause = {"the peer's program rejected the request"};
  }
  const bool passive = id.connection != nullptr && id.connection->passive;
  const std::string_view call = passive                              ? "rdma_accept"
                                : id.connection != nullptr           ? "rdma_connect"
                                : type == IdEventType::route_error   ? "rdma_resolve_route"
                                : type == IdEventType::address_error ? "rdma_resolve_addr"
                                                                     : "rdma_connect";
  verdict.explanation.headline =
      say("{}({}) ended in {}", {call, text_of(id.destination), outcome});
  return verdict;
}

Lines cm_conditions(const Scene& scene, const ucma::Device& cm, ProcessId process) {
  constexpr std::size_t most = 8;
  Lines lines;
  for (const auto& [handle, context] : cm.contexts()) {
    if (owner_of(context) != process || lines.size() == most) continue;
    std::string condition = next_step_of(scene, cm, *context.id);
    if (!condition.empty()) lines.push_back(std::move(condition));
  }
  std::ranges::sort(lines);
  return lines;
}

}  // namespace softhca::daemon
