#include "link/udp/endpoint.hpp"

#include <algorithm>

namespace softhca::link {
namespace {

constexpr std::uint32_t least_window_bytes = 64U << 10;
constexpr std::uint32_t most_window_bytes = 1U << 20;
constexpr Duration crowded_time = std::chrono::seconds(1);

}  // namespace

UdpEndpoint::UdpEndpoint(const Environment& environment, fabric::Uplink& uplink)
    : environment_(environment),
      uplink_(uplink),
      state_(environment.fabric().state().network),
      // The peer's socket is taken to be like ours. The kernel charges a packet over twice its
      // size.
      window_bytes_(std::clamp(uplink.capacity() / 3, least_window_bytes, most_window_bytes)) {
  if (!uplink.can_segment()) state_.single_packets.store(true);
}

UdpEndpoint::~UdpEndpoint() {
  for (std::atomic<Buffers*>& spare : spare_buffers_) delete spare.load();
}

std::uint32_t UdpEndpoint::greatest_window(std::uint32_t mtu) const {
  return window_bytes_ / std::max(mtu, 1024U);
}

std::unique_ptr<UdpEndpoint::Buffers> UdpEndpoint::borrow_buffers() {
  for (std::atomic<Buffers*>& spare : spare_buffers_) {
    if (Buffers* buffers = spare.exchange(nullptr)) return std::unique_ptr<Buffers>(buffers);
  }
  return std::make_unique_for_overwrite<Buffers>();
}

void UdpEndpoint::return_buffers(std::unique_ptr<Buffers> buffers) {
  for (std::atomic<Buffers*>& spare : spare_buffers_) {
    if (buffers) buffers.reset(spare.exchange(buffers.release()));
  }
}

/// A fabric's programs nearly always use one hop limit.
adapter::IpPath UdpEndpoint::for_uplink(adapter::IpPath path) {
  // Those who ask for none get it too, and must not be cut short.
  constexpr std::uint8_t least_adopted = 64;
  if (path.hop_limit == state_.adopted_hop_limit.load(std::memory_order_acquire)) {
    path.hop_limit = 0;
  } else if (path.hop_limit >= least_adopted &&
             !state_.hop_limit_offered.load(std::memory_order_relaxed) &&
             !state_.hop_limit_offered.exchange(true) && uplink_.adopt_hop_limit(path.hop_limit)) {
    state_.adopted_hop_limit.store(path.hop_limit);
  }
  return path;
}

void UdpEndpoint::note_use(const QpRecord& qp, Instant now) {
  if (is_special(qp.connection.parameters.type)) return;
  state_.used_at.store(now, std::memory_order_relaxed);
  if (state_.user.load(std::memory_order_relaxed) == qp.owner) return;
  const ProcessId before = state_.user.exchange(qp.owner);
  if (before != ProcessId::none && environment_.site().fabric.processes().running(before)) {
    state_.crowded_until.store(now + crowded_time);
  }
}

void UdpEndpoint::note_presence() {
  if (state_.user.load(std::memory_order_relaxed) == self() &&
      state_.polled_at.load(std::memory_order_relaxed) != Instant{} &&
      state_.owner_aside.load(std::memory_order_relaxed)) {
    state_.polled_at.store(environment_.surroundings().now(), std::memory_order_relaxed);
  }
}

}  // namespace softhca::link
