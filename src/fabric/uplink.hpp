// A fabric's link to other machines: a UDP socket, or in tests whatever stands in for one.
#pragma once

#include <span>

#include "adapter/network_state.hpp"

namespace softhca::fabric {

using adapter::IpPath;

/// Packets that cross the link in one call. All but the last are `packet_size` bytes long.
struct Batch {
  IpPath path;
  std::uint16_t source_port = 0;
  std::uint32_t size = 0;
  std::uint32_t packet_size = 0;
};

inline constexpr std::uint32_t batch_buffer_size = 1U << 16;
/// With its IP and UDP headers it must stay below 64 KiB.
inline constexpr std::uint32_t max_batch_size = 65000;
inline constexpr std::uint32_t max_batch_packets = 64;

/// How much of its IP header a batch has to bring. Without `all`, the traffic class and the hop
/// limit may be 0, which saves the kernel a tenth of a microsecond.
enum class IpFields : std::uint8_t { addresses, all };

/// Thread-safe.
class Uplink {
 public:
  virtual ~Uplink() = default;

  /// From UDP port 4791 to the same. Over IPv4 the packets get the IDs 0, 1, 2 and so on.
  /// Refuses with `Unsupported` if they have to go one by one. It waits for room for so long.
  virtual Result<> send(const IpPath& path, ByteView packets, std::uint32_t packet_size,
                        Duration patience) = 0;
  /// From now on, and in every process, a path's hop limit of 0 stands for this one, which is
  /// cheaper than to name it. False if that cannot be done.
  virtual bool adopt_hop_limit(std::uint8_t /*limit*/) { return false; }
  /// Never waits.
  virtual std::optional<Batch> receive(std::span<std::byte, batch_buffer_size> buffer,
                                       IpFields wanted) = 0;

  /// False if it is known beforehand that packets have to go one by one.
  [[nodiscard]] virtual bool can_segment() const = 0;
  /// How many bytes may wait to be received.
  [[nodiscard]] virtual std::uint32_t capacity() const = 0;
  /// The one address at which it listens, or an empty one for all.
  [[nodiscard]] virtual Gid address() const = 0;
  /// The address from which the machine's routes reach `destination`. It sends nothing.
  [[nodiscard]] virtual Result<Gid> source_towards(const Gid& destination,
                                                   std::uint32_t scope) const = 0;
};

}  // namespace softhca::fabric
