// A queried QP as the InfiniBand access layer shows it: in the forms that CM messages and path
// records use, and with each path complete in itself.
#pragma once

#include "softhca/domains.hpp"

namespace softhca::access_layer {

/// A number whose bytes lie in network order.
template <class Int>
struct NetworkOrder {
  Int stored = 0;

  bool operator==(const NetworkOrder&) const = default;
};

/// As in a path record.
enum class Rate : std::uint8_t {
  unknown = 0,
  gbps_2_5 = 2,
  gbps_10 = 3,
  gbps_30 = 4,
  gbps_5 = 5,
  gbps_20 = 6,
  gbps_40 = 7,
  gbps_60 = 8,
  gbps_80 = 9,
  gbps_120 = 10,
};

struct RoutingHeader {
  /// 4, 8 and 20 bits. The version is left 0.
  NetworkOrder<std::uint32_t> version_class_flow;
  std::uint8_t hop_limit = 0;
  Gid source;
  Gid destination;

  bool operator==(const RoutingHeader&) const = default;
};

/// All zero for a path that the QP does not have.
struct PathView {
  PortNumber port = 0;
  NetworkOrder<std::uint16_t> lid;
  std::uint8_t service_level = 0;
  std::uint8_t path_bits = 0;
  Rate rate = Rate::unknown;
  std::optional<RoutingHeader> grh;
  Mtu mtu{};
  std::uint8_t timeout = 0;
  std::uint8_t retry_count = 0;
  std::uint8_t rnr_retry_count = 0;

  bool operator==(const PathView&) const = default;
};

struct QpView {
  // Fixed at creation. A handle is empty where the QP has no such object.
  ProtectionDomain domain;
  CompletionQueue send_cq;
  CompletionQueue receive_cq;
  SharedReceiveQueue srq;
  QpType type{};
  NetworkOrder<std::uint32_t> number;
  QpCapacity capacity;
  bool signal_all = false;

  // Zero in RESET, but for the port of a special QP.
  QpState state = QpState::reset;
  Access access = Access::none;
  std::uint16_t pkey_index = 0;
  NetworkOrder<std::uint32_t> destination;
  NetworkOrder<std::uint32_t> qkey;
  NetworkOrder<std::uint32_t> send_psn;
  NetworkOrder<std::uint32_t> receive_psn;
  std::uint8_t initiator_depth = 0;
  std::uint8_t responder_depth = 0;
  MigrationState migration = MigrationState::migrated;
  PathView primary;
  PathView alternate;
};

/// For a QP of any model. Refused if a path's source GID has left its port's table.
Result<QpView> query(const QueuePair& qp);

}  // namespace softhca::access_layer
