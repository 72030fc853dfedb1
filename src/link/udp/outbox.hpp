// Packets on their way to another machine: encoded, sealed, and gathered into batches.
#pragma once

#include "link/udp/endpoint.hpp"
#include "wire/icrc.hpp"

namespace softhca::link {

/// The way from `qp` along `address`, which leaves the fabric.
adapter::UdpRoute udp_route_of(AdapterState& adapter, const QpRecord& qp, const Address& address,
                               Qpn destination, Pkey pkey);
/// Of a connected QP.
inline adapter::UdpRoute udp_route_of(AdapterState& adapter, const QpRecord& qp,
                                      const adapter::Route& route) {
  return udp_route_of(adapter, qp, qp.path().address, qp.destination, route.pkey);
}

/// For one thread. Payload is copied in, so that its ICRC holds whatever its owner does meanwhile.
class Outbox {
 public:
  explicit Outbox(UdpEndpoint& endpoint) : endpoint_(endpoint) {}
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;
  ~Outbox();

  // If the payload cannot be read, some of the packets may have gone already.
  memory::Copied add(const adapter::UdpRoute& route, const Burst& burst);
  memory::Copied add(const adapter::UdpRoute& route, const Answer& answer);
  void add(const adapter::Acknowledgement& acknowledgement);

  /// Sends what has been added. Returns why the latest batch that failed to leave did so.
  Result<> flush();

 private:
  template <class Packets>
  memory::Copied add_packets(const adapter::UdpRoute& route, const Packets& packets);
  memory::Copied add_packet(const adapter::UdpRoute& route, const wire::Packet& packet,
                            const memory::Payload& payload);
  [[nodiscard]] bool has_room_for(const adapter::UdpRoute& route, std::uint32_t size) const;
  UdpEndpoint::Buffers& buffers();
  void depart();
  Result<> send_one_by_one();

  UdpEndpoint& endpoint_;
  std::unique_ptr<UdpEndpoint::Buffers> buffers_;
  std::uint32_t size_ = 0;
  std::uint32_t packet_size_ = 0;
  std::uint32_t packets_ = 0;
  Result<> outcome_;
};

}  // namespace softhca::link
