// Turning send requests into bursts.
#include "transport/requester.hpp"

namespace softhca::transport {
namespace {

/// Half the PSN circle: more than that outstanding would have no order.
constexpr std::int64_t max_outstanding_packets = (1 << 23) - 1;
constexpr std::uint32_t controlled_qkey = 1U << 31;

bool allowed_on(QpType type, Opcode opcode) {
  if (is_reliable(type)) return opcode != Opcode::large_send;
  if (type == QpType::uc) return traits(opcode).on_uc;
  if (type == QpType::raw_packet) return opcode == Opcode::send || opcode == Opcode::no_op;
  return traits(opcode).on_datagram && (type == QpType::ud || opcode != Opcode::large_send);
}

}  // namespace

bool Requester::fetch(std::uint32_t index) {
  loaded_index_ = index;
  loaded_ = queue_.fetch(index, request_);
  if (!loaded_) return false;
  const std::uint64_t length = request_.segments.length;
  if (request_.malformed || traits(request_.opcode).local()) [[unlikely]] {
    packets_ = 0;
  } else if (request_.opcode == Opcode::large_send) [[unlikely]] {
    const std::uint32_t size = std::max(request_.large_send_size, 1U);
    packets_ = static_cast<std::uint32_t>(std::max<std::uint64_t>((length + size - 1) / size, 1));
  } else {
    packets_ = is_connected(parameters_.type) ? packets_for(length, parameters_.mtu) : 1;
  }
  return true;
}

/// A program may have scribbled on an entry since it was begun.
void Requester::load_begun(std::uint32_t index) {
  if (load(index)) return;
  request_.opcode = Opcode::no_op;
  request_.malformed = true;
  request_.signaled = false;
  request_.span = 1;
  request_.id = 0;
  request_.segments.clear();
  packets_ = 0;
}

bool Requester::next_burst(Burst& burst, std::uint32_t max_packets) {
  for (;;) {
    if (state_.timer > Timer::acknowledgement) return false;
    const bool fresh = !begun(state_.next);
    const QpState qp_state = connection_.state.load(std::memory_order_acquire);
    if (qp_state != QpState::rts && (qp_state != QpState::sqd || fresh)) return false;
    if (!load(state_.next) || (fresh && must_wait())) return false;

    if (const auto checked = check_request(); !checked) [[unlikely]] {
      fail_unsent(checked.error());
      return false;
    }
    const bool local = packets_ == 0;
    if (const auto built = local ? execute_locally() : build(burst, max_packets); !built)
        [[unlikely]] {
      fail_unsent(built.error());
      return false;
    }
    if (!local) return true;
    advance(0);
    retire();
  }
}

bool Requester::must_wait() const {
  if (state_.oldest == state_.next) [[likely]] {
    return false;
  }
  // A local operation waits for its turn, so that going back never repeats it.
  if (packets_ == 0) return true;
  if (request_.fenced && state_.fetches != 0) return true;
  if (traits(request_.opcode).fetches &&
      state_.fetches >=
          std::clamp<std::uint32_t>(parameters_.initiator_depth, 1, max_responder_depth)) {
    return true;
  }
  return std::int64_t{state_.unsent_psn - state_.oldest_psn} + packets_ > max_outstanding_packets;
}

Result<> Requester::check_request() const {
  if (request_.malformed || (state_.next_packet != 0 && state_.next_packet >= packets_)) {
    return refuse(reasons::MalformedEntry{state_.next});
  }
  if (state_.unkindness.condemned && state_.failed == state_.next) [[unlikely]] {
    return refuse(state_.last_failure);
  }
  if (!allowed_on(parameters_.type, request_.opcode)) {
    return refuse(reasons::OpcodeNotAllowed{request_.opcode, parameters_.type});
  }
  const std::uint64_t length = request_.segments.length;
  const bool one_packet = !is_connected(parameters_.type) && request_.opcode != Opcode::large_send;
  const std::uint32_t limit = one_packet ? parameters_.mtu : parameters_.max_message;
  if (length > limit) return refuse(reasons::BadMessageLength{length, limit});
  if (is_atomic(request_.opcode) && length != sizeof(std::uint64_t)) {
    return refuse(reasons::BadMessageLength{length, sizeof(std::uint64_t)});
  }
  return {};
}

[[gnu::cold, gnu::noinline]] Result<> Requester::execute_locally() {
  if (request_.opcode == Opcode::bind_window) return reach_.bind_window(bearer(), request_.bind);
  if (request_.opcode == Opcode::local_invalidate) {
    return reach_.invalidate_window(bearer(), Rkey{request_.immediate});
  }
  return {};
}

Result<> Requester::gather(std::uint32_t offset, std::uint32_t length, memory::Extent* extents) {
  if (!request_.inlined) {
    return reach_.resolve(bearer(), request_.segments.view(), Access::none, offset, length,
                          extents);
  }
  for (const memory::Segment& segment : request_.segments.view()) {
    const std::uint32_t skipped = std::min(offset, segment.length);
    *extents++ = memory::extent_of(pointer_to(segment.address + skipped), segment.length - skipped);
    offset -= skipped;
  }
  return {};
}

Result<> Requester::build(Burst& burst, std::uint32_t max_packets) {
  const auto length = static_cast<std::uint32_t>(request_.segments.length);
  const OpcodeTraits& kind = traits(request_.opcode);
  burst.opcode = request_.opcode;
  burst.first = burst.last = burst.wants_ack = true;
  burst.solicited = request_.solicited;
  burst.migrated = connection_.migrated();
  burst.psn = state_.next_psn;
  burst.packets = 1;
  burst.mtu = parameters_.mtu;
  burst.immediate = request_.immediate;
  burst.srq = request_.srq;
  burst.total_length = length;
  if (!kind.sends) {
    burst.address = request_.remote_address;
    burst.rkey = request_.rkey;
  }

  if (kind.fetches) {
    const std::uint32_t done = state_.next_packet * parameters_.mtu;
    burst.address = RemoteAddress{raw(burst.address) + done};
    burst.total_length = length - done;
    if (request_.opcode == Opcode::flush) [[unlikely]] {
      burst.flush = request_.flush;
    } else if (request_.opcode != Opcode::read) {
      burst.atomic = request_.atomic;
    }
    burst.payload = {};
    return {};
  }
  if (is_datagram(parameters_.type)) {
    const Qkey qkey = target().qkey;
    burst.qkey = (raw(qkey) & controlled_qkey) != 0 ? parameters_.qkey : qkey;
    if (request_.opcode == Opcode::large_send) return build_large_send(burst);
  }

  SOFTHCA_TRY(gather(0, length, extents_.data()));
  burst.payload = {extents_.data(), 0, length};
  burst.packets = packets_;
  if (state_.next_packet != 0 || packets_ > max_packets) [[unlikely]] {
    burst.psn = state_.next_psn - state_.next_packet;
    burst = burst.slice(state_.next_packet, std::min(max_packets, packets_ - state_.next_packet));
    burst.wants_ack = true;
  }
  return {};
}

[[gnu::cold, gnu::noinline]] Result<> Requester::build_large_send(Burst& burst) {
  const std::uint32_t header = request_.large_send_header_size;
  if (request_.large_send_size == 0 || header + request_.large_send_size > parameters_.mtu) {
    return refuse(reasons::BadMessageLength{header + request_.large_send_size, parameters_.mtu});
  }
  if (packets_ > max_outstanding_packets) {
    return refuse(reasons::BadMessageLength{
        burst.total_length, std::uint64_t{request_.large_send_size} * max_outstanding_packets});
  }
  const std::uint32_t offset = state_.next_packet * request_.large_send_size;
  const std::uint32_t length = std::min(request_.large_send_size, burst.total_length - offset);
  extents_[0] = memory::extent_of(request_.large_send_header, header);
  SOFTHCA_TRY(gather(offset, length, &extents_[1]));
  burst.opcode = Opcode::send;
  burst.payload = {extents_.data(), 0, header + length};
  return {};
}

void Requester::advance(std::uint32_t packets) {
  if (!begun(state_.next)) {
    state_.unbegun = state_.next + request_.span;
    if (traits(request_.opcode).fetches) ++state_.fetches;
  }
  state_.next_psn += packets;
  if (state_.next_psn > state_.unsent_psn) state_.unsent_psn = state_.next_psn;
  state_.next_packet += packets;
  if (state_.next_packet >= packets_) {
    state_.next += request_.span;
    state_.next_packet = 0;
  }
}

void Requester::sent(const Burst& burst) {
  // A link may have shortened a read.
  advance(burst.opcode == Opcode::read ? packets_for(burst.total_length, burst.mtu)
                                       : burst.packets);
  if (!reliable()) progress_to(state_.next_psn);
}

void Requester::postpone() {
  if (state_.timer <= Timer::acknowledgement) state_.set_timer(Timer::resume);
}

[[gnu::cold, gnu::noinline]] void Requester::fail_unsent(const Reason& reason) {
  if (reason.is<reasons::Busy>()) return postpone();
  // Otherwise it is found again once those before it have completed.
  if (state_.oldest == state_.next) fail(state_.next, reason);
}

}  // namespace softhca::transport
