// What the management agents know of the fabric, and their way to send on it.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "softhca/reason.hpp"
#include "wire/mad.hpp"
#include "wire/path_record.hpp"

namespace softhca::fabric {
class Uplink;
}

namespace softhca::wire {
struct MemberRecord;
}

namespace softhca::mad {

struct PortId {
  /// The adapter's index in the fabric.
  std::uint32_t adapter = 0;
  PortNumber number = 0;

  bool operator==(const PortId&) const = default;
};

struct PortInfo {
  PortId id;
  Guid node_guid{};
  std::uint32_t kernel_index = 0;
  LinkLayer link_layer{};
  /// False for that of a virtual function which has been removed. It is inactive, and has no GID.
  bool present = true;
  bool active = false;
  Lid lid{};
  Lid manager_lid{};
  Mtu mtu{};
  /// As a path record codes it.
  std::uint8_t rate = 0;
  /// The adapter acknowledges within 4.096 µs × 2^ack_delay.
  std::uint8_t ack_delay = 0;
  /// Its QPs can serve the FLUSH operation.
  bool flushes = false;
  /// By index. An unused row has an empty GID.
  std::vector<GidEntry> gids;
  std::vector<Pkey> pkeys;

  [[nodiscard]] bool ethernet() const { return link_layer == LinkLayer::ethernet; }
  /// The row with this GID; of several, the one of the `preferred` type.
  [[nodiscard]] std::optional<std::uint8_t> find_gid(const Gid& gid,
                                                     GidType preferred = GidType::roce_v2) const;
  /// The row for this partition; a full membership before a limited one.
  [[nodiscard]] std::optional<std::uint16_t> find_pkey(Pkey pkey) const;
};

/// The way from one of our ports to a peer's management QP.
struct MadRoute {
  std::uint32_t adapter = 0;
  Address address;
  std::uint16_t pkey_index = 0;
  Qpn qp = wire::gsi_qpn;
  Qkey qkey = wire::gsi_qkey;

  [[nodiscard]] PortId port() const { return {adapter, address.port}; }
};

/// The route that leaves `port` along `path`.
Result<MadRoute> route_along(const PortInfo& port, const wire::PathRecord& path,
                             GidType preferred = GidType::roce_v2);

/// The way to the subnet administrator, for multicast groups on InfiniBand.
class Memberships {
 public:
  /// It is never called before `join` returns.
  using Answer = std::function<void(const Result<wire::MemberRecord>& group)>;

  virtual void join(PortId port, const wire::MemberRecord& record, Answer answer) = 0;
  virtual void leave(PortId port, const wire::MemberRecord& record) = 0;

 protected:
  ~Memberships() = default;
};

class Network {
 public:
  virtual ~Network() = default;

  /// Every port as it is now, by adapter and number. Ports never come or go.
  [[nodiscard]] virtual std::span<const PortInfo> ports() const = 0;
  /// Null unless the fabric reaches other machines.
  [[nodiscard]] virtual const fabric::Uplink* uplink() const { return nullptr; }
  [[nodiscard]] virtual Instant now() const = 0;
  /// The datagram may get lost. No agent hears of it before this returns.
  virtual void send(const MadRoute& route, const wire::Mad& mad) = 0;

  /// Lowers a path's MTU and rate to those of the links between two InfiniBand ports. False if the
  /// switches do not lead there and back.
  virtual bool fit_to_route(PortId /*from*/, PortId /*to*/, wire::PathRecord& /*path*/) const {
    return true;
  }

  /// The port must exist.
  [[nodiscard]] const PortInfo& port(PortId id) const;

  /// Null if there is no administrator to ask.
  Memberships* memberships = nullptr;
};

}  // namespace softhca::mad
