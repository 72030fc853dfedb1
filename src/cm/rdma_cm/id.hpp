// An rdma_cm id, the counterpart of a socket, and its events.
#pragma once

#include <list>
#include <map>
#include <set>

#include "base/device_set.hpp"
#include "cm/connection.hpp"
#include "cm/rdma_cm/endpoint.hpp"

namespace softhca::cm {

struct HostTables;

enum class IdHandle : std::uint32_t {};
enum class JoinHandle : std::uint32_t {};

enum class IdState : std::uint8_t {
  idle,
  bound,
  listening,
  address_resolved,
  route_resolved,
  /// From the request on, however that ends.
  connecting,
  disconnected,
  /// Its device has gone, and it can only be destroyed.
  removed,
};

/// The port that an id uses, and the GIDs of both ends.
struct Attachment {
  PortId port;
  Gid source;
  Gid destination;
  Pkey pkey = default_pkey;
};

struct Id {
  IdHandle handle{};
  /// Whose addresses and ports it uses.
  HostTables* host = nullptr;
  PortSpace space{};
  /// A listener of the type `any_qp_type` takes every request.
  QpType type{};
  /// It attaches only to these.
  DeviceSet devices;
  IdState state = IdState::idle;
  Endpoint source;
  Endpoint destination;
  /// The service id whose port it holds.
  std::optional<std::uint64_t> bound_service;
  std::optional<Attachment> attachment;
  std::optional<wire::PathRecord> path;
  Connection* connection = nullptr;
  std::optional<Qkey> qkey;
  std::set<JoinHandle> joins;

  bool reuse_address = false;
  std::optional<bool> family_only;
  std::uint8_t type_of_service = 0;
  std::optional<std::uint8_t> ack_timeout;

  /// A request for which the listener's backlog has no room yet.
  struct Waiting {
    Id* id;
    ConnectionOffer offer;
  };
  // Of a listener.
  std::uint32_t backlog_room = 0;
  std::list<Waiting> waiting;
  /// Of a request: the port number that it came to.
  std::optional<std::uint16_t> served_port;
  // Of a waiting request.
  Id* listener = nullptr;
  std::list<Waiting>::iterator place;

  [[nodiscard]] bool listens_on(PortId port) const {
    return state == IdState::listening &&
           (attachment ? attachment->port.adapter == port.adapter : devices.has(port.adapter));
  }
  /// Whether it leaves its port to other families. IPv4 does, unless told otherwise.
  [[nodiscard]] bool keeps_to_family() const {
    return family_only.value_or(source.family == Family::ipv4);
  }
  [[nodiscard]] std::uint64_t service_of(const Endpoint& end) const {
    return end.family == Family::infiniband ? end.service : service_id(space, end.port);
  }
};

inline constexpr QpType any_qp_type{0};

/// The values are the ABI's.
enum class IdEventType : std::uint8_t {
  address_resolved = 0,
  address_error = 1,
  route_resolved = 2,
  route_error = 3,
  connect_request = 4,
  connect_response = 5,
  unreachable = 7,
  rejected = 8,
  established = 9,
  disconnected = 10,
  device_removal = 11,
  multicast_join = 12,
  multicast_error = 13,
  time_wait_exit = 15,
};

struct IdEvent {
  IdEventType type{};
  /// A negative errno, a reject reason or a SIDR status.
  std::int32_t status = 0;
  ConnectionOffer offer;
  /// For datagrams: the way to the peer or the group.
  Address address;
  /// Of a failure, where more is known than the status says.
  Reason why;
  /// The membership that a multicast event is about, if it has come after the join returned.
  std::optional<JoinHandle> join;
};

}  // namespace softhca::cm
