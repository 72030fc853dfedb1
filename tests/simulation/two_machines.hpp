// Two fabrics that listen, on one virtual clock, and a network between them that can be made to
// lose, repeat and reorder packets.
#pragma once

#include <map>
#include <random>

#include "engine/wire.hpp"
#include "simulation/testbed.hpp"

namespace softhca::testbed {

/// In 192.0.2.0/24 or 2001:db8::/32.
Gid ipv4_host(std::uint8_t number);
Gid ipv6_host(std::uint8_t number);

/// A packet as it crosses.
struct Crossing {
  fabric::IpPath path;
  wire::Packet packet;
};

class TwoMachines {
 public:
  static constexpr std::uint8_t ipv4_index = 0, ipv6_index = 1, roce_v1_index = 2;
  static constexpr Duration latency = 10us;

  class Plug final : public fabric::Uplink {
   public:
    explicit Plug(TwoMachines& network) : network_(network) {}

    Result<> send(const fabric::IpPath& path, ByteView packets, std::uint32_t packet_size,
                  Duration patience) override;
    std::optional<fabric::Batch> receive(std::span<std::byte, fabric::batch_buffer_size> buffer,
                                         fabric::IpFields wanted) override;
    [[nodiscard]] bool can_segment() const override { return true; }
    [[nodiscard]] std::uint32_t capacity() const override { return 8U << 20; }
    [[nodiscard]] Gid address() const override { return {}; }
    [[nodiscard]] Result<Gid> source_towards(const Gid& destination,
                                             std::uint32_t /*scope*/) const override {
      return refuse(reasons::SendFailed{destination, ENETUNREACH});
    }

    std::multimap<Instant, std::pair<fabric::Batch, Bytes>> coming;

   private:
    TwoMachines& network_;
  };

  explicit TwoMachines(const std::string& model = "mlx4");

  /// Takes a QP of `a` and one of `b` to RTS.
  void connect(const Pair& pair, ReadyOptions options = {}, std::uint8_t index = ipv4_index) const;
  [[nodiscard]] Pair pair(QpType type = QpType::rc, const ReadyOptions& options = {},
                          std::uint8_t index = ipv4_index) const;
  /// From the other machine to host 1, which is `a`, or host 2.
  static Address address_of(std::uint8_t host, std::uint8_t index = ipv4_index);

  [[nodiscard]] Instant now() const { return fabric_a.now(); }
  /// False if both fell idle, or a minute passed, before `condition` held.
  bool run_until(const std::function<bool()>& condition);
  void run_until_idle();
  /// Runs until the node has that many completions.
  std::vector<Completion> await(const Node& node, std::size_t count = 1);

  /// A sealed packet.
  static Bytes forge(wire::Packet packet, std::string_view payload,
                     const fabric::IpPath& path = {ipv4_host(1), ipv4_host(2)});
  /// Hands `b` these bytes, and runs until idle.
  void inject(const Bytes& bytes, const fabric::IpPath& path = {ipv4_host(1), ipv4_host(2)});
  [[nodiscard]] std::size_t count(wire::Operation operation) const;

  // The chances for each packet.
  double loss = 0, duplication = 0, lateness = 0;
  /// Says which packets are lost besides.
  std::function<bool(const Crossing&)> lose;
  /// How many packets a machine's socket holds; more are lost.
  std::size_t room = SIZE_MAX;
  /// How long a packet takes to leave.
  Duration packet_time{};
  bool refuses_batches = false;
  /// How many of the next calls find the sender's own socket full.
  unsigned full_sockets = 0;
  std::mt19937 random{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  /// Lost ones too.
  std::vector<Crossing> sent;
  std::size_t calls = 0;

  Plug plug_a{*this}, plug_b{*this};
  Fabric fabric_a, fabric_b;
  Node a, b;

 private:
  bool happens(double chance) { return static_cast<double>(random() % 10000) < chance * 10000; }
  void carry(const fabric::IpPath& path, ByteView packets, std::uint32_t packet_size);
};

std::uint64_t counter(const Node& node, const std::string& name);

}  // namespace softhca::testbed
