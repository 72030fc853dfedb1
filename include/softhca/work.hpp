// Work requests and their completions, as a privileged consumer writes and reads them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "softhca/reason.hpp"

namespace softhca {

/// A datagram's receive buffer starts with this much room for a routing header.
inline constexpr std::uint32_t grh_bytes = 40;
/// As a request's Q_Key, it stands for the sending QP's own.
inline constexpr Qkey own_qkey{0x80000000};

/// An entry of a gather or scatter list.
struct Segment {
  std::uint64_t address = 0;
  std::uint32_t length = 0;
  Lkey key{};
};

/// A place in the peer's memory.
struct RemotePlace {
  RemoteAddress address{};
  Rkey key{};
};

/// Where a datagram goes, or a DC initiator's request.
struct Destination {
  Address address;
  Qpn qp{};
  Qkey qkey = own_qkey;
  /// Only QP1 looks at it: other QPs have an index of their own.
  std::uint16_t pkey_index = 0;
  /// The DC target's.
  std::uint64_t dc_key = 0;
};

struct WindowBinding {
  WindowType type = WindowType::one;
  /// The key that the window has afterwards.
  Rkey key{};
  Lkey region{};
  std::uint64_t address = 0;
  /// 0 unbinds a window of type one.
  std::uint64_t length = 0;
  Access access = Access::none;
};

/// Cuts a request into datagrams, each with `header` and up to `segment_size` bytes of the data.
struct LargeSend {
  std::vector<std::byte> header;
  std::uint16_t segment_size = 0;
};

/// Each opcode looks only at the fields that concern it.
struct SendRequest {
  std::uint64_t id = 0;
  Opcode opcode = Opcode::send;
  std::vector<Segment> segments;
  /// For writes, reads and atomics.
  RemotePlace remote;
  /// On UD and special QPs, and DC initiators.
  Destination to;
  /// On an XRC initiator.
  Srqn srq{};
  /// In host order.
  std::uint32_t immediate = 0;
  std::uint64_t compare = 0;
  /// Also the value of an atomic write.
  std::uint64_t swap_or_add = 0;
  /// Without it, a flush is for the whole region.
  std::optional<std::uint32_t> flush_length;
  /// For a local invalidate or a send with invalidate.
  Rkey invalidate{};
  WindowBinding bind;
  LargeSend large_send;
  bool signaled = true;
  bool solicited = false;
  bool fenced = false;
};

struct ReceiveRequest {
  std::uint64_t id = 0;
  std::vector<Segment> segments;
};

/// The request at which a chain stopped. Those before it have been posted.
struct BadRequest {
  std::size_t index = 0;
  Reason reason;
};

using ChainResult = tl::expected<void, BadRequest>;

/// What a receive completion says of a datagram's sender.
struct Sender {
  Qpn qp{};
  Lid lid{};
  std::uint8_t service_level = 0;
  std::uint8_t path_bits = 0;
  /// Of the receiving port.
  std::uint16_t pkey_index = 0;
  /// The receive buffer starts with a routing header.
  bool global = false;
  /// Only on EFA, which has no LIDs.
  Gid gid;
};

/// After an error only `id`, `status`, `reason`, `qp` and `is_receive` mean anything.
struct Completion {
  std::uint64_t id = 0;
  Status status = Status::success;
  /// Behind an error. For a flushed request it is what broke the QP, if anything did.
  Reason reason;
  Qpn qp{};
  bool is_receive = false;
  /// For a receive: the sender's.
  Opcode opcode = Opcode::send;
  std::uint32_t length = 0;
  std::optional<std::uint32_t> immediate;
  std::optional<Rkey> invalidated;
  Sender sender;
  std::optional<Instant> timestamp;
};

}  // namespace softhca
