// What the responders of all transports share. Each first checks a burst, which gives a plan, and
// then commits that. It has no clock and does no I/O.
#pragma once

#include "memory/out_of_order.hpp"
#include "transport/burst.hpp"
#include "transport/connection.hpp"
#include "transport/work.hpp"

namespace softhca::transport {

struct ResponderState {
  /// The MSN: how many messages it has taken on a connection.
  std::uint32_t message_count;
  bool last_wqe_reported;
  /// Strict mode has already placed the write whose PSN has these low bits.
  bool has_early_write;
  std::uint16_t early_write;
};

/// The part that ordinary traffic leaves alone.
struct ResponderRecords {
  Reason last_refusal;
  /// The refusal that put the QP into the error state.
  Reason failure;
};

enum class Outcome : std::uint8_t {
  accepted,
  duplicate,
  /// `last_refusal` says why.
  refused,
  /// The same, and the QP has entered the error state for it.
  failed,
  /// The QP's state has not changed: present the burst again later.
  busy,
  /// The burst's own payload could not be read.
  bad_source,
};

/// What checking a burst has found. It is good until the lease is renewed.
struct Plan {
  /// Whether `receive` is the burst's. One from an SRQ stays reserved for the QP until it
  /// completes.
  bool has_receive;
  ReceiveWqe receive;
  /// The memory that the burst writes or reads.
  Extents memory;
};

// Checks that every transport makes. `Queue` is a ReceiveQueue, or one whose type is known.

inline Result<> check_state(const Connection& connection) {
  const QpState state = connection.state.load(std::memory_order_acquire);
  if (state < QpState::rtr || state == QpState::error) [[unlikely]] {
    return refuse(reasons::PeerNotReady{state});
  }
  return {};
}

template <class Queue>
Result<> find_receive(Queue& queue, const Burst& burst, Plan& plan) {
  const ReceiveQueue::Found found = queue.take(burst.srq, plan.receive);
  if (found == ReceiveQueue::Found::yes) [[likely]] {
    plan.has_receive = true;
    return burst.last ? queue.check_taken() : Result<>{};
  }
  if (found == ReceiveQueue::Found::empty) return refuse(reasons::NoReceive{});
  if (found == ReceiveQueue::Found::busy) return refuse(reasons::Busy{});
  return refuse(reasons::BadXrcSrq{burst.srq});
}

/// Finds room for `length` bytes at `offset` of a receive.
inline Result<> check_scatter(const Parameters& parameters, const ReceiveWqe& receive,
                              memory::Reach& reach, std::uint32_t offset, std::uint32_t length,
                              Extents& extents) {
  if (const std::uint64_t end = std::uint64_t{offset} + length; end > receive.sges.length) {
    return refuse(reasons::ReceiveTooSmall{end, receive.sges.length});
  }
  return receive.sges.resolve(reach, {KeyUse::receive, receive.domain, parameters.number},
                              Access::local_write, offset, length, extents.data());
}

/// An rkey's PD, QP, access and range. An empty range needs no valid key.
inline Result<> check_remote_range(Mode mode, const Parameters& parameters, memory::Domain domain,
                                   memory::Reach& reach, Access needed, Rkey key,
                                   RemoteAddress address, std::uint32_t length, Plan& plan) {
  if (length == 0) [[unlikely]] {
    return {};
  }
  if (mode.watched && parameters.strict && reach.is_only_local(raw(key)) &&
      !reach.is_fence(domain, raw(key), needed, raw(address), length)) {
    return refuse(reasons::KeyRefused{KeyUse::remote, KeyFault::unknown, needed, raw(key),
                                      raw(address), length});
  }
  return reach.resolve({KeyUse::remote, domain, parameters.number}, raw(key), needed, raw(address),
                       length, plan.memory[0]);
}

// Committing.

inline memory::Copied place_write(Mode mode, const Parameters& parameters, ResponderState& state,
                                  memory::Reach& reach, const Burst& burst, const Plan& plan) {
  if (mode.watched && state.has_early_write &&
      state.early_write == static_cast<std::uint16_t>(burst.psn.value())) {
    state.has_early_write = false;
    return memory::Copied::yes;
  }
  const memory::Payload source = burst.payload;
  const memory::Payload target{plan.memory.data(), 0, source.length};
  return mode.watched && parameters.shuffles_writes
             ? memory::copy_out_of_order(target, source, reach.chance().about(state.message_count))
             : memory::copy(target, source, memory::Order::last_byte_last);
}

/// `address` is the target's.
inline Result<> check_copy(memory::Copied copied, KeyUse use, std::uint64_t address) {
  switch (copied) {
    [[likely]] case memory::Copied::yes : return {};
    case memory::Copied::busy: return refuse(reasons::Busy{});
    case memory::Copied::bad_target: return refuse(reasons::MemoryUnreachable{use, address});
    case memory::Copied::target_gone: return refuse(reasons::PeerNotReady{QpState::reset});
    default: return refuse(reasons::MemoryUnreachable{KeyUse::request, 0});
  }
}

inline Result<> scatter(const Extents& extents, memory::Payload payload) {
  const memory::Copied copied = memory::copy({extents.data(), 0, payload.length}, payload);
  return copied == memory::Copied::yes ? Result<>{}
                                       : check_copy(copied, KeyUse::receive, extents[0].address);
}

inline Cqe cqe_of(const Burst& burst, const Plan& plan, const Origin& origin,
                  std::uint32_t length) {
  return {.opcode = burst.opcode,
          .solicited = burst.solicited,
          .id = plan.receive.id,
          .length = length,
          .immediate = burst.immediate,
          .origin = origin};
}

/// Acts on a refusal: notes it, and fails the QP and the plan's receive if it calls for that.
Outcome refuse_burst(Connection& connection, ResponderRecords& records, ReceiveQueue& queue,
                     const Burst& burst, const Plan& plan, const Reason& reason);

/// In the error state: ends the receives that are posted. False if it must be called again.
bool flush_receives(Connection& connection, ResponderState& state, ReceiveQueue& queue);

}  // namespace softhca::transport
