// Packets on their way to another machine: encoded, sealed, and gathered into trains.
#pragma once

#include "engine/wire.hpp"
#include "wire/icrc.hpp"

namespace softhca::engine {

/// The way from `qp` along `address`, which leaves the fabric.
adapter::Course course_of(AdapterState& adapter, const QpRecord& qp, const Address& address,
                          Qpn destination, Pkey pkey);
/// Of a connected QP.
inline adapter::Course course_of(AdapterState& adapter, const QpRecord& qp,
                                 const adapter::Route& route) {
  return course_of(adapter, qp, qp.path().address, qp.destination, route.pkey);
}

/// For one thread. Payload is copied in, so that its ICRC holds whatever its owner does meanwhile.
class Outbox {
 public:
  explicit Outbox(Wire& wire) : wire_(wire) {}
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;
  ~Outbox();

  // If the payload cannot be read, some of the packets may have gone already.
  memory::Copied add(const adapter::Course& course, const transport::Burst& burst);
  memory::Copied add(const adapter::Course& course, const transport::Answer& answer);
  void add(const adapter::Acknowledgement& acknowledgement);
  /// The one that the fabric holds back, if there is one. False if not.
  bool add_held_acknowledgement();
  /// Leaves it for the next outbox of any process. False if it has to be sent now.
  bool hold(const adapter::Acknowledgement& acknowledgement, Instant now);

  /// Sends what has been added. Returns why the latest train that failed to leave did so.
  Result<> flush();

 private:
  template <class Packets>
  memory::Copied add_packets(const adapter::Course& course, const Packets& packets);
  memory::Copied add_packet(const adapter::Course& course, const wire::Packet& packet,
                            const memory::Payload& payload);
  [[nodiscard]] bool has_room_for(const adapter::Course& course, std::uint32_t size) const;
  Wire::Buffers& buffers();
  void depart();
  Result<> send_one_by_one();

  Wire& wire_;
  std::unique_ptr<Wire::Buffers> buffers_;
  std::uint32_t size_ = 0;
  std::uint32_t packet_size_ = 0;
  std::uint32_t packets_ = 0;
  Result<> outcome_;
};

}  // namespace softhca::engine
