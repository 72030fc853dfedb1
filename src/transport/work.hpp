// WQEs and CQEs in no adapter's format, and the queues that the transport sees.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "memory/reach.hpp"
#include "softhca/types.hpp"
#include "wire/datagram.hpp"

namespace softhca::transport {

struct Burst;

inline constexpr std::uint32_t max_segments = 64;

/// Only the first `count` entries are ever initialised.
struct SgeList {
  std::uint32_t count;
  std::uint64_t length;
  std::array<memory::Segment, max_segments> entries;

  void clear() {
    count = 0;
    length = 0;
  }
  void add(const memory::Segment& segment) {
    entries[count++] = segment;
    length += segment.length;
  }
  [[nodiscard]] std::span<const memory::Segment> view() const { return {entries.data(), count}; }

  /// Checks the keys of `size` bytes from `offset` on, which the list holds.
  Result<> resolve(memory::Reach& reach, const memory::Bearer& bearer, Access wanted,
                   std::uint32_t offset, std::uint32_t size, memory::Extent* extents) const {
    if (count == 1 && size != 0) [[likely]] {
      return reach.resolve(bearer, raw(entries[0].key), wanted, entries[0].address + offset, size,
                           *extents);
    }
    return reach.resolve(bearer, view(), wanted, offset, size, extents);
  }
};

/// Room for a resolved list, and for a header before it.
using Extents = std::array<memory::Extent, max_segments + 1>;

struct DatagramTarget {
  Address address;
  Qpn qp;
  Qkey qkey;
  /// QP1 takes its P_Key from each WQE.
  std::optional<Pkey> pkey;
  /// All of this is still to be read from the request's `headers`.
  bool in_headers = false;
  /// All 64 bits of the field that a Q_Key lies in, which a DC target compares with its own.
  std::uint64_t dc_key = 0;
};

/// An address that the adapter keeps for a consumer.
enum class AddressNumber : std::uint32_t { none };

/// Those that the adapter is to write into the IP packet that a datagram or frame carries.
struct Checksums {
  bool ip = false;
  bool transport = false;
};

/// A checked copy of a send queue entry. A codec sets the fields that its opcode uses.
struct SendWqe {
  Opcode opcode;
  bool malformed;
  bool signaled;
  bool solicited;
  bool fenced;
  /// The segments whose key is 0 are this process's addresses, inside the queue or the request.
  bool inlined;
  Checksums checksums;
  /// The queue positions that it takes.
  std::uint32_t span;
  /// For models whose completions carry the consumer's id.
  std::uint64_t id;
  /// In host order; or the key to invalidate.
  std::uint32_t immediate;
  Srqn srq;
  /// Or where a copy goes, with an lkey.
  RemoteAddress remote_address;
  Rkey rkey;
  /// An atomic write's value is `swap_or_add`; it has no segments.
  memory::AtomicOperation atomic;
  /// Of a masked atomic, as its burst carries them. Its word is as long as its segments.
  std::array<std::byte, 2 * sizeof(std::uint64_t)> masks;
  memory::Flush flush;
  memory::WindowBind bind;
  /// A large send repeats this header before each `large_send_size` bytes.
  const std::byte* large_send_header;
  std::uint32_t large_send_header_size;
  std::uint32_t large_send_size;
  /// Stands for the target's address, if the codec sets it.
  AddressNumber address_number = AddressNumber::none;
  /// Left uninitialised until a datagram needs it.
  union Target {
    Target() {}  // NOLINT(modernize-use-equals-default): that would be deleted
    DatagramTarget datagram;
    /// Or until a connected QP's inline data does, which its queue holds in another order.
    std::array<std::byte, 256> inline_copy;
    memory::KeyChange key_change;
  } target;
  SgeList sges;
  wire::PackedHeaders headers;
};

struct ReceiveWqe {
  std::uint64_t id;
  memory::Domain domain;
  SgeList sges;
};

/// What a datagram or frame has been found to carry. All false if it is no IP packet.
struct Inspection {
  bool ipv4 : 1, ipv6 : 1, tcp : 1, udp : 1;
  bool ip_checksum_right : 1, transport_checksum_right : 1;
};

enum class RocePacket : std::uint8_t { none, v1, ipv6, ipv4 };

/// What the link knows about an arrival, and a receive completion reports.
struct Origin {
  Qpn qp{};
  Lid lid{};
  std::uint8_t service_level = 0;
  std::uint8_t path_bits = 0;
  std::uint16_t pkey_index = 0;
  bool global = false;
  bool ethernet = false;
  Inspection inspection{};
  /// On a closed network: the sender's. `lid` is then the receiver's address handle for it.
  std::uint8_t adapter = 0;
  /// Of a datagram.
  RocePacket roce{};
};

struct Cqe {
  Status status = Status::success;
  /// For a receive: the sender's.
  Opcode opcode = Opcode::send;
  bool solicited = false;
  /// Of an SRD request: its peer has never answered this QP.
  bool never_answered = false;
  /// The request's position in its queue.
  std::uint32_t index = 0;
  std::uint64_t id = 0;
  std::uint32_t length = 0;
  std::uint32_t immediate = 0;
  Origin origin;
};

inline Cqe cqe_of(const SendWqe& wqe, std::uint32_t index, Status status) {
  return {.status = status,
          .opcode = wqe.opcode,
          .index = index,
          .id = wqe.id,
          .length = static_cast<std::uint32_t>(wqe.sges.length)};
}

class SendQueue {
 public:
  /// False if nothing has been posted there.
  virtual bool fetch(std::uint32_t index, SendWqe& wqe) = 0;
  /// False if the completion queue is busy, and has not taken it.
  virtual bool complete(const Cqe& cqe) = 0;
  /// The request stays where it is, since the QP has not reached RTS.
  virtual void posted_early(const SendWqe& /*wqe*/) {}
  /// For SRD, whose WQE may be gone by now: the request is about to complete with `status`. If that
  /// is success, it has been waiting for long.
  virtual void troubled(const SendWqe& /*wqe*/, Status /*status*/, const Reason& /*cause*/) {}

 protected:
  ~SendQueue() = default;
};

class ReceiveQueue {
 public:
  enum class Found : std::uint8_t { yes, empty, busy, bad_srq };

  /// The protection domain of an XRC SRQ that this QP may use.
  virtual std::optional<memory::Domain> domain_of(Srqn srq) = 0;
  /// The receive that an earlier call took, or else the next one. `srq` matters for XRC only.
  virtual Found take(Srqn srq, ReceiveWqe& wqe) = 0;
  /// The same for a flush, which leaves a shared queue's other receives alone.
  virtual Found take_own(ReceiveWqe& wqe) = 0;
  /// Refuses if the receive that was taken has to fail, whatever arrives.
  virtual Result<> check_taken() { return {}; }
  /// Ends the receive that was taken.
  virtual void complete(const Cqe& cqe) = 0;
  /// May take over both the copying of a whole message to `target`, with `header` just before it,
  /// and `complete`.
  virtual bool deliver(const memory::Extent& /*target*/, ByteView /*header*/,
                       const memory::Payload& /*payload*/, const Cqe& /*cqe*/) {
    return false;
  }
  /// The burst is about to put the QP into the error state. A receive will end with `status`,
  /// unless that is success.
  virtual void failed(const Burst& /*burst*/, const Reason& /*reason*/, Status /*status*/) {}

 protected:
  ~ReceiveQueue() = default;
};

}  // namespace softhca::transport
