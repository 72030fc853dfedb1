// The messages of the InfiniBand connection manager. "Local" always means the sender.
#pragma once

#include <optional>
#include <variant>

#include "base/bytes.hpp"
#include "softhca/types.hpp"
#include "wire/mad.hpp"

namespace softhca::wire {

/// One end's name for a connection.
enum class CommId : std::uint32_t { none };

/// The message that an MRA or a REJ is about.
enum class CmSubject : std::uint8_t { req, rep, other };

enum class RejectReason : std::uint16_t {
  timeout = 4,
  invalid_service_id = 8,
  invalid_transport_type = 9,
  stale_connection = 10,
  invalid_gid = 12,
  invalid_mtu = 26,
  consumer = 28,
  vendor_option_unsupported = 35,
};

enum class SidrStatus : std::uint8_t { success, unsupported, rejected };

enum class TransportService : std::uint8_t { rc, uc, rd, extended };
inline constexpr std::uint8_t extended_transport_xrc = 1;

template <std::size_t size>
using ByteField = std::array<std::byte, size>;

struct ReqPath {
  Lid local_lid{};
  Lid remote_lid{};
  Gid local_gid;
  Gid remote_gid;
  std::uint32_t flow_label = 0;
  std::uint8_t rate = 0;
  std::uint8_t traffic_class = 0;
  std::uint8_t hop_limit = 0;
  std::uint8_t service_level = 0;
  bool subnet_local = false;
  std::uint8_t ack_timeout = 0;
};

/// Asks for a connection.
struct Req {
  CommId local_id{};
  std::uint32_t vendor = 0;
  std::uint64_t service = 0;
  Guid guid{};
  Qpn qp{};
  std::uint8_t responder_resources = 0;
  std::uint8_t initiator_depth = 0;
  std::uint8_t remote_response_timeout = 0;
  TransportService transport{};
  bool flow_control = false;
  Psn starting_psn;
  std::uint8_t local_response_timeout = 0;
  std::uint8_t retry_count = 0;
  Pkey pkey{};
  Mtu mtu{};
  std::uint8_t rnr_retry_count = 0;
  std::uint8_t max_cm_retries = 0;
  bool srq = false;
  std::uint8_t extended_transport = 0;
  ReqPath primary;
  ReqPath alternate;
  ByteField<92> private_data{};
};

/// Says that the answer to a message will take a while.
struct Mra {
  CommId local_id{};
  CommId remote_id{};
  CmSubject subject{};
  std::uint8_t service_timeout = 0;
};

struct Rej {
  CommId local_id{};
  CommId remote_id{};
  CmSubject subject{};
  std::uint8_t information_size = 0;
  RejectReason reason{};
  ByteField<72> information{};
  ByteField<148> private_data{};
};

/// Accepts a REQ.
struct Rep {
  CommId local_id{};
  CommId remote_id{};
  Qpn qp{};
  /// An XRC target's number lies in the field of the end-to-end context.
  Qpn xrc_qp{};
  std::uint32_t vendor = 0;
  Psn starting_psn;
  std::uint8_t responder_resources = 0;
  std::uint8_t initiator_depth = 0;
  std::uint8_t target_ack_delay = 0;
  bool flow_control = false;
  std::uint8_t rnr_retry_count = 0;
  bool srq = false;
  Guid guid{};
  ByteField<196> private_data{};
};

/// Ready to use: confirms a REP.
struct Rtu {
  CommId local_id{};
  CommId remote_id{};
};

/// Asks to disconnect.
struct Dreq {
  CommId local_id{};
  CommId remote_id{};
  Qpn remote_qp{};
};

struct Drep {
  CommId local_id{};
  CommId remote_id{};
};

/// Asks which datagram QP serves a service.
struct SidrReq {
  CommId request{};
  Pkey pkey{};
  std::uint64_t service = 0;
  ByteField<216> private_data{};
};

struct SidrRep {
  CommId request{};
  SidrStatus status{};
  std::uint32_t vendor = 0;
  Qpn qp{};
  std::uint64_t service = 0;
  Qkey qkey{};
  ByteField<136> private_data{};
};

/// In the order of their attribute numbers.
using CmBody = std::variant<Req, Mra, Rej, Rep, Rtu, Dreq, Drep, SidrReq, SidrRep>;

struct CmMessage {
  std::uint64_t transaction = 0;
  /// The header's attribute modifier, which carries options that `vendor` defines.
  std::uint32_t vendor_options = 0;
  CmBody body;
};

Mad encode(CmMessage message);
/// Nothing, if the MAD is of another class, version, method or attribute.
std::optional<CmMessage> decode_cm(const Mad& mad);

/// What starts the private data of a request to a service that an IP address and port name.
struct IpCmHeader {
  static constexpr std::size_t size = 36;

  bool ipv6 = false;
  std::uint16_t source_port = 0;
  /// IPv4 addresses are mapped.
  Gid source;
  Gid destination;

  bool operator==(const IpCmHeader&) const = default;
};

ByteField<IpCmHeader::size> encode(const IpCmHeader& header);
std::optional<IpCmHeader> decode_ip_cm(ByteView private_data);

}  // namespace softhca::wire
