// Every check of the RC, XRC and UC responder, in the specification's order. Before them the link
// has checked the packet's service, port, source and P_Key (link/admission.hpp).
//
// They change nothing, except that a receive taken from an SRQ stays reserved for the QP.
// transport/verdict.cpp turns each reason into its NAK, status and event.
#pragma once

#include <algorithm>

#include "transport/rc/responder.hpp"

namespace softhca::transport::rc {

template <class Queue>
Result<> Responder::check(Queue& queue, const Burst& burst, Plan& plan) const {
  plan.has_receive = false;
  // 1. The QP's state.
  SOFTHCA_TRY(check_state(connection_));
  SOFTHCA_TRY(check_sequence(burst));
  return check_request(queue, burst, plan);
}

inline Result<> Responder::check_sequence(const Burst& burst) const {
  // An unreliable connection starts afresh with each message, and reuses the receive.
  if (!reliable() && burst.first) return {};

  // 2. The PSN.
  if (burst.psn != sequence_.expected_psn) [[unlikely]] {
    return refuse(reasons::OutOfSequence{burst.psn.value(), sequence_.expected_psn.value()});
  }
  // 3. The opcode sequence.
  const Message continued = traits(burst.opcode).sends ? Message::send : Message::write;
  if (sequence_.message != (burst.first ? Message::none : continued)) [[unlikely]] {
    return refuse(reasons::OpcodeOutOfSequence{burst.psn.value()});
  }
  return {};
}

/// A duplicate read is checked again from here on.
template <class Queue>
Result<> Responder::check_request(Queue& queue, const Burst& burst, Plan& plan) const {
  const OpcodeTraits& kind = traits(burst.opcode);

  // 4. The packets' lengths: all but a message's last one fill the path MTU.
  const bool lone = burst.last && burst.packets == 1;
  if (lone ? burst.payload.length > parameters_.mtu : burst.mtu != parameters_.mtu) [[unlikely]] {
    return refuse(reasons::MtuMismatch{burst.mtu, parameters_.mtu});
  }
  // 5. The operation: the adapter has it, and the QP allows it.
  if (!allows(parameters_.enabled(), kind.needs)) [[unlikely]] {
    return refuse(reasons::OperationDisabled{kind.needs, parameters_.enabled()});
  }
  if (is_placement(burst.opcode) && !parameters_.placement) {
    return refuse(reasons::OpcodeNotAllowed{burst.opcode, mode_.type});
  }
  if (burst.opcode == Opcode::flush && !allows(parameters_.access, burst.flush.placement)) {
    return refuse(reasons::OperationDisabled{burst.flush.placement, parameters_.access});
  }
  // 6. The message's length.
  if (!kind.sends && burst.first && burst.total_length > parameters_.max_message) [[unlikely]] {
    return refuse(reasons::BadMessageLength{burst.total_length, parameters_.max_message});
  }

  // 7. Resources, lengths and keys, by operation.
  if (kind.sends) return check_send(queue, burst, plan);
  if (kind.writes) return check_write(queue, burst, plan);
  if (burst.opcode == Opcode::read) {
    return check_rkey(queue, burst, burst.rkey, burst.address, burst.total_length, plan);
  }
  if (burst.opcode == Opcode::flush) {
    return reach_.check_flush({KeyUse::remote, parameters_.domain, parameters_.number}, burst.rkey,
                              raw(burst.address), memory::Flush{burst.flush});
  }
  std::uint32_t word = sizeof(std::uint64_t);
  if (is_masked(burst.opcode)) {
    if (burst.payload.length == 2 * sizeof(std::uint32_t)) word = sizeof(std::uint32_t);
    if (burst.payload.length != 2 * word) {
      return refuse(reasons::LengthMismatch{2 * sizeof(std::uint64_t), burst.payload.length});
    }
  }
  if (raw(burst.address) % word != 0) return refuse(reasons::MisalignedAtomic{raw(burst.address)});
  return check_rkey(queue, burst, burst.rkey, burst.address, word, plan);
}

template <class Queue>
Result<> Responder::check_send(Queue& queue, const Burst& burst, Plan& plan) const {
  SOFTHCA_TRY(find_receive(queue, burst, plan));
  const std::uint32_t offset = offset_of(burst);
  const std::uint64_t room = std::max<std::uint64_t>(plan.receive.sges.length, offset) - offset;
  if (burst.payload.length > room) [[unlikely]] {
    // The packets that fit meet their keys before the next one proves too long.
    const auto fitting = static_cast<std::uint32_t>(room - room % parameters_.mtu);
    SOFTHCA_TRY(check_scatter(parameters_, plan.receive, reach_, offset, fitting, plan.memory));
  }
  return check_scatter(parameters_, plan.receive, reach_, offset, burst.payload.length,
                       plan.memory);
}

template <class Queue>
Result<> Responder::check_write(Queue& queue, const Burst& burst, Plan& plan) const {
  // Only the last packet needs a receive, so any before it meet the key first.
  const bool immediate = burst.opcode == Opcode::write_with_immediate;
  if (immediate && burst.packets == 1) SOFTHCA_TRY(find_receive(queue, burst, plan));

  const std::uint32_t length = burst.first ? burst.total_length : sequence_.write_length;
  const std::uint32_t offset = offset_of(burst);
  const std::uint64_t end = std::uint64_t{offset} + burst.payload.length;
  if (burst.last ? end != length : end >= length) [[unlikely]] {
    return refuse(reasons::LengthMismatch{length, end});
  }
  const RemoteAddress start = burst.first ? burst.address : sequence_.write_address;
  SOFTHCA_TRY(check_rkey(queue, burst, burst.first ? burst.rkey : sequence_.write_key,
                         RemoteAddress{raw(start) + offset}, length - offset, plan));
  return immediate && burst.packets != 1 ? find_receive(queue, burst, plan) : Result<>{};
}

template <class Queue>
Result<> Responder::check_rkey(Queue& queue, const Burst& burst, Rkey key, RemoteAddress address,
                               std::uint32_t length, Plan& plan) const {
  const Access needed = traits(burst.opcode).needs;
  memory::Domain domain = parameters_.domain;
  if (mode_.type == QpType::xrc_target) {
    const auto of_srq = queue.domain_of(burst.srq);
    if (!of_srq) return refuse(reasons::BadXrcSrq{burst.srq});
    domain = *of_srq;
  }
  return check_remote_range(mode_, parameters_, domain, reach_, needed, key, address, length, plan);
}

}  // namespace softhca::transport::rc
