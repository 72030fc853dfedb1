#include "engine/wire_outbox.hpp"

#include "base/result.hpp"
#include "engine/wire_tap.hpp"
#include "wire/formats.hpp"

namespace softhca::engine {
namespace {

using adapter::Course;
using memory::Copied;

constexpr std::uint16_t source_port = wire::UdpHeader::roce_v2_port;

bool lies_in_one_mapping(const memory::Payload& payload) {
  const memory::Extent& first = payload.extents[0];
  return first.direct != nullptr && payload.offset + payload.length <= first.length;
}

}  // namespace

Course course_of(AdapterState& adapter, const QpRecord& qp, const Address& address, Qpn destination,
                 Pkey pkey) {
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
  if (buffers_) wire_.return_buffers(std::move(buffers_));
}

Wire::Buffers& Outbox::buffers() {
  if (!buffers_) buffers_ = wire_.borrow_buffers();
  return *buffers_;
}

Copied Outbox::add(const Course& course, const transport::Burst& burst) {
  return add_packets(course, burst);
}

Copied Outbox::add(const Course& course, const transport::Answer& answer) {
  return add_packets(course, answer);
}

void Outbox::add(const adapter::Acknowledgement& acknowledgement) {
  add(acknowledgement.course, transport::Answer{.kind = transport::Answer::Kind::ack,
                                                .migrated = true,
                                                .psn = acknowledgement.psn,
                                                .packets = 1,
                                                .message_count = acknowledgement.message_count});
}

bool Outbox::add_held_acknowledgement() {
  adapter::NetworkState::Held& held = wire_.state().held;
  if (held.since.load() == Instant{}) return false;
  adapter::Acknowledgement acknowledgement;
  {
    const Locked locked(held.lock, wire_.engine().site().locker);
    if (!locked || held.since.exchange({}) == Instant{}) return false;
    acknowledgement = held.acknowledgement;
  }
  add(acknowledgement);
  return true;
}

bool Outbox::hold(const adapter::Acknowledgement& acknowledgement, Instant now) {
  adapter::NetworkState& state = wire_.state();
  // Only an owner that stands aside looks for one that has been forgotten.
  if (!state.owner_aside.load()) return false;
  add_held_acknowledgement();
  {
    const Locked locked(state.held.lock, wire_.engine().site().locker);
    if (!locked || state.held.since.load() != Instant{}) return false;
    state.held.acknowledgement = acknowledgement;
    state.held.since.store(now);
  }
  if (!state.owner_aside.load()) add_held_acknowledgement();
  return true;
}

template <class Packets>
Copied Outbox::add_packets(const Course& course, const Packets& packets) {
  if (packets.packets == 1) {
    return add_packet(course, transport::packet_of(packets, course.addressing), packets.payload);
  }
  const std::uint32_t most = fabric::train_buffer_size / packets.mtu;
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
      add_packet(course, transport::packet_of(one, course.addressing), one.payload);
    }
  }
  return Copied::yes;
}

bool Outbox::has_room_for(const Course& course, std::uint32_t size) const {
  return size <= packet_size_ && size_ == packets_ * packet_size_ &&
         size_ + size <= fabric::max_train_size && packets_ < fabric::max_train_packets &&
         course.path == buffers_->course.path &&
         !wire_.state().single_packets.load(std::memory_order_relaxed);
}

[[gnu::flatten, gnu::noinline]] Copied Outbox::add_packet(const Course& course,
                                                          const wire::Packet& packet,
                                                          const memory::Payload& payload) {
  const std::uint32_t size = wire::packet_size(packet);
  if (packets_ != 0 && !has_room_for(course, size)) depart();
  if (packets_ == 0) {
    Wire::Buffers& fresh = buffers();
    if (course.path.source != fresh.course.path.source ||
        course.path.destination != fresh.course.path.destination) {
      fresh.icrc = wire::Icrc::over_udp(course.path.source, course.path.destination, source_port);
    }
    fresh.course = course;
    packet_size_ = size;
  }
  const std::span bytes = std::span(buffers().train).subspan(size_, size);
  const std::uint32_t headers = wire::encode_headers(packet, bytes.data());
  const memory::Extent place = memory::extent_of(bytes.data() + headers, payload.length);
  if (const Copied copied = memory::copy(memory::payload_of(place), payload);
      copied != Copied::yes) {
    return copied;
  }
  const auto id = static_cast<std::uint16_t>(packets_);
  buffers_->icrc.seal(bytes, id);
  if (!tapped(wire_.engine()) || tap_departure(wire_.engine(),
                                               {course.path, course.adapter, course.port,
                                                source_port, id, course.addressing.source_qp},
                                               bytes)) {
    size_ += size;
    ++packets_;
  }
  return Copied::yes;
}

[[gnu::noinline]] void Outbox::depart() {
  const adapter::Site& site = wire_.engine().site();
  Result<> sent =
      wire_.uplink().send(wire_.for_uplink(buffers_->course.path), {buffers_->train.data(), size_},
                          packet_size_, site.locker.patience);
  if (!sent && sent.error().is<reasons::Unsupported>()) sent = send_one_by_one();
  if (!sent) {
    outcome_ = sent;
    adapter::PortRecord& port =
        site.fabric.adapters()[buffers_->course.adapter].port(buffers_->course.port);
    port.counts[raw(adapter::Count::transmit_discards)] += packets_;
  }
  size_ = packets_ = 0;
  wire_.note_presence();
}

/// Each is now the first of its train, which changes its IPv4 ID and so its ICRC.
[[gnu::cold, gnu::noinline]] Result<> Outbox::send_one_by_one() {
  for (std::span rest(buffers_->train.data(), size_); !rest.empty();) {
    const std::span bytes = rest.first(std::min<std::size_t>(packet_size_, rest.size()));
    rest = rest.subspan(bytes.size());
    buffers_->icrc.seal(bytes, 0);
    SOFTHCA_TRY(wire_.uplink().send(buffers_->course.path, bytes, packet_size_,
                                    wire_.engine().site().locker.patience));
  }
  wire_.state().single_packets.store(true);
  return {};
}

Result<> Outbox::flush() {
  if (packets_ != 0) depart();
  return std::exchange(outcome_, {});
}

}  // namespace softhca::engine
