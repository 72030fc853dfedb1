#include "link/udp/outbox.hpp"

#include "base/result.hpp"
#include "link/tap/udp_tap.hpp"
#include "wire/formats.hpp"

namespace softhca::link {
namespace {

using adapter::UdpRoute;
using memory::Copied;

constexpr std::uint16_t source_port = wire::UdpHeader::roce_v2_port;

bool lies_in_one_mapping(const memory::Payload& payload) {
  const memory::Extent& first = payload.extents[0];
  return first.direct != nullptr && payload.offset + payload.length <= first.length;
}

}  // namespace

UdpRoute udp_route_of(AdapterState& adapter, const QpRecord& qp, const Address& address,
                      Qpn destination, Pkey pkey) {
  const transport::Parameters& parameters = qp.connection.parameters;
  const GlobalRoute route = address.global.value_or(GlobalRoute{});
  const auto& gids = adapter.port(address.port).gids;
  const GidEntry& source = gids[route.source_gid_index % gids.size()];
  return {{source.gid, route.destination, route.traffic_class, route.hop_limit, source.interface},
          {transport::service_of(parameters.type), pkey, destination, parameters.number},
          adapter.index,
          address.port};
}

Outbox::~Outbox() {
  if (packets_ != 0) depart();
  if (buffers_) endpoint_.return_buffers(std::move(buffers_));
}

UdpEndpoint::Buffers& Outbox::buffers() {
  if (!buffers_) buffers_ = endpoint_.borrow_buffers();
  return *buffers_;
}

Copied Outbox::add(const UdpRoute& route, const Burst& burst) { return add_packets(route, burst); }

Copied Outbox::add(const UdpRoute& route, const Answer& answer) {
  return add_packets(route, answer);
}

void Outbox::add(const adapter::Acknowledgement& acknowledgement) {
  add(acknowledgement.route, Answer{.kind = Answer::Kind::ack,
                                    .migrated = true,
                                    .psn = acknowledgement.psn,
                                    .packets = 1,
                                    .msn = acknowledgement.msn});
}

template <class Packets>
Copied Outbox::add_packets(const UdpRoute& route, const Packets& packets) {
  if (packets.packets == 1) {
    return add_packet(route, transport::packet_of(packets, route.addressing), packets.payload);
  }
  const std::uint32_t most = fabric::batch_buffer_size / packets.mtu;
  for (std::uint32_t done = 0; done < packets.packets; done += most) {
    Packets part = packets.slice(done, std::min(most, packets.packets - done));
    // Memory that takes a system call is read with one for many packets.
    const memory::Extent staged = memory::extent_of(buffers().staging.data(), part.payload.length);
    if (!lies_in_one_mapping(part.payload)) {
      const Copied copied = memory::copy(memory::payload_of(staged), part.payload);
      if (copied != Copied::yes) return copied;
      part.payload = memory::payload_of(staged);
    }
    for (std::uint32_t i = 0; i < part.packets; ++i) {
      const Packets one = part.slice(i, 1);
      const Copied copied =
          add_packet(route, transport::packet_of(one, route.addressing), one.payload);
      if (copied != Copied::yes) return copied;
    }
  }
  return Copied::yes;
}

bool Outbox::has_room_for(const UdpRoute& route, std::uint32_t size) const {
  return size <= packet_size_ && size_ == packets_ * packet_size_ &&
         size_ + size <= fabric::max_batch_size && packets_ < fabric::max_batch_packets &&
         route.path == buffers_->route.path &&
         !endpoint_.state().single_packets.load(std::memory_order_relaxed);
}

[[gnu::flatten, gnu::noinline]] Copied Outbox::add_packet(const UdpRoute& route,
                                                          const wire::Packet& packet,
                                                          const memory::Payload& payload) {
  const std::uint32_t size = wire::packet_size(packet);
  if (packets_ != 0 && !has_room_for(route, size)) depart();
  if (packets_ == 0) {
    UdpEndpoint::Buffers& fresh = buffers();
    if (route.path.source != fresh.route.path.source ||
        route.path.destination != fresh.route.path.destination) {
      fresh.icrc = wire::Icrc::over_udp(route.path.source, route.path.destination, source_port);
    }
    fresh.route = route;
    packet_size_ = size;
  }
  const std::span bytes = std::span(buffers().batch).subspan(size_, size);
  const std::uint32_t headers = wire::encode_headers(packet, bytes.data());
  const memory::Extent place = memory::extent_of(bytes.data() + headers, payload.length);
  if (const Copied copied = memory::copy(memory::payload_of(place), payload);
      copied != Copied::yes) {
    return copied;
  }
  const auto id = static_cast<std::uint16_t>(packets_);
  buffers_->icrc.seal(bytes, id);
  if (!tapped(endpoint_.environment()) ||
      tap_departure(
          endpoint_.environment(),
          {route.path, route.adapter, route.port, source_port, id, route.addressing.source_qp},
          bytes)) {
    size_ += size;
    ++packets_;
  }
  return Copied::yes;
}

[[gnu::noinline]] void Outbox::depart() {
  const adapter::Site& site = endpoint_.environment().site();
  Result<> sent =
      endpoint_.uplink().send(endpoint_.for_uplink(buffers_->route.path),
                              {buffers_->batch.data(), size_}, packet_size_, site.locker.patience);
  if (!sent && sent.error().is<reasons::Unsupported>()) sent = send_one_by_one();
  if (!sent) {
    outcome_ = sent;
    adapter::PortRecord& port =
        site.fabric.adapters()[buffers_->route.adapter].port(buffers_->route.port);
    port.counts[raw(adapter::Count::transmit_discards)] += packets_;
  }
  size_ = packets_ = 0;
  endpoint_.note_presence();
}

/// Each is now the first of its batch, which changes its IPv4 ID and so its ICRC.
[[gnu::cold, gnu::noinline]] Result<> Outbox::send_one_by_one() {
  for (std::span rest(buffers_->batch.data(), size_); !rest.empty();) {
    const std::span bytes = rest.first(std::min<std::size_t>(packet_size_, rest.size()));
    rest = rest.subspan(bytes.size());
    buffers_->icrc.seal(bytes, 0);
    SOFTHCA_TRY(endpoint_.uplink().send(buffers_->route.path, bytes, packet_size_,
                                        endpoint_.environment().site().locker.patience));
  }
  endpoint_.state().single_packets.store(true);
  return {};
}

Result<> Outbox::flush() {
  if (packets_ != 0) depart();
  return std::exchange(outcome_, {});
}

}  // namespace softhca::link
